"""Score a turn whose tokens are given, such as a reference's view of a rollout, in the shapes that sampling uses."""

import collections
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int, Shaped

from jaxprefix.kernels.filters import Filters
from jaxprefix.sampling.index import Path, SlotIndex
from jaxprefix.sampling.rows import Rows, record_type
from jaxprefix.sampling.storage import Storage

__all__ = ["score_turn"]


class _Row(NamedTuple):
    """`inputs` are all that must be run to score the `count` tokens of a row's turn."""

    number: int
    inputs: Int[np.ndarray, " _"]
    count: int  # type: ignore[assignment]


def score_turn(
    storage: Storage, rows: Rows, turns: Sequence[Sequence[int]], temperature: float, filters: Filters
) -> Shaped[np.ndarray, "R N"]:
    """The records that `sample_turn` would have given, had each of `rows` drawn its one of `turns`."""
    records = np.zeros((len(rows), max(map(len, turns))), record_type(storage.network.depths))
    queues = [collections.deque[_Row]() for _ in storage.indices]
    waiting = []
    for number, (inputs, turn) in enumerate(zip(rows.ragged_inputs(), turns, strict=True)):
        records["id"][number, : len(turn)] = turn
        if len(turn):
            waiting.append(_Row(number, np.concatenate([inputs, turn])[:-1], len(turn)))
    for row in sorted(waiting, key=lambda row: row.inputs.tobytes()):
        queues[rows.lanes[row.number]].append(row)

    while any(queues):
        admitted = [_admit(index, queue) for index, queue in zip(storage.indices, queues, strict=True)]
        storage.fill([[path for _, path in own] for own in admitted])
        _read(storage, admitted, records, temperature, filters)
        for index, own in zip(storage.indices, admitted, strict=True):
            for _, path in own:
                index.release(path)
    return records


def _admit(index: SlotIndex, queue: collections.deque[_Row]) -> list[tuple[_Row, Path]]:
    """Take the next rows that fit together, and hold their slots."""
    admitted: list[tuple[_Row, Path]] = []
    while queue and (not admitted or index.cost(queue[0].inputs) <= index.room):
        row = queue.popleft()
        admitted.append((row, index.claim(row.inputs)))
    return admitted


def _read(
    storage: Storage,
    admitted: Sequence[Sequence[tuple[_Row, Path]]],
    records: Shaped[np.ndarray, "R N"],
    temperature: float,
    filters: Filters,
) -> None:
    """Fill in the `records` of rows that have been run."""
    counts = [sum(row.count for row, _ in own) for own in admitted]
    size = storage.pass_slots(max(counts))
    starts = range(0, max(counts) + size, size)
    numbers, steps, slots = np.full((3, len(admitted), starts[-1]), -1, np.int32)
    for lane, own in enumerate(admitted):
        start = 0
        for row, path in own:
            where = lane, slice(start, start + row.count)
            numbers[where] = row.number
            steps[where] = np.arange(row.count)
            slots[where] = path[-row.count :]
            start += row.count
    tokens = records["id"][numbers, steps]
    for start, stop in itertools.pairwise(starts):
        part = np.s_[:, start:stop]
        fields = storage.read(slots[part], tokens[part], temperature, filters)
        is_used = slots[part] >= 0
        places = numbers[part][is_used], steps[part][is_used]
        records["sampled"][places] = True
        records["temperature"][places] = temperature
        for name, values in fields.items():
            records[name][places] = values[is_used.ravel()]
