"""Forced alignment under CTC: the frames in which the best path reads each label."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxprefix.automata.arrays import as_array
from jaxprefix.automata.automaton import Automaton
from jaxprefix.automata.best_path import viterbi
from jaxprefix.automata.checks import check_scores
from jaxprefix.automata.layouts import Banded
from jaxprefix.automata.sharding import batch_sharded
from jaxprefix.automata.transcripts import check_transcripts, sanitized_labels
from jaxprefix.automata.wide import finite_peak

__all__ = ["CtcAlignment", "ctc_align"]


class CtcAlignment(NamedTuple):
    """The result of `ctc_align`.

    In padding, and throughout a sequence that no alignment fits, `frame_labels`, `starts` and `stops` are -1, and
    `frame_scores` and `confidences` are 0.

    Attributes:
        score: The log-probability of each sequence's best alignment, or `-inf` if none fits.
        frame_labels: The class that the alignment reads in each frame, which may be the blank.
        frame_scores: The log-probability of that class in that frame.
        starts: The first frame of each label.
        stops: The frame after the last one of each label.
        confidences: The mean probability of each label over its frames.

    Example:
        >>> logits = np.log([[[0.9, 0.1], [0.2, 0.8], [0.4, 0.6]]])
        >>> alignment = automata.ctc_align(logits, [[0, 0, 1]], labels=[[1, 0]], label_paddings=[[0, 1]])
        >>> alignment.frame_labels.tolist(), alignment.starts.tolist()
        ([[0, 1, -1]], [[1, -1]])
    """

    score: Float[Array, " batch"]
    frame_labels: Int[Array, "batch frames"]
    frame_scores: Float[Array, "batch frames"]
    starts: Int[Array, "batch labels"]
    stops: Int[Array, "batch labels"]
    confidences: Float[Array, "batch labels"]


def ctc_align(
    logits: Float[Array, "batch frames classes"],
    logit_paddings: Float[Array, "batch frames"],
    labels: Int[Array, "batch labels"],
    label_paddings: Float[Array, "batch labels"],
    blank_id: int = 0,
    *,
    low_memory: bool = False,
) -> CtcAlignment:
    """Find the most probable CTC alignment of each label sequence, and the span of frames that it gives each label.

    It takes the arguments of `ctc_loss` and builds no graph on the host, so the labels may be traced by `jax.jit`.

    Args:
        logits: The unnormalised score of each class in each frame. The log-softmax is applied here.
        logit_paddings: 1 where a frame is padding, and 0 elsewhere.
        labels: The classes that each sequence spells, padded on the right.
        label_paddings: 1 where a label is padding, and 0 elsewhere.
        blank_id: The class of the blank.
        low_memory: Store fewer frames at the cost of a second forward pass, as in `viterbi`.

    Raises:
        InputError: A shape is wrong, or a label is the blank or is not a class. If the labels are traced by `jax.jit`,
            an invalid label makes its sequence's score NaN instead.

    Example:
        >>> logits = np.log([[[0.9, 0.1], [0.2, 0.8], [0.4, 0.6]]])
        >>> alignment = automata.ctc_align(logits, np.zeros((1, 3)), labels=[[1]], label_paddings=[[0]])
        >>> print(alignment.starts, alignment.stops, f"{alignment.confidences[0, 0]:.2f}")
        [[1]] [[3]] 0.70
    """
    logits = as_array(logits)
    check_scores("logits", logits.shape)
    transcripts = check_transcripts(logits.shape, logit_paddings, labels, label_paddings, blank_id)
    return _ctc_align(logits, *transcripts, blank_id, low_memory=low_memory)


@functools.partial(jax.jit, static_argnames="low_memory")
@batch_sharded
def _ctc_align(
    logits: Array, logit_paddings: Array, labels: Array, label_paddings: Array, blank_id: Array, *, low_memory: bool
) -> CtcAlignment:
    labels, num_labels, is_valid = sanitized_labels(labels, label_paddings, blank_id, classes=logits.shape[2])
    graphs = jax.vmap(_graph, in_axes=(0, 0, None))(labels, num_labels, blank_id)

    # The search takes its padding on the right, so the real frames move to the front and then back.
    is_padding = logit_paddings.astype(bool)
    order = jnp.argsort(is_padding, axis=1, stable=True)
    logprobs = _log_softmax(jnp.where(is_padding[..., None], 0, logits.astype(jnp.float32)))
    # `viterbi` gives NaN for a negative length that is traced.
    lengths = jnp.where(is_valid, jnp.sum(~is_padding, axis=1, dtype=jnp.int32), -1)
    best = viterbi(graphs, jnp.take_along_axis(logprobs, order[..., None], axis=1), lengths, low_memory=low_memory)
    places = jnp.argsort(order, axis=1)
    frame_labels = jnp.take_along_axis(best.labels, places, axis=1)
    states = jnp.take_along_axis(best.states, places, axis=1)

    frame_scores = jnp.take_along_axis(logprobs, frame_labels[..., None], axis=2)[..., 0]
    frame_scores = jnp.where(frame_labels >= 0, frame_scores, 0)
    spans = jax.vmap(functools.partial(_spans, labels.shape[1]))(states, frame_scores)
    return CtcAlignment(best.score, frame_labels, frame_scores, *spans)


def _log_softmax(logits: Float[Array, "*rest classes"]) -> Float[Array, "*rest classes"]:
    """Unlike JAX's, this leaves a frame whose logits are all `-inf` as it is."""
    centred = logits - finite_peak(logits)[..., None]
    norms = jnp.exp(centred).sum(-1, keepdims=True)
    return centred - jnp.log(jnp.where(norms == 0, 1, norms))


def _graph(labels: Int[Array, " labels"], num_labels: Int[Array, ""], blank_id: Int[Array, ""]) -> Automaton:
    """Build the graph of `ctc_graph` on the device. Label `u` is state `2 * u + 1`, and the even states are blanks."""
    num_states = 2 * len(labels) + 1
    states = jnp.arange(num_states, dtype=jnp.int32)
    state_labels = jnp.full(num_states, blank_id, jnp.int32).at[1::2].set(labels)

    # A path stays, moves to the next state, or skips the blank between two different labels.
    sources = jnp.stack([states, states - 1, states - 2])
    can_skip = state_labels != jnp.roll(state_labels, 2)
    exists = (sources >= 0).at[2].min(can_skip)
    is_final = (states == 2 * num_labels) | (states == 2 * num_labels - 1)
    arcs = jnp.arange(3 * num_states, dtype=jnp.int32)
    return Automaton(
        sources=sources.clip(0).reshape(-1),
        targets=jnp.tile(states, 3),
        labels=jnp.tile(state_labels, 3),
        outputs=jnp.zeros_like(arcs),
        weights=jnp.where(exists, 0, -jnp.inf).reshape(-1),
        initial=jnp.where(states == 0, 0, -jnp.inf),
        final=jnp.where(is_final, 0, -jnp.inf),
        layout=Banded(arcs.reshape(3, num_states), state_labels),  # type: ignore[arg-type]
    )


def _spans(num_labels: int, states: Int[Array, " frames"], frame_scores: Array) -> tuple[Array, Array, Array]:
    """Return the first frame, the frame after the last, and the mean probability of each label."""
    frames = jnp.arange(len(states), dtype=jnp.int32)
    # A segment of -1 is dropped, which is the fate of blanks and of frames off the path.
    positions = jnp.where(states % 2 == 1, states // 2, -1)
    counts = jax.ops.segment_sum(jnp.ones_like(frame_scores), positions, num_labels)
    starts = jax.ops.segment_min(frames, positions, num_labels)
    stops = jax.ops.segment_max(frames + 1, positions, num_labels)
    confidences = jax.ops.segment_sum(jnp.exp(frame_scores), positions, num_labels) / jnp.maximum(counts, 1)
    return jnp.where(counts > 0, starts, -1), jnp.where(counts > 0, stops, -1), confidences
