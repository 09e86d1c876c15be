"""A toy language, in which each letter is a tone."""

import numpy as np
import soundfile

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
