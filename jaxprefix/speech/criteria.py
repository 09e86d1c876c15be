"""Build the targets of CTC, the HMM full sum and LF-MMI on the host."""

import functools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from jaxprefix import automata
from jaxprefix.automata import Automaton
from jaxprefix.automata.buckets import bucket
from jaxprefix.errors import InputError
from jaxprefix.models.acoustic import AcousticModel
from jaxprefix.speech import losses
from jaxprefix.speech.batches import pad_rows
from jaxprefix.speech.config import SpeechConfig
from jaxprefix.speech.losses import Targets
from jaxprefix.speech.units import Units

__all__ = ["Criterion", "Words"]

Words = tuple[str, ...]

_CACHED_GRAPHS = 4096


class Criterion:
    """The loss that a config asks for, with the graphs that it needs. `units` must be able to spell every word."""

    def __init__(self, config: SpeechConfig, module: AcousticModel, units: Units, transcripts: Sequence[Words]) -> None:
        self._config = config
        self._units = units
        self._options = losses.LossOptions(
            module=module,
            blank=units.tokens.get(units.blank or ""),
            leak=config.leak,
            prior_scale=config.prior_scale if config.task == "hmm" else 0,
            freeze_feature_encoder=config.freeze_feature_encoder,
        )
        self._token_graph = functools.lru_cache(_CACHED_GRAPHS)(self._build_token_graph)
        self._numerator = functools.lru_cache(_CACHED_GRAPHS)(self._build_numerator)

        # The language model is a graph over tokens, and the denominator is a graph over frames.
        self._language_model: Automaton | None = None
        self._denominator: Automaton | None = None
        if config.denominator and Path(config.denominator).suffix.lower() != ".arpa":
            self._denominator = units.read_graph(config.denominator)
        elif config.task == "lfmmi":
            self._language_model = self._build_language_model(transcripts)
            self._denominator = units.over_frames(self._language_model)

    def check(self, words: Words, place: str) -> None:
        """Raise `InputError` if the denominator comes from a file and has no path for `words`."""
        if self._config.denominator and not np.isfinite(self._numerator(words).final).any():
            raise InputError(f"{place}: {self._config.denominator} has no path for the transcript.")

    def targets(self, transcripts: Sequence[Words], num_rows: int) -> Targets:
        """Return the targets of a batch, padded to `num_rows` rows."""
        if self._config.task == "ctc" and self._units.spells:
            labels = [np.array(self._units.spelled(words, "data.train"), np.int32) for words in transcripts]
            length = bucket(max(map(len, labels)), per_doubling=1, smallest=16)
            return pad_rows(labels, num_rows, length)

        graphs = [self._numerator(words) for words in transcripts]
        num_states = bucket(max(graph.num_states for graph in graphs), per_doubling=1, smallest=32)
        num_arcs = bucket(max(len(graph.labels) for graph in graphs), per_doubling=1, smallest=32)
        # A padding row has no frames, so the loss ignores it, and any graph will do.
        padding = [graphs[-1]] * (num_rows - len(graphs))
        return automata.stack(graphs + padding, min_states=num_states, min_arcs=num_arcs)

    def gradient(
        self, params: PyTree, inputs: Float[np.ndarray, "B N *bins"], lengths: Int[np.ndarray, " B"], targets: Targets
    ) -> tuple[Float[Array, ""], Int[Array, ""], PyTree]:
        """Return the mean loss over the rows that have a path, the number of those rows, and the loss's gradient."""
        return losses.gradient(self._options, params, inputs, lengths, targets, self._denominator)

    def _build_token_graph(self, words: Words) -> Automaton:
        return self._units.transcript(words, "data.train")

    def _build_language_model(self, transcripts: Sequence[Words]) -> Automaton:
        if self._config.denominator:
            return automata.read_arpa(self._config.denominator, self._units.tokens)
        return automata.estimate_ngram(map(self._token_graph, transcripts), self._config.denominator_order)

    def _build_numerator(self, words: Words) -> Automaton:
        """Build the graph over frames of a transcript.

        Under LF-MMI, the graph holds the denominator's own paths for `words`, so that the loss is never negative.
        """
        token_graph = self._token_graph(words)
        if self._language_model is not None:
            return self._units.over_frames(automata.restrict(self._language_model, token_graph))
        frame_graph = self._units.over_frames(token_graph)
        if self._denominator is not None:
            return automata.restrict(self._denominator, frame_graph)
        return frame_graph
