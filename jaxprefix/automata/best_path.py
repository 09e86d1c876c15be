"""The single best path through a graph and a sequence of scores."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxprefix.automata.automaton import Automaton
from jaxprefix.automata.checks import check_batch, sanitized_batch
from jaxprefix.automata.indexing import IN_BOUNDS, by_slot, shift, take, take_from_row
from jaxprefix.automata.layouts import Banded
from jaxprefix.automata.sharding import batch_sharded
from jaxprefix.automata.sweep import Frame, sweep

__all__ = ["BestPath", "Segment", "viterbi"]

StateScores = Float[Array, " states"]
# The best score of each state a frame later, and the arc that it came by.
Step = tuple[StateScores, Int[Array, " states"]]


class Segment(NamedTuple):
    """The frames from `start` up to, but without, `stop`, which a path spent in one state reading one column."""

    start: int
    stop: int
    label: int
    output: int
    state: int


class BestPath(NamedTuple):
    """The result of `viterbi`. Past a sequence's length, or where no path fits, `outputs` is 0 and the rest -1."""

    score: Float[Array, " batch"]
    labels: Int[Array, "batch frames"]
    outputs: Int[Array, "batch frames"]
    states: Int[Array, "batch frames"]  # where each frame's arc leads

    def segments(self, sequence: int) -> list[Segment]:
        """One sequence's path, cut wherever the state or the label changes or an output label is given."""
        labels, outputs, states = (np.asarray(x[sequence]) for x in self[1:])
        changes = (np.diff(labels, prepend=-1) != 0) | (np.diff(states, prepend=-1) != 0) | (outputs != 0)
        starts = np.flatnonzero(changes & (labels >= 0))
        stops = np.append(starts, np.count_nonzero(labels >= 0))[1:]
        rows = np.stack([starts, stops, labels[starts], outputs[starts], states[starts]], 1)
        return [Segment(*row) for row in rows.tolist()]


def viterbi(
    graph: Automaton,
    scores: Float[Array, "batch frames columns"],
    lengths: Int[Array, " batch"],
    *,
    low_memory: bool = False,
) -> BestPath:
    """Find each sequence's best path; of paths that tie, one. The arguments are those of `forward_backward`.

    `score` is `-inf` where no path fits. Otherwise its gradient counts what the path used.
    """
    return _viterbi(*check_batch(graph, scores, lengths), graph, low_memory=low_memory)


@functools.partial(jax.jit, static_argnames="low_memory")
@batch_sharded
def _viterbi(scores: Array, lengths: Array, graph: Automaton, *, low_memory: bool) -> BestPath:
    one_sequence = jax.vmap(functools.partial(_best_path, low_memory), (0 if graph.is_stack else None, 0, 0, 0))
    score, *path = one_sequence(*sanitized_batch(graph, scores, lengths))
    return BestPath(score, *(x[:, : scores.shape[1]] for x in path))


def _best_path(low_memory: bool, graph: Automaton, scores: Array, length: Array, valid: Array) -> BestPath:
    first, arcs, last = _search(*jax.lax.stop_gradient((graph, scores)), length, low_memory)
    frames = jnp.arange(len(scores), dtype=jnp.int32)
    # Summing along the path is more accurate than the search's running totals, and gives the gradient.
    steps = graph.weights[arcs] + scores[frames, graph.labels[arcs]]
    score = graph.initial[first] + jnp.where(frames < length, steps, 0).sum() + graph.final[last]
    found = valid & (last >= 0)
    on_path = found & (frames < length)
    return BestPath(
        jnp.where(found, score, jnp.where(valid, -jnp.inf, jnp.nan)),
        jnp.where(on_path, graph.labels[arcs], -1),
        jnp.where(on_path, graph.outputs[arcs], 0),
        jnp.where(on_path, graph.targets[arcs], -1),
    )


def _search(graph: Automaton, scores: Array, length: Array, low_memory: bool) -> tuple[Array, Array, Array]:
    """The best path's first state, its arcs and its last state, which is -1 if there is no path."""
    step = _banded_step if isinstance(graph.layout, Banded) else _arc_list_step

    def advance(best: StateScores, t: Frame) -> Step:
        arrived, arcs = step(graph, best, scores, t)
        peak = arrived.max()
        return jnp.where(t < length, arrived - jnp.where(peak > -jnp.inf, peak, 0), best), arcs

    def turn(best: StateScores) -> Array:
        ends = best + graph.final
        return jnp.where(ends.max() > -jnp.inf, ends.argmax().astype(jnp.int32), -1)

    def retreat(state: Array, t: Frame, arcs: Array) -> tuple[Array, Array]:
        return jnp.where(t < length, graph.sources[arcs[state]], state), arcs[state]

    best, first, arcs = sweep(advance, turn, retreat, graph.initial, len(scores), low_memory)
    return first, arcs, turn(best)


def _arc_list_step(graph: Automaton, best: StateScores, scores: Array, t: Frame) -> Step:
    terms = take(best, graph.sources) + graph.weights + take_from_row(scores, t, graph.labels)
    arrived = jnp.full_like(best, -jnp.inf).at[graph.targets].max(terms, **IN_BOUNDS)
    winners = jnp.where(terms == take(arrived, graph.targets), jnp.arange(len(terms), dtype=jnp.int32), 0)
    return arrived, jnp.zeros_like(best, jnp.int32).at[graph.targets].max(winners, **IN_BOUNDS)


def _banded_step(graph: Automaton, best: StateScores, scores: Array, t: Frame) -> Step:
    layout: Any = graph.layout
    arrived, winners = jnp.full_like(best, -jnp.inf), jnp.zeros_like(best, jnp.int32)
    for k, (arcs, weights) in enumerate(zip(layout.arcs, by_slot(graph.weights, layout.arcs, -jnp.inf), strict=True)):
        term = shift(best, k, -jnp.inf) + weights
        arrived, winners = jnp.maximum(arrived, term), jnp.where(term > arrived, arcs, winners)
    return arrived + take_from_row(scores, t, layout.labels), winners
