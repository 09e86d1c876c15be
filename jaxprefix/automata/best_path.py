"""The single best path through a graph and a sequence of scores."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxprefix.automata.automaton import Automaton
from jaxprefix.automata.checks import check_batch, sanitized_batch
from jaxprefix.automata.dispatch import dispatch
from jaxprefix.automata.indexing import IN_BOUNDS, by_slot, shift, take, take_from_row
from jaxprefix.automata.layouts import Banded
from jaxprefix.automata.sharding import batch_sharded
from jaxprefix.automata.sweep import Frame, sweep

__all__ = ["BestPath", "Segment", "viterbi"]

StateScores = Float[Array, " states"]
# The arc by which the best path enters each state.
Backpointers = Int[Array, " states"]


class Segment(NamedTuple):
    """A run of frames that a path spent in one state, reading one column.

    Attributes:
        start: The first frame.
        stop: The frame after the last one.
        label: The column that the path read.
        output: The output label of the first frame's arc, or 0 if that arc has none.
        state: The state that the path was in.

    Example:
        >>> scores = np.log([[[0.9, 0.1], [0.2, 0.8]]])
        >>> automata.viterbi(automata.ctc_graph([1]), scores, [2]).segments(0)[1]
        Segment(start=1, stop=2, label=1, output=1, state=1)
    """

    start: int
    stop: int
    label: int
    output: int
    state: int


class BestPath(NamedTuple):
    """The result of `viterbi`.

    Past a sequence's length, and in every frame of a sequence that no path fits, `labels` and `states` are -1 and
    `outputs` is 0.

    Attributes:
        score: The score of each sequence's best path, or `-inf` if no path fits.
        labels: The column that the path reads in each frame.
        outputs: The output label of each frame's arc, or 0 if that arc has none.
        states: The state that each frame's arc enters.

    Example:
        >>> scores = np.log([[[0.9, 0.1], [0.2, 0.8]]])
        >>> best = automata.viterbi(automata.ctc_graph([1]), scores, lengths=[1])  # The second frame is padding.
        >>> best.labels.tolist(), best.outputs.tolist(), best.states.tolist()
        ([[1, -1]], [[1, 0]], [[1, -1]])
    """

    score: Float[Array, " batch"]
    labels: Int[Array, "batch frames"]
    outputs: Int[Array, "batch frames"]
    states: Int[Array, "batch frames"]

    def segments(self, sequence: int) -> list[Segment]:
        """Cut one path into segments, wherever its state or its label changes and wherever it has an output label.

        Args:
            sequence: The index of the sequence in the batch.

        Returns:
            Named tuples `(start, stop, label, output, state)`, which cover the frames from `start` to `stop - 1`.

        Example:
            >>> scores = np.log([[[0.9, 0.1], [0.2, 0.8]]])
            >>> best = automata.viterbi(automata.ctc_graph([1]), scores, [2])
            >>> [(segment.start, segment.stop, segment.label) for segment in best.segments(0)]
            [(0, 1, 0), (1, 2, 1)]
        """
        labels = np.asarray(self.labels[sequence])
        outputs = np.asarray(self.outputs[sequence])
        states = np.asarray(self.states[sequence])
        is_on_path = labels >= 0
        label_changes = np.diff(labels, prepend=-1) != 0
        state_changes = np.diff(states, prepend=-1) != 0
        starts = np.flatnonzero(is_on_path & (label_changes | state_changes | (outputs != 0)))
        boundaries = np.append(starts, np.count_nonzero(is_on_path))
        rows = np.stack([starts, boundaries[1:], labels[starts], outputs[starts], states[starts]], axis=1)
        return [Segment(*row) for row in rows.tolist()]


def viterbi(
    graph: Automaton,
    scores: Float[Array, "batch frames columns"],
    lengths: Int[Array, " batch"],
    *,
    low_memory: bool = False,
) -> BestPath:
    """Find the best path through a graph for each sequence. If several paths tie, one of them is returned.

    The result's `score` can be differentiated. Its gradient is the number of times that the path used each score and
    each weight.

    Args:
        graph: One graph for the whole batch, or a stack with one graph for each sequence.
        scores: The score of each column in each frame, as natural logarithms. They need not be normalised.
        lengths: The number of frames in each sequence. Later frames are padding and are ignored.
        low_memory: Store the states of about `2 * sqrt(frames)` frames instead of all frames, at the cost of a second
            forward pass.

    Raises:
        InputError: A shape, length, label or weight is invalid. If the invalid value is traced by `jax.jit`, that
            sequence's score is NaN instead.

    Example:
        >>> scores = np.log([[[0.9, 0.1], [0.2, 0.8]]])  # One sequence of two frames. Column 0 is the blank.
        >>> best = automata.viterbi(automata.ctc_graph([1]), scores, lengths=[2])
        >>> print(best.labels, f"{np.exp(best.score[0]):.2f}")
        [[0 1]] 0.72
    """
    scores, lengths = check_batch(graph, scores, lengths)
    return _viterbi(scores, lengths, graph, low_memory=low_memory)


@functools.partial(jax.jit, static_argnames="low_memory")
@batch_sharded
def _viterbi(scores: Array, lengths: Array, graph: Automaton, *, low_memory: bool) -> BestPath:
    frames = scores.shape[1]
    graph_axis = 0 if graph.is_stack else None
    best_paths = jax.vmap(functools.partial(_best_path, low_memory), in_axes=(graph_axis, 0, 0, 0))
    graph, *batch = sanitized_batch(graph, scores, lengths)
    best = dispatch(lambda graph: best_paths(graph, *batch), graph)
    # `sanitized_batch` adds a frame to a batch that has none.
    return BestPath(best.score, best.labels[:, :frames], best.outputs[:, :frames], best.states[:, :frames])


def _best_path(low_memory: bool, graph: Automaton, scores: Array, length: Array, is_valid: Array) -> BestPath:
    first_state, arcs, last_state = _search(*jax.lax.stop_gradient((graph, scores)), length, low_memory)

    # Summing along the path is more accurate than the search's running totals, and it gives the gradient.
    frames = jnp.arange(len(scores), dtype=jnp.int32)
    is_frame = frames < length
    labels = graph.labels[arcs]
    steps = graph.weights[arcs] + scores[frames, labels]
    score = graph.initial[first_state] + jnp.where(is_frame, steps, 0).sum() + graph.final[last_state]

    is_found = is_valid & (last_state >= 0)
    is_on_path = is_found & is_frame
    score_without_path = jnp.where(is_valid, -jnp.inf, jnp.nan)
    return BestPath(
        score=jnp.where(is_found, score, score_without_path),
        labels=jnp.where(is_on_path, labels, -1),
        outputs=jnp.where(is_on_path, graph.outputs[arcs], 0),
        states=jnp.where(is_on_path, graph.targets[arcs], -1),
    )


def _search(graph: Automaton, scores: Array, length: Array, low_memory: bool) -> tuple[Array, Array, Array]:
    """Return the best path's first state, its arcs and its last state. The last state is -1 if there is no path."""
    step = _banded_step if isinstance(graph.layout, Banded) else _arc_list_step

    def advance(best: StateScores, t: Frame) -> tuple[StateScores, Backpointers]:
        arrived, backpointers = step(graph, best, scores, t)
        # Only differences between states matter, and float32 resolves those best near zero.
        peak = arrived.max()
        centred = arrived - jnp.where(peak > -jnp.inf, peak, 0)
        return jnp.where(t < length, centred, best), backpointers

    def best_final_state(best: StateScores) -> Array:
        totals = best + graph.final
        return jnp.where(totals.max() > -jnp.inf, totals.argmax().astype(jnp.int32), -1)

    def retreat(state: Array, t: Frame, backpointers: Backpointers) -> tuple[Array, Array]:
        arc = backpointers[state]
        return jnp.where(t < length, graph.sources[arc], state), arc

    best, first_state, arcs = sweep(advance, best_final_state, retreat, graph.initial, len(scores), low_memory)
    return first_state, arcs, best_final_state(best)


def _arc_list_step(graph: Automaton, best: StateScores, scores: Array, t: Frame) -> tuple[StateScores, Backpointers]:
    """Advance any graph by one frame."""
    candidates = take(best, graph.sources) + graph.weights + take_from_row(scores, t, graph.labels)
    arrived = jnp.full_like(best, -jnp.inf).at[graph.targets].max(candidates, **IN_BOUNDS)
    # There is no scatter for argmax, so a second scatter takes the highest-numbered arc that reaches the maximum.
    is_winner = candidates == take(arrived, graph.targets)
    winners = jnp.where(is_winner, jnp.arange(len(candidates), dtype=jnp.int32), 0)
    backpointers = jnp.zeros_like(best, jnp.int32).at[graph.targets].max(winners, **IN_BOUNDS)
    return arrived, backpointers


def _banded_step(graph: Automaton, best: StateScores, scores: Array, t: Frame) -> tuple[StateScores, Backpointers]:
    """Advance a banded graph by one frame."""
    layout: Any = graph.layout
    arrived = jnp.full_like(best, -jnp.inf)
    backpointers = jnp.zeros_like(best, jnp.int32)
    band_weights = by_slot(graph.weights, layout.arcs, -jnp.inf)
    for distance, (arcs, weights) in enumerate(zip(layout.arcs, band_weights, strict=True)):
        candidates = shift(best, distance, -jnp.inf) + weights
        backpointers = jnp.where(candidates > arrived, arcs, backpointers)
        arrived = jnp.maximum(arrived, candidates)
    # The arcs into a state share their label, so its score can be added after the maximum.
    return arrived + take_from_row(scores, t, layout.labels), backpointers
