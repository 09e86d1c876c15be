"""Read rows whose tokens are given, such as a reference's view of a rollout, in the shapes that sampling uses."""

import collections
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int, Shaped

from jaxprefix.kernels.filters import Filters
from jaxprefix.sampling.index import Path, SlotIndex
from jaxprefix.sampling.rows import Rows, record_type
from jaxprefix.sampling.storage import Storage

__all__ = ["Reading", "score_turn", "stored_in_turn"]


class Reading(NamedTuple):
    """A row that must be run in its `lane`, so that the states at its `positions` can be read."""

    lane: int
    inputs: Int[np.ndarray, " _"]
    positions: Int[np.ndarray, " _"]


def score_turn(
    storage: Storage, rows: Rows, turns: Sequence[Sequence[int]], temperature: float, filters: Filters
) -> Shaped[np.ndarray, "R N"]:
    """The records that `sample_turn` would have given, had each of `rows` drawn its one of `turns`."""
    counts = np.array([len(turn) for turn in turns])
    records = np.zeros((len(rows), counts.max()), record_type(storage.network.depths))
    readings = []
    for number, (inputs, turn) in enumerate(zip(rows.ragged_inputs(), turns, strict=True)):
        records["id"][number, : len(turn)] = turn
        whole = np.concatenate([inputs, np.array(turn, np.int64)])
        readings.append(Reading(rows.lanes[number], whole, len(inputs) - 1 + np.arange(len(turn))))

    all_rows, all_steps = np.nonzero(np.arange(counts.max()) < counts[:, None])
    for numbers, slots in stored_in_turn(storage, readings):
        tokens = records["id"][all_rows[numbers], all_steps[numbers]]
        fields = storage.read(slots, tokens, temperature, filters)
        is_used = slots >= 0
        places = all_rows[numbers[is_used]], all_steps[numbers[is_used]]
        records["sampled"][places] = True
        records["temperature"][places] = temperature
        for name, values in fields.items():
            records[name][places] = values[is_used.ravel()]
    return records


def stored_in_turn(
    storage: Storage, readings: Sequence[Reading]
) -> Iterator[tuple[Int[np.ndarray, "lanes T"], Int[np.ndarray, "lanes T"]]]:
    """Run as many rows at a time as the pool holds, and hand out their positions in groups of one pass's size.

    Yields:
        The number of each position among those of all `readings`, and the slot that holds its state until the next
        group is asked for. Both are padded with -1.
    """
    firsts = np.cumsum([0, *(len(reading.positions) for reading in readings)])
    needed = {
        row: reading.inputs[: reading.positions.max() + 1]
        for row, reading in enumerate(readings)
        if len(reading.positions)
    }
    # In depth-first order, rows that share a prefix are in the pool together.
    queues = [collections.deque[int]() for _ in storage.indices]
    for row in sorted(needed, key=lambda row: needed[row].tobytes()):
        queues[readings[row].lane].append(row)

    while any(queues):
        admitted = [_admit(index, queue, needed) for index, queue in zip(storage.indices, queues, strict=True)]
        storage.fill([list(paths.values()) for paths in admitted])
        most = max(sum(len(readings[row].positions) for row in paths) for paths in admitted)
        size = storage.pass_slots(most)
        numbers, slots = np.full((2, len(admitted), -(-most // size) * size), -1, np.int32)
        for lane, paths in enumerate(admitted):
            start = 0
            for row, path in paths.items():
                stop = start + len(readings[row].positions)
                numbers[lane, start:stop] = np.arange(firsts[row], firsts[row + 1])
                slots[lane, start:stop] = path[readings[row].positions]
                start = stop
        for start in range(0, most, size):
            yield numbers[:, start : start + size], slots[:, start : start + size]
        for index, paths in zip(storage.indices, admitted, strict=True):
            for path in paths.values():
                index.release(path)


def _admit(index: SlotIndex, queue: collections.deque[int], needed: dict[int, np.ndarray]) -> dict[int, Path]:
    """Take the next rows that fit together, and hold their slots."""
    admitted: dict[int, Path] = {}
    while queue and (not admitted or index.cost(needed[queue[0]]) <= index.room):
        row = queue.popleft()
        admitted[row] = index.claim(needed[row])
    return admitted
