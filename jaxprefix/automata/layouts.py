"""Index tables that let a kernel exploit a graph's structure, planned once on the host.

A layout holds no weights, so these can be replaced and differentiated freely. A graph with no structure to exploit
has the layout `None`, and runs on its list of arcs.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

__all__ = ["Banded", "Dense", "Layout", "Rows", "Sparse", "plan_shared", "plan_stacked"]

# Bands come in few widths, so that batches of similar graphs compile to the same program.
_BAND_WIDTHS = (3, 8)
_ROW_WIDTH = 8
# Graphs with fewer arcs a state run mostly left to right, where the scaled kernel would only fall back.
_SCALED_DEGREE = 4
# A matrix product does about this many multiplications in the time of one gathered arc.
_DENSE_ADVANTAGE = 4

Indices = Int[np.ndarray, " arcs"]


class Banded(NamedTuple):
    """Every arc moves a few states forward at most, and the arcs into a state share its label."""

    arcs: Int[np.ndarray, "width states"]  # [k, s] is the arc from state s - k to state s, or -1
    labels: Int[np.ndarray, " states"]


class Entries(NamedTuple):
    """The distinct pairs of target and label. Arcs into the same entry are summed before they meet a score."""

    of_arc: Indices
    labels: Int[np.ndarray, " entries"]
    states: Int[np.ndarray, " entries"] | None  # None where the entries are the states themselves


class Rows(NamedTuple):
    """Each owner's arcs cut into rows of one width, so that a skewed degree costs little padding."""

    arcs: Int[np.ndarray, "width rows"]  # -1 pads
    owners: Int[np.ndarray, " rows"]


class Dense(NamedTuple):
    """A frame is a matrix product over the whole batch."""

    entries: Entries


class Sparse(NamedTuple):
    """A frame gathers, for each arc, one contiguous vector of the whole batch."""

    entries: Entries
    by_entry: Rows
    by_source: Rows


Layout = Banded | Dense | Sparse | None


def plan_shared(sources: Indices, targets: Indices, labels: Indices, states: int) -> Layout:
    """The fastest layout for a graph that a whole batch shares."""
    if banded := plan_stacked([(sources, targets, labels)], states):
        return Banded(banded.arcs[0], banded.labels[0])
    if len(sources) < _SCALED_DEGREE * states:
        return None
    entries = _entries(targets, labels, states)
    if len(entries.labels) * states <= _DENSE_ADVANTAGE * len(sources):
        return Dense(entries)
    return Sparse(entries, _rows(entries.of_arc), _rows(sources))


def plan_stacked(graphs: Sequence[Sequence[Indices]], states: int) -> Banded | None:
    """One layout for graphs given as sources, targets and labels, with a leading axis that runs over them."""
    steps = np.concatenate([targets - sources for sources, targets, _ in graphs])
    if steps.min(initial=0) < 0 or steps.max(initial=0) >= _BAND_WIDTHS[-1]:
        return None
    width = next(width for width in _BAND_WIDTHS if width > steps.max(initial=0))
    banded = Banded(np.full((len(graphs), width, states), -1, np.int32), np.zeros((len(graphs), states), np.int32))
    for (sources, targets, labels), arcs, state_labels in zip(graphs, *banded, strict=True):
        arcs[targets - sources, targets] = np.arange(len(sources))
        state_labels[targets] = labels
        has_parallel_arcs = np.count_nonzero(arcs >= 0) < len(sources)
        if has_parallel_arcs or (state_labels[targets] != labels).any():
            return None
    return banded


def _entries(targets: Indices, labels: Indices, states: int) -> Entries:
    state_labels = np.zeros(states, np.int32)
    state_labels[targets] = labels
    if (state_labels[targets] == labels).all():
        return Entries(targets, state_labels, None)
    pairs, of_arc = np.unique(targets.astype(np.int64) << 32 | labels, return_inverse=True)
    return Entries(of_arc.astype(np.int32), (pairs & 0xFFFFFFFF).astype(np.int32), (pairs >> 32).astype(np.int32))


def _rows(owners: Indices) -> Rows:
    order = np.argsort(owners, kind="stable")
    rank = np.arange(len(order)) - np.searchsorted(owners[order], owners[order])
    opens_row = rank % _ROW_WIDTH == 0
    arcs = np.full((_ROW_WIDTH, opens_row.sum()), -1, np.int32)
    arcs[rank % _ROW_WIDTH, np.cumsum(opens_row) - 1] = order
    return Rows(arcs, owners[order][opens_row])
