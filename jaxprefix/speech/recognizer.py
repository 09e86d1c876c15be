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
from jaxprefix.speech.audio import Recording
from jaxprefix.speech.batches import ceil_div, pad_rows
from jaxprefix.speech.config import Decoding
from jaxprefix.speech.features import model_inputs
from jaxprefix.speech.grammars import Grammar
from jaxprefix.speech.units import Units

__all__ = ["Recognizer", "Word", "log_probabilities"]

# A recording of more than `_MAX_SINGLE_PASS_FRAMES` is scored in overlapping windows. The frames at each end of a
# window only give context, and their scores are taken from the neighbouring window.
_MAX_SINGLE_PASS_FRAMES = 1536
_WINDOW_FRAMES = 1024
_CONTEXT_FRAMES = 100
# Above this many frames times states, the search recomputes its backpointers in place of storing them all.
_MAX_BACKPOINTERS = 2**26
_PREPROCESSOR_FILE = "preprocessor_config.json"


class Word(NamedTuple):
    """An aligned word.

    Attributes:
        word: The word as the transcript has it, with its case and punctuation.
        start, duration: The word's place in the audio file, in seconds.
        confidence: The mean probability of the word's tokens over their frames.
    """

    word: str
    start: float
    duration: float
    confidence: float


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
        grammar: The graph that `transcribe` searches. Without one, it takes the likeliest letter of each frame.
    """

    module: AcousticModel
    units: Units
    normalize: bool = True
    grammar: Grammar | None = None

    @classmethod
    def load(cls, folder: Path) -> Self:
        """Read the recognizer from a model's folder."""
        module = read_module(folder, AcousticModel)
        units = Units.load(folder)
        file = folder / _PREPROCESSOR_FILE
        preprocessor = read_json(file) if file.exists() else {}
        rate = preprocessor.get("sampling_rate", module.arch.sampling_rate)
        if rate != module.arch.sampling_rate:
            raise UnsupportedError(
                f"{file}: sampling_rate={rate} is not implemented for this model, "
                f"which takes {module.arch.sampling_rate}."
            )
        return cls(module, units, preprocessor.get("do_normalize", True), Grammar.load(units, folder))

    def save(self, folder: Path) -> None:
        """Write the units, the preprocessing and the grammar into a model's folder."""
        self.units.save(folder)
        preprocessor = {"sampling_rate": self.module.arch.sampling_rate, "do_normalize": self.normalize}
        write_json(preprocessor, folder / _PREPROCESSOR_FILE, update=True)
        Grammar.save(self.grammar, folder)

    def decoding(self, decode: Decoding) -> Self:
        """Return a recognizer with the grammar whose files `decode` names. If it names none, the grammar stays."""
        grammar = self.grammar
        if decode.graph and decode.words:
            grammar = Grammar.read(self.units, decode.graph, decode.words)
        elif decode.words:
            grammar = Grammar.of_word_list(self.units, decode.words, decode.lm_weight)
        elif decode.arpa:
            grammar = Grammar.of_arpa(self.units, decode.arpa, decode.lm_weight)
        return dataclasses.replace(self, grammar=grammar)

    def inputs(self, recording: Recording) -> Float[np.ndarray, "N *bins"]:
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
        _, outputs = _best_path(self.grammar.graph, scores)
        return " ".join(self.grammar.words[output] for output in outputs[outputs > 0].tolist())

    def check_fits(self, recording: Recording, num_frames: int) -> list[str]:
        """Return the transcript's normalised words, or raise `InputError` if `num_frames` frames cannot spell them."""
        words = self.units.words(recording.text)
        needed = self.units.fewest_frames(words, recording.place)
        if needed > num_frames:
            raise InputError(
                f"{recording.place}: the transcript needs {needed} frames, and the recording has {num_frames}."
            )
        return words

    def align(self, recording: Recording, scores: Float[np.ndarray, "T V"]) -> list[Word]:
        """Find the time of each word of the transcript. A word that is only punctuation has the duration 0."""
        words = self.check_fits(recording, len(scores))
        graph = self.units.over_frames(self.units.transcript(words, recording.place))
        labels, outputs = _best_path(automata.stack([graph]), scores)
        if (labels < 0).any():
            raise InputError(f"{recording.place}: the transcript is too long for the recording's {len(scores)} frames.")

        def time_of(frame: int) -> float:
            return round(recording.offset + frame * self.module.arch.frame_seconds, 3)

        written_words = recording.text.split()
        frames_by_word = _frames_by_word(self.units, written_words, labels, outputs)
        aligned = []
        end = time_of(0)
        for word, frames in zip(written_words, frames_by_word, strict=True):
            if len(frames):
                start = time_of(int(frames[0]))
                end = time_of(int(frames[-1]) + 1)
                confidence = float(np.exp(scores[frames, labels[frames]]).mean())
            else:
                start = end
                confidence = 1.0
            aligned.append(Word(word, start, round(end - start, 3), round(confidence, 3)))
        return aligned

    def _score_once(self, model: Model, inputs: Float[np.ndarray, "N *bins"]) -> Float[np.ndarray, "T V"]:
        hop = self.module.arch.hop
        padded_frames = bucket(ceil_div(len(inputs), hop), per_doubling=8, smallest=64)
        padded, lengths = pad_rows([inputs], 1, hop * padded_frames)
        scores = to_host(log_probabilities(self.module, model.params, padded, lengths))
        return scores[0, : self.module.frames(len(inputs))]


def _best_path(
    graph: automata.Automaton, scores: Float[np.ndarray, "T V"]
) -> tuple[Int[np.ndarray, " T"], Int[np.ndarray, " T"]]:
    """Return the input label and the output label of each frame on the best path through `graph`."""
    num_frames = len(scores)
    padded, lengths = pad_rows([scores], 1, bucket(num_frames, per_doubling=2, smallest=64))
    best = automata.viterbi(graph, padded, lengths, low_memory=num_frames * graph.num_states > _MAX_BACKPOINTERS)
    labels = np.asarray(best.labels)[0, :num_frames]
    outputs = np.asarray(best.outputs)[0, :num_frames]
    return labels, outputs


def _frames_by_word(
    units: Units, written_words: list[str], labels: Int[np.ndarray, " T"], outputs: Int[np.ndarray, " T"]
) -> list[np.ndarray]:
    """Return the frames in which each written word is spoken, given the best path through the transcript's graph."""
    silent_tokens = [units.tokens[token] for token in (units.blank, units.delimiter) if token is not None]
    is_silent = np.isin(labels // units.states_per_token, silent_tokens)
    spoken_frames = np.flatnonzero(~is_silent)

    # The first frame of a normalised word outputs the word's position, counted from 1, and its other frames output 0.
    # The running maximum is therefore the position of the word that each frame belongs to.
    positions = np.maximum.accumulate(outputs)[spoken_frames]

    # A written word stands for any number of normalised words: two for "ill-bred", and none for "-".
    counts = [len(units.words(word)) for word in written_words]
    boundaries = np.searchsorted(positions, np.cumsum([0, *counts]), side="right")
    return [spoken_frames[start:end] for start, end in itertools.pairwise(boundaries)]
