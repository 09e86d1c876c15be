"""Run an acoustic model over recordings of any length, to transcribe them or to align their words."""

import dataclasses
import itertools
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from jaxprefix import automata
from jaxprefix.automata.buckets import bucket
from jaxprefix.binding import Model
from jaxprefix.checkpoints import read_json, read_module, write_json
from jaxprefix.compiling import compiled
from jaxprefix.errors import InputError, UnsupportedError
from jaxprefix.models.acoustic import AcousticModel
from jaxprefix.numerics import reduce_log_sum_exp
from jaxprefix.sharding import to_host
from jaxprefix.speech.audio import Recording, model_inputs
from jaxprefix.speech.batches import padded
from jaxprefix.speech.config import Decoding
from jaxprefix.speech.grammars import Grammar
from jaxprefix.speech.units import Units

__all__ = ["Recognizer", "Word", "log_probabilities"]

# In frames. A longer recording than `_WHOLE` is run in windows, whose `_CONTEXT` at each end is thrown away.
_WHOLE, _WINDOW, _CONTEXT = 1536, 1024, 100
_PREPROCESSOR = "preprocessor_config.json"


class Word(NamedTuple):
    """A word as the user wrote it, its time in seconds, and the mean probability of its tokens over their frames."""

    word: str
    start: float
    duration: float
    confidence: float


@compiled(static=["module"])
def log_probabilities(module: AcousticModel, params: PyTree, inputs: Array, lengths: Int[Array, " B"]) -> Array:
    logits = module.logits(params, inputs, lengths)
    return logits - reduce_log_sum_exp(logits, axes=-1, keepdims=True)


@dataclasses.dataclass(frozen=True)
class Recognizer:
    """All that speech needs besides the weights. Without a `grammar`, each frame's likeliest letter is taken."""

    module: AcousticModel
    units: Units
    normalize: bool = True
    grammar: Grammar | None = None

    @classmethod
    def load(cls, folder: Path) -> Self:
        module, units = read_module(folder, AcousticModel), Units.load(folder)
        preprocessor = read_json(folder / _PREPROCESSOR) if (folder / _PREPROCESSOR).exists() else {}
        if (rate := preprocessor.get("sampling_rate", module.arch.sampling_rate)) != module.arch.sampling_rate:
            raise UnsupportedError(f"{folder / _PREPROCESSOR}: sampling_rate={rate} is not implemented for this model.")
        return cls(module, units, preprocessor.get("do_normalize", True), Grammar.load(units, folder))

    def save(self, folder: Path) -> None:
        self.units.save(folder)
        write_json(
            {"sampling_rate": self.module.arch.sampling_rate, "do_normalize": self.normalize},
            folder / _PREPROCESSOR,
            update=True,
        )
        Grammar.save(self.grammar, folder)

    def decoding(self, decode: Decoding) -> Self:
        """Take up the grammar whose files `decode` names, if it names any."""
        grammar = self.grammar
        if decode.graph and decode.words:
            grammar = Grammar.read(self.units, decode.graph, decode.words)
        elif decode.words:
            grammar = Grammar.of_word_list(self.units, decode.words, decode.lm_weight)
        elif decode.arpa:
            grammar = Grammar.of_arpa(self.units, decode.arpa, decode.lm_weight)
        return dataclasses.replace(self, grammar=grammar)

    def inputs(self, recording: Recording) -> Float[np.ndarray, "N *bins"]:
        inputs = model_inputs(recording.samples(self.module.arch.sampling_rate), self.module.arch, self.normalize)
        if not self.module.frames(len(inputs)):
            raise InputError(f"{recording.place}: {recording.name} is too short for a single frame.")
        return inputs

    def scores(self, model: Model, inputs: Float[np.ndarray, "N *bins"]) -> Float[np.ndarray, "T V"]:
        """Each frame's log-probabilities. Memory does not grow with the length, but for these."""
        hop, frames = self.module.arch.hop, self.module.frames(len(inputs))

        def run(part: np.ndarray) -> np.ndarray:
            batch = padded([part], 1, hop * bucket(-(-len(part) // hop), per_doubling=8, smallest=64))
            return to_host(log_probabilities(self.module, model.params, *batch))[0, : self.module.frames(len(part))]

        if frames <= _WHOLE:
            return run(inputs)
        parts, stride = [], _WINDOW - 2 * _CONTEXT
        for start in range(0, frames, stride):
            first = max(min(start - _CONTEXT, -(-len(inputs) // hop) - _WINDOW), 0)
            parts.append(run(inputs[first * hop : (first + _WINDOW) * hop])[start - first :][:stride])
        return np.concatenate(parts)

    def transcribe(self, scores: Float[np.ndarray, "T V"]) -> str:
        """The best path's words; none if the grammar has no path of this length."""
        if not self.grammar:
            return self.units.text(scores.argmax(axis=1).tolist())
        _, outputs = _best_path(self.grammar.graph, scores)
        return " ".join(self.grammar.words[output] for output in outputs[outputs > 0].tolist())

    def check_fits(self, recording: Recording, frames: int) -> list[str]:
        """The transcript's plain words, if the model can say them in so many frames."""
        words = self.units.words(recording.text)
        if (needed := self.units.fewest_frames(words, recording.place)) > frames:
            raise InputError(
                f"{recording.place}: the transcript needs {needed} frames, and the recording has {frames}."
            )
        return words

    def align(self, recording: Recording, scores: Float[np.ndarray, "T V"]) -> list[Word]:
        """Time each of the transcript's words within the file. One that is only punctuation lasts no time."""
        units, step = self.units, self.module.arch.frame_seconds
        graph = units.over_frames(units.transcript(self.check_fits(recording, len(scores)), recording.place))
        labels, outputs = _best_path(automata.stack([graph]), scores)
        if (labels < 0).any():
            raise InputError(f"{recording.place}: the transcript is too long for the recording's {len(scores)} frames.")
        silent = [units.tokens[token] for token in (units.blank, units.delimiter) if token is not None]
        spoken = np.flatnonzero(~np.isin(labels // units.states_per_token, silent))
        written = recording.text.split()
        # The plain words before each written one tell which of the spoken frames are its own.
        before = np.cumsum([0, *(len(units.words(word)) for word in written)])
        cuts = np.searchsorted(np.maximum.accumulate(outputs)[spoken], before, side="right")
        words, end = [], 0
        for word, (first, last) in zip(written, itertools.pairwise(cuts), strict=True):
            frames = spoken[first:last]
            start, end = (frames[0], frames[-1] + 1) if len(frames) else (end, end)
            confidence = np.exp(scores[frames, labels[frames]]).mean() if len(frames) else 1
            opens, closes = (round(recording.offset + int(frame) * step, 3) for frame in (start, end))
            words.append(Word(word, opens, round(closes - opens, 3), round(float(confidence), 3)))
        return words


def _best_path(graph: automata.Automaton, scores: Float[np.ndarray, "T V"]) -> tuple[np.ndarray, np.ndarray]:
    """The label and the output of each frame."""
    batch = padded([scores], 1, bucket(len(scores), per_doubling=2, smallest=64))
    best = automata.viterbi(graph, *batch, low_memory=len(scores) * graph.num_states > 2**26)
    return np.asarray(best.labels)[0, : len(scores)], np.asarray(best.outputs)[0, : len(scores)]
