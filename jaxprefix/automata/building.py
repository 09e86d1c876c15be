"""How a builder makes one graph from others, whose weights may be traced.

A builder sees only a skeleton of each parent graph, which has no weights. It says which of the parents' arcs and states
each new arc and state stands for, and `inherit` then adds their weights.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Int

from jaxprefix.automata.arrays import readable
from jaxprefix.automata.automaton import PADDING, Automaton, origins_of, weights_of
from jaxprefix.automata.origins import NONE, Origins
from jaxprefix.errors import InputError

__all__ = ["Link", "Skeleton", "inherit", "possible", "skeleton"]


class Link(NamedTuple):
    """An arc without its weight. `number` is its index in its graph."""

    source: int
    target: int
    label: int
    output: int
    number: int


class Skeleton(NamedTuple):
    """A graph without its weights. If initial or final weights are traced, any state may be initial or final."""

    arcs: list[Link]
    initial: list[int]
    final: list[int]


def skeleton(graph: Automaton) -> Skeleton:
    """Read the structure of a single graph."""
    if graph.is_stack:
        raise InputError("A single graph is needed here, but this is a stack. Pass one of the stacked graphs.")
    fields = [graph.sources, graph.targets, graph.labels, graph.outputs]
    if not readable(*fields):
        raise InputError(
            "Graphs are built on the host, but the arcs of this one are traced. "
            "Build the graph outside jax.jit, and call its method reweighted inside."
        )
    columns = [np.asarray(field).tolist() for field in fields]
    links = map(Link, *columns, range(len(graph.labels)))
    arcs = [link for link in links if link.label != PADDING]
    return Skeleton(arcs, possible(graph.initial), possible(graph.final))


def possible(weights: jax.Array | np.ndarray) -> list[int]:
    """Return the indices of the weights that are not known to be `-inf`."""
    if not readable(weights):
        return list(range(len(weights)))
    return np.flatnonzero(np.asarray(weights) != -np.inf).tolist()


def inherit(
    graph: Automaton,
    parents: Sequence[Automaton],
    arcs: Sequence[Sequence[int]] | Int[np.ndarray, "parents arcs"],
    states: Sequence[Sequence[int]] | Int[np.ndarray, "parents states"],
) -> Automaton:
    """Add the parents' weights to a graph that has only its builder's own, and record the way back to the originals.

    Args:
        graph: The new graph.
        parents: The graphs that it was built from.
        arcs: For each parent, the arc whose weight each new arc takes, or -1.
        states: For each parent, the state whose initial and final weights each new state takes.
    """
    origins = Origins(
        arcs=_padded_rows(arcs, len(graph.labels)),
        states=_padded_rows(states, graph.num_states),
        sizes=np.stack([weights_of(parent).sizes() for parent in parents]),
        own=weights_of(graph),
    )
    weights = origins.weights_from([weights_of(parent) for parent in parents])
    origins = origins.through([origins_of(parent) for parent in parents])
    return dataclasses.replace(graph, **weights._asdict(), origins=origins)


def _padded_rows(rows: Sequence[Sequence[int]] | np.ndarray, size: int) -> Int[np.ndarray, "parents size"]:
    """A graph without arcs or states has been given one for padding, which comes from nowhere."""
    table = np.asarray(rows, np.int32)
    return np.pad(table, [(0, 0), (0, size - table.shape[1])], constant_values=NONE)
