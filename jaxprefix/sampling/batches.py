"""Describe, on the host, the new tokens of one pass through the model and the stored ancestors that they see."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Int

from jaxprefix.kernels.cached_attention import TILE, Tables
from jaxprefix.programs.trie import shared_with_previous
from jaxprefix.sampling.index import Path, SlotIndex
from jaxprefix.sampling.rows import token_ids

__all__ = ["GROUP", "Batch", "Run", "plan_batch", "unwritten_runs"]

GROUP = 8  # The rows of a decoding step that read their common ancestors together.


class Run(NamedTuple):
    """Consecutive new tokens of one row: the last `size` of `path`."""

    path: Path
    size: int


class Batch(NamedTuple):
    """The new tokens of a pass, lane after lane.

    Attributes:
        kinds: Which of the latent's keys each token starts from.
        slots: Where each token is to be stored; -1 for padding.
    """

    tokens: Int[Array, " T"]
    positions: Int[Array, " T"]
    kinds: Int[Array, " T"]
    slots: Int[Array, " T"]
    tables: Tables


class _Ancestors(NamedTuple):
    """One group's entries of `Tables`, before they are padded."""

    slots: Int[np.ndarray, " n"]
    starts: Int[np.ndarray, " n"]
    ends: Int[np.ndarray, " n"]
    own_ends: Int[np.ndarray, " tokens"]


def unwritten_runs(index: SlotIndex, paths: Sequence[Path], size: int) -> Iterator[list[Run]]:
    """Cut the unwritten tokens of `paths`, each once and in depth-first order, into passes of at most `size`."""
    is_due = ~index.is_written
    runs: list[Run] = []
    room = size
    for path in sorted(paths, key=np.ndarray.tobytes):
        start = len(path) - int(np.count_nonzero(is_due[path]))
        is_due[path] = False
        while start < len(path):
            count = min(len(path) - start, room)
            start += count
            room -= count
            runs.append(Run(path[:start], count))
            if not room:
                yield runs
                runs = []
                room = size
    if runs:
        yield runs


def plan_batch(
    indices: Sequence[SlotIndex], runs: Sequence[Sequence[Run]], size: int, group: int, width: int | None
) -> Batch:
    """Lay out each lane's `runs` in `size` tokens.

    Args:
        group: The tokens in a group. Unless that is all of a lane's, every run must be a single token.
        width: That of the tables; by default a power of two that holds them.
    """
    fields = np.zeros((4, len(indices), size), np.int32)
    tokens, positions, kinds, slots = fields
    slots[:] = -1
    groups = []
    for lane, (index, lane_runs) in enumerate(zip(indices, runs, strict=True)):
        start = 0
        for path, count in lane_runs:
            own = lane, slice(start, start + count)
            slots[own] = path[-count:]
            tokens[own] = token_ids(index.inputs[path[-count:]])[1]
            positions[own] = np.arange(len(path) - count, len(path))
            kinds[own] = np.maximum(token_ids(index.inputs[path[0]])[0], 0)
            start += count
        groups += [_ancestors(lane_runs[first : first + group]) for first in range(0, size, group)]
    return Batch._make([*fields.reshape(4, -1), _tables(groups, group, width)])


def _ancestors(runs: Sequence[Run]) -> _Ancestors:
    """List each token on the runs' paths once for every stretch of neighbouring runs that has it."""
    if not runs:
        return _Ancestors(*np.zeros((4, 0), int))
    lengths = np.array([len(run.path) for run in runs])
    counts = np.array([run.size for run in runs])
    depths = np.arange(lengths.max())
    paths = np.zeros((len(runs), len(depths)), np.int32)
    for row, run in zip(paths, runs, strict=True):
        row[: len(run.path)] = run.path

    # A stretch begins at each run that does not share this depth with the run before it, and ends at the next such.
    begins = depths >= shared_with_previous(paths, lengths)[:, None]
    firsts = np.cumsum(counts) - counts
    beginnings = np.where(begins, firsts[:, None], counts.sum())
    after_last = np.full((1, len(depths)), counts.sum())
    ends = np.minimum.accumulate(np.vstack([after_last, beginnings[:0:-1]]), axis=0)[::-1]

    is_stored = depths < (lengths - counts)[:, None]
    is_new = ~is_stored & (depths < lengths[:, None])
    listed = begins & is_stored
    return _Ancestors(paths[listed], beginnings[listed], ends[listed], ends[is_new])


def _tables(groups: Sequence[_Ancestors], group: int, width: int | None) -> Tables:
    sizes = np.array([len(each.slots) for each in groups], np.int32)
    width = width or 1 << (max(int(sizes.max()), TILE) - 1).bit_length()
    slots, starts, ends = np.zeros((3, len(groups), width), np.int32)
    own_ends = np.zeros((len(groups), group), np.int32)
    for number, each in enumerate(groups):
        slots[number, : sizes[number]] = each.slots
        starts[number, : sizes[number]] = each.starts
        ends[number, : sizes[number]] = each.ends
        own_ends[number, : len(each.own_ends)] = each.own_ends
    return Tables(slots, starts, ends, sizes, own_ends)  # type: ignore[arg-type]
