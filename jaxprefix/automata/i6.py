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
    """Stack a batch of graphs whose states are numbered across the whole batch.

    Args:
        num_states: The number of states in all, or of each sequence.
        edges: Rows of sources, targets, columns and sequence indices. The last may be left to `num_edges`.
        end_state_offsets: Where each sequence's run of `end_states` starts, with or without a closing entry. If it is
            None or empty, each sequence has one end state.
        weights_are: "costs" as `fbw_loss` reads them, or "scores" as `align_viterbi` does.
        num_edges: The number of edges of each sequence, in order.
    """
    if weights_are not in ("costs", "scores"):
        raise InputError(f"weights_are must be 'costs' or 'scores', got {weights_are!r}")
    edges, starts = _integers("edges", edges, 2), _integers("start_states", start_states, 1)
    weights = np.asarray(weights, np.float64) * (-1 if weights_are == "costs" else 1)
    if len(edges) not in (3, 4) or weights.shape != edges.shape[1:]:
        raise InputError(f"edges must be [3 or 4, E] and weights [E], got {edges.shape} and {weights.shape}")
    sequences = _sequences(edges, num_edges, len(starts))
    ends = _split_ends(_integers("end_states", end_states, 1), end_state_offsets, len(starts))
    graphs = []
    for b, (low, high) in enumerate(_state_ranges(num_states, len(starts))):
        own = sequences == b
        sources, targets, labels = edges[:3, own]
        states = np.concatenate([starts[b : b + 1], ends[b], sources, targets])
        with naming(f"sequence {b}"):
            if len(outside := states[(states < low) | (states >= high)]):
                raise InputError(f"state {outside[0]} is outside its states, {low} to {high - 1}, given by num_states")
            first = states.min()
            arcs = zip(sources - first, targets - first, labels, weights[own], strict=True)
            graphs.append(Automaton.from_arcs(arcs, {starts[b] - first: 0.0}, dict.fromkeys(ends[b] - first, 0.0)))
    return stack(graphs)


def _integers(name: str, values: ArrayLike, ndim: int) -> np.ndarray:
    values = np.asarray(values)
    if values.ndim != ndim or (values.size and values.dtype.kind not in "iu"):
        raise InputError(f"{name} must be integers with {ndim} axes, got {values.dtype} of shape {values.shape}")
    if (values < 0).any():
        index = np.argwhere(values < 0)[0].tolist()
        raise InputError(f"{name}{index} is negative: {values[*index]}")
    return values.astype(np.int64)


def _state_ranges(num_states: ArrayLike, batch: int) -> list[tuple[int, int]]:
    counts = _integers("num_states", np.atleast_1d(num_states), 1)
    if len(counts) == 1:
        return [(0, counts[0])] * batch
    if len(counts) != batch:
        raise InputError(f"num_states must be one number or {batch}, got {len(counts)}")
    return list(zip(counts.cumsum() - counts, counts.cumsum(), strict=True))


def _sequences(edges: np.ndarray, num_edges: ArrayLike | None, batch: int) -> np.ndarray:
    """The sequence that each edge belongs to."""
    if num_edges is None:
        if len(edges) == 3:
            raise InputError("edges with three rows need num_edges")
        if (edges[3] >= batch).any():
            edge = (edges[3] >= batch).argmax()
            raise InputError(f"edge {edge} belongs to sequence {edges[3, edge]}, but there are {batch} start states")
        return edges[3]
    counts = _integers("num_edges", num_edges, 1)
    if len(counts) != batch or counts.sum() != edges.shape[1]:
        raise InputError(f"num_edges must be {batch} numbers that sum to {edges.shape[1]}, got {counts.tolist()}")
    sequences = np.repeat(np.arange(batch), counts)
    if (edges[3:] != sequences).any():
        raise InputError("num_edges disagrees with the sequence indices in edges")
    return sequences


def _split_ends(ends: np.ndarray, offsets: ArrayLike | None, batch: int) -> list[np.ndarray]:
    if offsets is None or np.asarray(offsets).size == 0:
        if len(ends) != batch:
            raise InputError(f"{len(ends)} end states for {batch} sequences need end_state_offsets")
        return list(ends[:, None])
    given = _integers("end_state_offsets", offsets, 1)
    bounds = np.append(given, len(ends)) if len(given) == batch else given
    if len(bounds) != batch + 1 or bounds[0] != 0 or bounds[-1] != len(ends) or (np.diff(bounds) < 0).any():
        expected = f"{batch} rising offsets from 0, and perhaps the closing entry {len(ends)}"
        raise InputError(f"end_state_offsets must be {expected}, got {given.tolist()}")
    return np.split(ends, bounds[1:-1])
