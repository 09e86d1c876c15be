"""The arrays that i6_native_ops passes to its `fbw`, `fbw2` and Viterbi kernels."""

from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from jaxprefix.automata.automaton import Automaton, stack
from jaxprefix.automata.lines import naming
from jaxprefix.errors import InputError

__all__ = ["from_i6"]


def from_i6(
    num_states: ArrayLike,
    edges: ArrayLike,
    weights: ArrayLike,
    start_states: ArrayLike,
    end_states: ArrayLike,
    end_state_offsets: ArrayLike | None = None,
    *,
    weights_are: Literal["costs", "scores"],
    num_edges: ArrayLike | None = None,
) -> Automaton:
    """Build a stack from the arrays of i6_native_ops, which number the states across the whole batch.

    Args:
        num_states: The number of states in the whole batch, or the number in each sequence's graph.
        edges: Four rows that hold the source, the target, the column and the sequence index of each edge. The last
            row may be left out if `num_edges` is given.
        weights: The weight of each edge.
        start_states: The start state of each sequence.
        end_states: The end states of all sequences, in the order of the sequences.
        end_state_offsets: The index in `end_states` where each sequence's end states begin, with or without a closing
            entry. If this is None or empty, each sequence has one end state.
        weights_are: "costs" for the weights that `fbw_loss` takes, or "scores" for those that `align_viterbi` takes.
        num_edges: The number of edges of each sequence, if the edges are in the order of the sequences.

    Example:
        >>> edges = [[0, 2], [1, 3], [5, 6], [0, 1]]  # Sequence 0 reads column 5, and sequence 1 reads column 6.
        >>> graphs = automata.from_i6(4, edges, [0.5, 2.0], [0, 2], [1, 3], weights_are="costs")
        >>> graphs.labels[:, 0].tolist(), graphs.weights[:, 0].tolist()
        ([5, 6], [-0.5, -2.0])
    """
    if weights_are not in ("costs", "scores"):
        raise InputError(f"weights_are must be 'costs' or 'scores', but it is {weights_are!r}.")
    edges = _integers("edges", edges, ndim=2)
    starts = _integers("start_states", start_states, ndim=1)
    weights = np.asarray(weights, np.float64)
    if weights_are == "costs":
        weights = -weights
    if len(edges) not in (3, 4) or weights.shape != edges.shape[1:]:
        raise InputError(
            "edges must have shape [3 or 4, E] and weights shape [E], "
            f"but they have shapes {edges.shape} and {weights.shape}."
        )
    batch = len(starts)
    edge_sequences = _edge_sequences(edges, num_edges, batch)
    ends = _split_ends(_integers("end_states", end_states, ndim=1), end_state_offsets, batch)

    graphs = []
    for sequence, state_range in enumerate(_state_ranges(num_states, batch)):
        is_own = edge_sequences == sequence
        with naming(f"Sequence {sequence}"):
            graphs.append(_graph(edges[:3, is_own], weights[is_own], starts[sequence], ends[sequence], state_range))
    return stack(graphs)


def _graph(
    edges: np.ndarray, weights: np.ndarray, start: int, ends: np.ndarray, state_range: tuple[int, int]
) -> Automaton:
    """Build one sequence's graph, with its states renumbered from 0."""
    sources, targets, labels = edges
    states = np.concatenate([[start], ends, sources, targets])
    low, high = state_range
    outside = states[(states < low) | (states >= high)]
    if outside.size:
        raise InputError(f"State {outside[0]} is outside its states, {low} to {high - 1}, which num_states gives.")
    first = states.min()
    arcs = zip(sources - first, targets - first, labels, weights, strict=True)
    return Automaton.from_arcs(arcs, initial={start - first: 0.0}, final=dict.fromkeys(ends - first, 0.0))


def _integers(name: str, values: ArrayLike, ndim: int) -> np.ndarray:
    """Check that the argument `name` is an array of non-negative integers, and return it as int64."""
    values = np.asarray(values)
    has_integers = values.size == 0 or values.dtype.kind in "iu"  # NumPy makes an empty list float64.
    if values.ndim != ndim or not has_integers:
        raise InputError(f"{name} must be integers with {ndim} axes, but it is {values.dtype} of shape {values.shape}.")
    if (values < 0).any():
        index = np.argwhere(values < 0)[0].tolist()
        raise InputError(f"{name}{index} must not be negative, but it is {values[*index]}.")
    return values.astype(np.int64)


def _state_ranges(num_states: ArrayLike, batch: int) -> list[tuple[int, int]]:
    """Return the half-open range of state numbers that each sequence may use."""
    counts = _integers("num_states", np.atleast_1d(num_states), ndim=1)
    if len(counts) == 1:
        return [(0, counts[0])] * batch
    if len(counts) != batch:
        raise InputError(f"num_states must be one number or {batch} numbers, but it has {len(counts)}.")
    stops = counts.cumsum()
    return list(zip(stops - counts, stops, strict=True))


def _edge_sequences(edges: np.ndarray, num_edges: ArrayLike | None, batch: int) -> np.ndarray:
    """Return the index of the sequence that each edge belongs to."""
    has_sequence_row = len(edges) == 4
    if num_edges is None:
        if not has_sequence_row:
            raise InputError("Edges with three rows need num_edges. Pass it, or add a row of sequence indices.")
        sequences = edges[3]
        if (sequences >= batch).any():
            edge = (sequences >= batch).argmax()
            raise InputError(f"Edge {edge} belongs to sequence {sequences[edge]}, but there are {batch} start states.")
        return sequences

    counts = _integers("num_edges", num_edges, ndim=1)
    total = edges.shape[1]
    if len(counts) != batch or counts.sum() != total:
        raise InputError(f"num_edges must be {batch} numbers that sum to {total}, but it is {counts.tolist()}.")
    sequences = np.repeat(np.arange(batch), counts)
    if has_sequence_row and (edges[3] != sequences).any():
        raise InputError("num_edges disagrees with the sequence indices in edges.")
    return sequences


def _split_ends(ends: np.ndarray, offsets: ArrayLike | None, batch: int) -> list[np.ndarray]:
    """Return the end states of each sequence."""
    if offsets is None or np.asarray(offsets).size == 0:
        if len(ends) != batch:
            raise InputError(f"The {len(ends)} end states for {batch} sequences need end_state_offsets.")
        return list(ends[:, None])

    given = _integers("end_state_offsets", offsets, ndim=1)
    bounds = np.append(given, len(ends)) if len(given) == batch else given
    covers_ends = len(bounds) == batch + 1 and bounds[0] == 0 and bounds[-1] == len(ends)
    if not covers_ends or (np.diff(bounds) < 0).any():
        raise InputError(
            f"end_state_offsets must be {batch} rising offsets from 0, with or without the closing entry {len(ends)}, "
            f"but it is {given.tolist()}."
        )
    return np.split(ends, bounds[1:-1])
