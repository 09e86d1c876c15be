"""CTC, the HMM full sum and LF-MMI: the graphs of a batch on the host, and its gradient on the device."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PyTree

from jaxprefix import automata
from jaxprefix.automata import Automaton
from jaxprefix.automata.buckets import bucket
from jaxprefix.compiling import compiled
from jaxprefix.errors import InputError
from jaxprefix.models.acoustic import AcousticModel
from jaxprefix.models.acoustic.model import frame_mask
from jaxprefix.sharding import LANES, as_weights, constrain
from jaxprefix.speech.batches import padded
from jaxprefix.speech.config import SpeechConfig
from jaxprefix.speech.recognizer import log_probabilities
from jaxprefix.speech.units import Units

__all__ = ["Criterion"]

Words = tuple[str, ...]


class Criterion:
    """The config's loss, for transcripts whose words `units` can say."""

    def __init__(self, config: SpeechConfig, module: AcousticModel, units: Units, transcripts: Sequence[Words]) -> None:
        self._config, self._module, self._units = config, module, units
        self._transcript = functools.lru_cache(maxsize=4096)(lambda words: units.transcript(words, "data.train"))
        self._numerator = functools.lru_cache(maxsize=4096)(self._build_numerator)
        self._language_model = self._denominator = None
        if config.denominator and Path(config.denominator).suffix.lower() != ".arpa":
            self._denominator = units.read_graph(config.denominator)
        elif config.task == "lfmmi":
            self._language_model = (
                automata.read_arpa(config.denominator, units.tokens)
                if config.denominator
                else automata.estimate_ngram(map(self._transcript, transcripts), config.denominator_order)
            )
            self._denominator = units.over_frames(self._language_model)

    def check(self, words: Words, place: str) -> None:
        """Refuse a transcript that a denominator from a file cannot say."""
        if self._config.denominator and not np.isfinite(self._numerator(words).final).any():
            raise InputError(f"{place}: {self._config.denominator} has no path for the transcript.")

    def targets(self, transcripts: Sequence[Words], count: int) -> Any:
        """Labels with their lengths for CTC on letters, and else a stack of graphs; padded to `count` rows."""
        if self._config.task == "ctc" and self._units.spells:
            labels = [np.array(self._units.spelled(words, "data.train"), np.int32) for words in transcripts]
            return padded(labels, count, bucket(max(map(len, labels)), per_doubling=1, smallest=16))
        graphs = [self._numerator(words) for words in transcripts]
        sizes = max(graph.num_states for graph in graphs), max(len(graph.labels) for graph in graphs)
        states, arcs = (bucket(size, per_doubling=1, smallest=32) for size in sizes)
        return automata.stack(graphs + graphs[-1:] * (count - len(graphs)), min_states=states, min_arcs=arcs)

    def gradient(self, params: PyTree, inputs: Array, lengths: Array, targets: Any) -> tuple[Array, Array, PyTree]:
        """The mean loss of the rows that have a path, how many those are, and its gradient."""
        blank = self._units.tokens.get(self._units.blank or "")
        prior = self._config.prior_scale if self._config.task == "hmm" else 0
        options = self._module, blank, self._config.leak, prior, self._config.freeze_feature_encoder
        return _gradient(options, params, (inputs, lengths, targets, self._denominator))

    def _build_numerator(self, words: Words) -> Automaton:
        """Under LF-MMI, the denominator's own paths that say `words`, so that the loss is never negative."""
        if self._language_model is not None:
            return self._units.over_frames(automata.restrict(self._language_model, self._transcript(words)))
        frames = self._units.over_frames(self._transcript(words))
        return frames if self._denominator is None else automata.restrict(self._denominator, frames)


@compiled(static=["options"], gives=("other", "other", "gradient"))
def _gradient(options: tuple, params: PyTree, batch: tuple) -> tuple[Array, Array, PyTree]:
    loss_of = functools.partial(_mean_loss, *options)
    (loss, count), grads = jax.value_and_grad(loss_of, has_aux=True)(params, *batch)
    return loss, count, as_weights(grads)


def _mean_loss(
    module: AcousticModel,
    blank: int,
    leak: float,
    prior_scale: float,
    freeze: bool,
    params: PyTree,
    inputs: Float[Array, "B N *bins"],
    lengths: Int[Array, " B"],
    targets: Any,
    denominator: Automaton | None,
) -> tuple[Float[Array, ""], Int[Array, ""]]:
    params = {
        name: lax.stop_gradient(x) if freeze and name.startswith("feature_extractor") else x
        for name, x in params.items()
    }
    inputs, lengths = constrain((inputs, lengths), LANES)
    scores, frames = constrain(log_probabilities(module, params, inputs, lengths), LANES), module.frames(lengths)
    if prior_scale:
        posteriors = jnp.exp(scores).mean(axis=(0, 1), keepdims=True, where=frame_mask(scores, frames))
        scores -= prior_scale * lax.stop_gradient(jnp.log(jnp.nan_to_num(posteriors) + 1e-6))
    if denominator is not None:
        losses = automata.lfmmi_loss(scores, frames, targets, denominator, leak=leak)
    elif isinstance(targets, Automaton):
        losses = -automata.forward_backward(targets, scores, frames).log_total
    else:
        labels, counts = targets
        losses = automata.ctc_loss(scores, _paddings(scores, frames), labels, _paddings(labels, counts), blank)
    used = (frames > 0) & (losses != jnp.inf)
    return jnp.where(used, losses, 0).sum() / jnp.maximum(used.sum(dtype=jnp.float32), 1), used.sum()


def _paddings(rows: Array, lengths: Int[Array, " B"]) -> Float[Array, "B N"]:
    return (jnp.arange(rows.shape[1])[None] >= lengths[:, None]).astype(jnp.float32)
