"""A toy language, in which each letter is a tone."""

import jax
import numpy as np
import soundfile

import jaxprefix as jp
from jaxprefix.models.acoustic import tdnn
from jaxprefix.speech.audio import Waveform
from jaxprefix.speech.recognizer import Recognizer
from jaxprefix.speech.units import Units
from tests.runs import write_rows

RATE = 8000
PITCHES = {"a": 400, "b": 1100, "c": 2300}
WORDS = ["ab", "ca", "bca"]
LETTER, PAUSE = 0.1, 0.08  # Seconds.


def say(text, rate=RATE, seed=0):
    def tone(pitch, seconds):
        return 0.3 * np.sin(2 * np.pi * pitch * np.arange(round(seconds * rate)) / rate)

    parts = [tone(PITCHES[c], LETTER) if c in PITCHES else tone(0, PAUSE) for c in f" {text} "]
    sound = np.concatenate(parts)
    return sound + 0.003 * np.random.default_rng(seed).normal(size=len(sound))


def write_example(folder):
    """Write `tones.wav`, which says "cab bab", and `tones-model`, whose first layer is fitted to that clip directly."""
    samples = say("cab bab")
    soundfile.write(folder / "tones.wav", samples, RATE)
    units = Units.new(WORDS, None, None)
    sizes = {"sampling_rate": RATE, "num_mel_bins": 12, "hidden_size": units.columns, "num_hidden_layers": 1}
    module = tdnn.build({"model_type": "tdnn", "vocab_size": units.columns, **sizes})
    recognizer = Recognizer(module, units)

    features = recognizer.inputs(Waveform(samples, RATE))[::2]
    labels = []
    for character in "|cab|bab|":
        labels += [units.tokens[character]] * round(50 * (PAUSE if character == "|" else LETTER))
    with_bias = np.column_stack([features, np.ones(len(features))])
    fitted, *_ = np.linalg.lstsq(with_bias, np.eye(units.columns)[labels], rcond=0.05)

    shapes = jax.eval_shape(module.init_params, jax.random.key(0))
    params = jax.tree.map(lambda leaf: np.zeros(leaf.shape, np.float32), shapes)
    params["stem"]["kernel"][24:36] = fitted[:-1]  # These rows read the middle one of five frames.
    params["stem"]["bias"][:] = fitted[-1]
    params["norm"]["scale"][:] = 1
    params["head"]["kernel"][:] = 4 * np.eye(units.columns)
    jp.save_pretrained(jp.Model.create(module, params), folder / "tones-model")
    recognizer.save(folder / "tones-model")


def manifest(folder, texts, name="rows"):
    for n, text in enumerate(texts):
        soundfile.write(folder / f"{name} {n}.wav", say(text, seed=n), RATE)
    rows = [{"audio_filepath": f"{name} {n}.wav", "text": text} for n, text in enumerate(texts)]
    return write_rows(folder / f"{name}.jsonl", rows)


def speech_config(folder, task, **keys):
    texts = [
        f"{first} {second}" for first in WORDS for second in WORDS if "bca" not in (first, second) or first != second
    ]
    return {
        "task": task,
        "output_dir": str(folder / "run"),
        "model": {"sampling_rate": RATE, "num_mel_bins": 12, "hidden_size": 24, "num_hidden_layers": 1},
        "data": {"train": manifest(folder, texts), "eval": manifest(folder, ["bca ab", "ca ca ab"], "held out")},
        "per_device_train_batch_size": 8,
        "max_steps": 80,
        "learning_rate": 2e-2,
        "num_masks": 0,
        **keys,
    }
