"""Run an acoustic model over recordings of any length, and transcribe them."""

import dataclasses
from pathlib import Path
from typing import Any, Self

import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from jaxprefix.automata.buckets import bucket
from jaxprefix.binding import Model
from jaxprefix.checkpoints import read_json, read_module, write_json
from jaxprefix.compiling import compiled
from jaxprefix.errors import InputError, UnsupportedError
from jaxprefix.models.acoustic import AcousticModel
from jaxprefix.numerics import reduce_log_sum_exp
from jaxprefix.sharding import to_host
from jaxprefix.speech.audio import Recording, Waveform
from jaxprefix.speech.batches import ceil_div, pad_rows
from jaxprefix.speech.config import Decoding
from jaxprefix.speech.features import model_inputs
from jaxprefix.speech.searches import Search, load_search, named_search, save_search
from jaxprefix.speech.units import Units

__all__ = ["Recognizer", "log_probabilities"]

# A recording of more than `_MAX_SINGLE_PASS_FRAMES` is scored in overlapping windows. The frames at each end of a
# window only give context, and their scores are taken from the neighbouring window.
_MAX_SINGLE_PASS_FRAMES = 1536
_WINDOW_FRAMES = 1024
_CONTEXT_FRAMES = 100
_PREPROCESSOR_FILE = "preprocessor_config.json"
_PROCESSOR_FILE = "processor_config.json"


@compiled(static=["module"])
def log_probabilities(
    module: AcousticModel, params: PyTree, inputs: Float[Array, "B N *bins"], lengths: Int[Array, " B"]
) -> Float[Array, "B T V"]:
    """Return the log-probability of each output column at each frame of a padded batch."""
    logits = module.logits(params, inputs, lengths)
    return logits - reduce_log_sum_exp(logits, axes=-1, keepdims=True)


@dataclasses.dataclass(frozen=True)
class Recognizer:
    """Everything that recognition needs besides the weights.

    Attributes:
        normalize: Whether the inputs of each recording are brought to mean 0 and variance 1.
        grammar: What `transcribe` searches. Without one, it takes the likeliest letter of each frame.
    """

    module: AcousticModel
    units: Units
    normalize: bool = True
    grammar: Search | None = None

    @classmethod
    def load(cls, folder: Path, *, with_grammar: bool = True) -> Self:
        """Read the recognizer from a model's folder. A saved grammar may be large, and can be left unread."""
        module = read_module(folder, AcousticModel)
        units = Units.load(folder)
        file, preprocessor = _read_preprocessor(folder)
        rate = preprocessor.get("sampling_rate", module.arch.sampling_rate)
        if rate != module.arch.sampling_rate:
            raise UnsupportedError(
                f"{file}: sampling_rate={rate} is not implemented for this model, "
                f"which takes {module.arch.sampling_rate}."
            )
        grammar = load_search(units, folder) if with_grammar else None
        return cls(module, units, preprocessor.get("do_normalize", True), grammar)

    def save(self, folder: Path) -> None:
        """Write the units, the preprocessing and the grammar into a model's folder."""
        self.units.save(folder)
        preprocessor = {"sampling_rate": self.module.arch.sampling_rate, "do_normalize": self.normalize}
        write_json(preprocessor, folder / _PREPROCESSOR_FILE, update=True)
        save_search(self.grammar, folder)

    def decoding(self, decode: Decoding) -> Self:
        """Return a recognizer with the grammar whose files `decode` names. If it names none, the grammar stays."""
        return dataclasses.replace(self, grammar=named_search(self.units, decode) or self.grammar)

    def inputs(self, recording: Recording | Waveform) -> Float[np.ndarray, "N *bins"]:
        """Read a recording, and turn it into the model's inputs."""
        arch = self.module.arch
        inputs = model_inputs(recording.samples(arch.sampling_rate), arch, self.normalize)
        if self.module.frames(len(inputs)) == 0:
            raise InputError(f"{recording.place}: {recording.name} is too short for a single frame.")
        return inputs

    def scores(self, model: Model, inputs: Float[np.ndarray, "N *bins"]) -> Float[np.ndarray, "T V"]:
        """Return the log-probabilities of each frame. A long recording is run in windows, to bound the memory."""
        num_frames = self.module.frames(len(inputs))
        if num_frames <= _MAX_SINGLE_PASS_FRAMES:
            return self._score_once(model, inputs)

        hop = self.module.arch.hop
        stride = _WINDOW_FRAMES - 2 * _CONTEXT_FRAMES
        # A window that would reach past either end is moved inwards, so that all windows share one compiled shape.
        last_window_start = ceil_div(len(inputs), hop) - _WINDOW_FRAMES
        parts = []
        for start in range(0, num_frames, stride):
            window_start = max(min(start - _CONTEXT_FRAMES, last_window_start), 0)
            window = inputs[window_start * hop : (window_start + _WINDOW_FRAMES) * hop]
            window_scores = self._score_once(model, window)
            left_context = start - window_start
            parts.append(window_scores[left_context : left_context + stride])
        return np.concatenate(parts)

    def transcribe(self, scores: Float[np.ndarray, "T V"]) -> str:
        """Return the words of the best path. The text is empty if the grammar has no path of this length."""
        if self.grammar is None:
            return self.units.text(scores.argmax(axis=1).tolist())
        return self.grammar.transcribe(scores)

    def check_fits(self, recording: Recording, num_frames: int) -> list[str]:
        """Return the transcript's normalised words, or raise `InputError` if `num_frames` frames cannot spell them."""
        words = self.units.words(recording.text)
        needed = self.units.fewest_frames(words, recording.place)
        if needed > num_frames:
            raise InputError(
                f"{recording.place}: the transcript needs {needed} frames, and the recording has {num_frames}."
            )
        return words

    def _score_once(self, model: Model, inputs: Float[np.ndarray, "N *bins"]) -> Float[np.ndarray, "T V"]:
        hop = self.module.arch.hop
        padded_frames = bucket(ceil_div(len(inputs), hop), per_doubling=8, smallest=64)
        padded, lengths = pad_rows([inputs], 1, hop * padded_frames)
        scores = to_host(log_probabilities(self.module, model.params, padded, lengths))
        return scores[0, : self.module.frames(len(inputs))]


def _read_preprocessor(folder: Path) -> tuple[Path, dict[str, Any]]:
    """Return the file that transformers takes the feature extractor's settings from, and those settings."""
    file = folder / _PROCESSOR_FILE
    processor = read_json(file) if file.exists() else {}
    settings = processor.get("feature_extractor") or processor.get("audio_processor")
    if settings:
        return file, settings
    file = folder / _PREPROCESSOR_FILE
    return file, read_json(file) if file.exists() else {}
