"""Index tables that let a kernel exploit a graph's structure. They are planned once, on the host.

A layout holds no weights, so the weights can be replaced and differentiated freely. A graph with no structure to
exploit has the layout `None`, and runs on its list of arcs.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

__all__ = ["Banded", "Dense", "Layout", "Rows", "Sparse", "Switched", "plan_shared", "plan_stacked", "plan_switched"]

# Bands come in only two widths, so that batches of similar graphs compile to the same program.
_BAND_WIDTHS = (3, 8)
_ROW_WIDTH = 8
# A graph with fewer arcs per state than this runs mostly left to right. The scaled kernel underflows on such graphs,
# and would only fall back to the exact kernel.
_SCALED_DEGREE = 4
# A matrix product does about this many multiplications in the time that it takes to gather one arc.
_DENSE_ADVANTAGE = 4

Indices = Int[np.ndarray, " arcs"]


class Banded(NamedTuple):
    """The layout of a graph whose arcs move at most a few states forward, and share a label if they share a target.

    Attributes:
        arcs: Element `[k, s]` is the index of the arc from state `s - k` to state `s`, or -1 if there is none.
        labels: The label of the arcs into each state.
    """

    arcs: Int[np.ndarray, "width states"]
    labels: Int[np.ndarray, " states"]


class Switched(NamedTuple):
    """The layout of a stack that has the same shape whether its graphs are banded or not.

    Attributes:
        arcs, labels: The tables of `Banded` for each graph, at the greatest width.
        choice: The index of the first of the `alternatives` that suits each graph.
    """

    arcs: Int[np.ndarray, "batch width states"]
    labels: Int[np.ndarray, "batch states"]
    choice: Int[np.ndarray, " batch"]

    def alternatives(self) -> list[Banded | None]:
        """Return the layouts to choose from. Each suits more graphs than the one before it, and is slower."""
        bands = [Banded(self.arcs[..., :width, :], self.labels) for width in _BAND_WIDTHS]
        return [*bands, None]


class Entries(NamedTuple):
    """The distinct ways to enter a state. An entry is a pair of a target state and a label.

    The arcs of one entry read the same score, so they are summed before that score is applied.

    Attributes:
        of_arc: The entry of each arc.
        labels: The label of each entry.
        states: The target state of each entry, or None if entry `i` is simply state `i`.
    """

    of_arc: Indices
    labels: Int[np.ndarray, " entries"]
    states: Int[np.ndarray, " entries"] | None


class Rows(NamedTuple):
    """Arcs grouped by an owner, which is their entry or their source, and cut into rows of a fixed width.

    An owner with many arcs gets several rows, so a graph with very uneven degrees needs little padding.

    Attributes:
        arcs: The index of the arc in each slot of each row, or -1 for padding.
        owners: The owner of each row.
    """

    arcs: Int[np.ndarray, "width rows"]
    owners: Int[np.ndarray, " rows"]


class Dense(NamedTuple):
    """The layout in which a frame is one matrix product for the whole batch."""

    entries: Entries


class Sparse(NamedTuple):
    """The layout in which a frame gathers, for each arc, one contiguous vector that spans the batch."""

    entries: Entries
    by_entry: Rows
    by_source: Rows


Layout = Banded | Switched | Dense | Sparse | None


def plan_shared(sources: Indices, targets: Indices, labels: Indices, num_states: int) -> Layout:
    """Choose the fastest layout for a graph that a whole batch shares."""
    banded = plan_stacked([(sources, targets, labels)], num_states)
    if banded is not None:
        return Banded(banded.arcs[0], banded.labels[0])
    num_arcs = len(sources)
    if num_arcs < _SCALED_DEGREE * num_states:
        return None
    entries = _entries(targets, labels, num_states)
    matrix_size = len(entries.labels) * num_states
    if matrix_size <= _DENSE_ADVANTAGE * num_arcs:
        return Dense(entries)
    return Sparse(entries, by_entry=_rows(entries.of_arc), by_source=_rows(sources))


def plan_stacked(graphs: Sequence[Sequence[Indices]], num_states: int) -> Banded | None:
    """Plan a banded layout with a leading axis over the graphs, or return None if any graph is not banded.

    Each graph is given as its sources, its targets and its labels.
    """
    switched = plan_switched(graphs, num_states)
    return switched.alternatives()[switched.choice.max()]


def plan_switched(graphs: Sequence[Sequence[Indices]], num_states: int) -> Switched:
    """Plan a layout whose shape depends only on the numbers of graphs and of states."""
    arcs = np.full((len(graphs), max(_BAND_WIDTHS), num_states), -1, np.int32)
    state_labels = np.zeros((len(graphs), num_states), np.int32)
    choice = np.full(len(graphs), len(_BAND_WIDTHS), np.int32)
    for index, (sources, targets, labels) in enumerate(graphs):
        distances = targets - sources
        longest = distances.max(initial=0)
        if distances.min(initial=0) < 0 or longest >= max(_BAND_WIDTHS):
            continue
        # Parallel arcs overwrite each other here, and so do different labels into one state. Reading back finds both.
        arcs[index, distances, targets] = np.arange(len(sources))
        state_labels[index, targets] = labels
        has_parallel_arcs = np.count_nonzero(arcs[index] >= 0) < len(sources)
        has_mixed_labels = (state_labels[index, targets] != labels).any()
        if not has_parallel_arcs and not has_mixed_labels:
            choice[index] = np.searchsorted(_BAND_WIDTHS, longest, side="right")
    return Switched(arcs, state_labels, choice)


def _entries(targets: Indices, labels: Indices, num_states: int) -> Entries:
    state_labels = np.zeros(num_states, np.int32)
    state_labels[targets] = labels
    if (state_labels[targets] == labels).all():
        return Entries(of_arc=targets, labels=state_labels, states=None)
    # Each pair is packed into one integer, because `np.unique` is much slower on rows.
    packed = (targets.astype(np.int64) << 32) | labels
    pairs, of_arc = np.unique(packed, return_inverse=True)
    return Entries(
        of_arc=of_arc.astype(np.int32),
        labels=(pairs & 0xFFFFFFFF).astype(np.int32),
        states=(pairs >> 32).astype(np.int32),
    )


def _rows(owners: Indices) -> Rows:
    order = np.argsort(owners, kind="stable")
    sorted_owners = owners[order]
    first_of_owner = np.searchsorted(sorted_owners, sorted_owners)
    slots = (np.arange(len(order)) - first_of_owner) % _ROW_WIDTH
    starts_row = slots == 0
    rows = np.cumsum(starts_row) - 1
    arcs = np.full((_ROW_WIDTH, starts_row.sum()), -1, np.int32)
    arcs[slots, rows] = order
    return Rows(arcs, owners=sorted_owners[starts_row])
