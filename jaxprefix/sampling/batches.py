"""Describe, on the host, the new tokens of one pass through the model and the stored ancestors that they see."""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Int

from jaxprefix.kernels.blocks import power_of_two
from jaxprefix.kernels.cached_attention import TILE, Tables
from jaxprefix.sampling.index import Path, SlotIndex
from jaxprefix.sampling.rows import token_ids
from jaxprefix.sampling.snapshots import Resumption
from jaxprefix.sampling.taps import Taps

__all__ = ["Batch", "Run", "plan_batch", "unwritten_runs"]


class Run(NamedTuple):
    """Consecutive new tokens of one row: the last `size` of `path`."""

    path: Path
    size: int


class Batch(NamedTuple):
    """The new tokens of a pass, lane after lane.

    Attributes:
        kinds: The row whose conditioning each token has.
        slots: Where each token is to be stored; -1 for padding.
        taps: None unless the model has a convolution.
        resumption: None unless the model has a recurrent state.
        routes: The experts that each token goes to, as far as they are known; None if no routing is to be reported.
    """

    tokens: Int[Array, " T"]
    positions: Int[Array, " T"]
    kinds: Int[Array, " T"]
    slots: Int[Array, " T"]
    tables: Tables
    taps: Taps | None = None
    resumption: Resumption | None = None
    routes: Int[Array, "layers k T"] | None = None


class _Stretch(NamedTuple):
    """Consecutive tokens of a path, which the group's new tokens from `start` up to `end` descend from.

    Attributes:
        stored: The slots of those that are stored. They are followed by `new` of the group's own.
        position: That of the first token in its row.
    """

    stored: Path
    new: int
    start: int
    end: int
    position: int


def unwritten_runs(index: SlotIndex, paths: Sequence[Path], size: int, most_runs: int) -> Iterator[list[Run]]:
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
            if not room or len(runs) == most_runs:
                yield runs
                runs = []
                room = size
    if runs:
        yield runs


def plan_batch(
    indices: Sequence[SlotIndex],
    runs: Sequence[Sequence[Run]],
    size: int,
    group: int,
    width: int | None,
    *,
    apart: bool,
    reach: int,
) -> Batch:
    """Lay out each lane's `runs` in `size` tokens.

    Args:
        group: The tokens in a group. Unless that is all of a lane's, every run must be a single token.
        width: That of the tables; by default one of a few that holds them.
        apart: List the ancestors that only one token has apart from the others. Every run must be a single token.
        reach: How many ancestors of a token the model's convolutions read.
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
        groups += [_stretches(lane_runs[first : first + group]) for first in range(0, size, group)]
    tables = _tables(groups, positions.reshape(-1, group), width, apart)
    taps = Taps.plan(runs, slots, reach) if reach else None
    return Batch(*fields.reshape(4, -1), tables=tables, taps=taps)  # type: ignore[misc]


def _stretches(runs: Sequence[Run]) -> list[_Stretch]:
    """List each token on the runs' paths once for every series of neighbouring runs that has it."""
    shared = [0, *(_shared_length(a.path, b.path) for a, b in itertools.pairwise(runs)), 0]
    firsts = [0, *itertools.accumulate(run.size for run in runs)]
    stretches = []
    for number, (path, size) in enumerate(runs):
        # Going up the path, each later run that leaves it ends the descendants of the tokens below that point.
        own = []
        bottom = len(path)
        for later in range(number + 1, len(runs) + 1):
            top = max(shared[later], shared[number])
            if top < bottom:
                stored = path[top : min(bottom, len(path) - size)]
                own.append(_Stretch(stored, bottom - top - len(stored), firsts[number], firsts[later], top))
                bottom = top
            if bottom == shared[number]:
                break
        stretches += reversed(own)
    return stretches


def _shared_length(a: Path, b: Path) -> int:
    """Two paths that have parted never meet again."""
    return bisect.bisect(range(min(len(a), len(b))), False, key=lambda depth: bool(a[depth] != b[depth]))


def _tables(
    groups: Sequence[Sequence[_Stretch]], own_positions: Int[np.ndarray, "groups M"], width: int | None, apart: bool
) -> Tables:
    group = own_positions.shape[1]

    def is_private(stretch: _Stretch) -> bool:
        return apart and stretch.end - stretch.start == 1

    sizes = np.array([sum(len(each.stored) for each in own if not is_private(each)) for own in groups], np.int32)
    # Prompts are often cut to a power of two, and rows that continue one may share a few tokens more.
    width = width or TILE + power_of_two(max(sizes.max() - TILE, TILE))
    slots, starts, ends, positions = np.zeros((4, len(groups), width), np.int32)
    own_ends = np.zeros((len(groups), group), np.int32)
    longest = max((len(each.stored) for own in groups for each in own if is_private(each)), default=0)
    private = np.full((len(groups), group, power_of_two(max(longest, TILE))), -1, np.int32) if apart else None
    for number, stretches in enumerate(groups):
        listed = 0
        seen = 0
        for stretch in stretches:
            own_ends[number, seen : seen + stretch.new] = stretch.end
            seen += stretch.new
            if private is not None and is_private(stretch):
                private[number, stretch.start, : len(stretch.stored)] = stretch.stored
                continue
            where = number, slice(listed, listed + len(stretch.stored))
            slots[where] = stretch.stored
            starts[where] = stretch.start
            ends[where] = stretch.end
            positions[where] = np.arange(stretch.position, stretch.position + len(stretch.stored))
            listed += len(stretch.stored)
    return Tables(slots, starts, ends, positions, sizes, own_ends, own_positions, private)  # type: ignore[arg-type]
