"""One turn of sampling, driven from the host: which rows step next, and which wait for room.

Rows that are still identical form one branch, and take one place in a step. A branch that ends gives its place and its
slots to one that waits. A branch that finds no slot for its next token goes back to wait, and is run again as far as it
has been evicted by then. None of this changes what a row draws.
"""

import collections
import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int, Shaped

from jaxprefix.sampling.batches import Run
from jaxprefix.sampling.index import Path, SlotIndex
from jaxprefix.sampling.rows import record_type
from jaxprefix.sampling.step import Draws, Sampler
from jaxprefix.sampling.stops import Stops
from jaxprefix.sampling.storage import Storage

__all__ = ["Drawn", "Request", "sample_turn"]

_DRAWS = 16  # The most rows in a branch.
# Branches in a step. An empty place costs a CPU its products, and an accelerator its attention.
_CPU_WIDTHS = (8, 32)
_ACCELERATOR_WIDTHS = (16, 32, 64, 128, 256)
_LEAST_LOOKAHEAD = 64  # Tokens.


@dataclasses.dataclass(frozen=True)
class Request:
    """The rows to continue.

    Attributes:
        inputs: Each row's tokens so far, from `as_inputs`.
        limits: The most tokens that each row may draw.
        progress: Is told, now and then, how many rows have ended.
        numbers, first_steps: Where each row reads the sampler's random numbers. By default, at its own number, from 0.
    """

    inputs: Sequence[Int[np.ndarray, " _"]]
    lanes: Int[np.ndarray, " R"]
    limits: Int[np.ndarray, " R"]
    stops: Stops
    progress: Callable[[int], None] | None = None
    numbers: Int[np.ndarray, " R"] | None = None
    first_steps: Int[np.ndarray, " R"] | None = None


class Drawn(NamedTuple):
    """A turn's tokens, as records of `record_type` that are padded on the right with zeros."""

    records: Shaped[np.ndarray, "R N"]
    lengths: Int[np.ndarray, " R"]


class _Branch(NamedTuple):
    """Rows with the same inputs that have drawn the same tokens. It holds its `path` while it runs, and not before."""

    rows: list[int]
    drawn: list[int]
    path: Path = np.zeros(0, np.int32)


def sample_turn(storage: Storage, request: Request, sampler: Sampler) -> Drawn:
    """Continue every row until it draws a stop or reaches its limit. The storage must have room for the longest."""
    shape = len(request.inputs), request.limits.max()
    records = np.zeros(shape, record_type(storage.network.depths))
    queues = [_Queue(index, request, lane) for lane, index in enumerate(storage.indices)]
    widths = _widths(storage)
    is_first_turn = request.first_steps is None or not request.first_steps.any()
    if storage.is_cpu and len(widths) > 1 and is_first_turn:
        # A width may first be needed long after the others, and a run should not stop to compile then.
        for width in widths:
            storage.compile_step(_draws([[] for _ in queues], width), sampler)

    while any(queue.running or queue.waiting for queue in queues):
        storage.fill([queue.admit(widths[-1]) for queue in queues])
        chosen = [queue.take(widths[-1]) for queue in queues]
        width = min(width for width in widths if width >= max(map(len, chosen)))
        draws = _draws(chosen, width)
        runs = [queue.last_tokens(branches) for queue, branches in zip(queues, chosen, strict=True)]
        fields = storage.step(runs, _renumbered(draws, request), sampler)
        _record(records, draws, fields)
        tokens = fields["id"].reshape(len(queues), width, -1).tolist()
        for queue, branches, own_tokens in zip(queues, chosen, tokens, strict=True):
            queue.advance(branches, own_tokens)
        if request.progress:
            request.progress(sum(queue.ended for queue in queues))
    return Drawn(records, records["sampled"].sum(axis=1))


def _widths(storage: Storage) -> tuple[int, ...]:
    """The numbers of places that a step may have."""
    if storage.is_cpu and storage.workload and storage.workload.rows <= _CPU_WIDTHS[0]:
        return _CPU_WIDTHS[:1]
    widths = _CPU_WIDTHS if storage.is_cpu else _ACCELERATOR_WIDTHS
    return tuple(width for width in widths if width <= storage.sizes.most_rows)


def _draws(chosen: Sequence[Sequence[_Branch]], width: int) -> Draws:
    slots = np.full((len(chosen), width), -1, np.int32)
    steps = np.zeros((len(chosen), width), np.int32)
    rows = np.full((len(chosen), width, _DRAWS), -1, np.int32)
    for lane, branches in enumerate(chosen):
        for place, branch in enumerate(branches):
            slots[lane, place] = branch.path[-1]
            steps[lane, place] = len(branch.drawn)
            rows[lane, place, : len(branch.rows)] = branch.rows
    return Draws(slots.ravel(), steps.ravel(), rows.reshape(-1, _DRAWS))  # type: ignore[arg-type]


def _renumbered(draws: Draws, request: Request) -> Draws:
    """The draws as the sampler knows them."""
    if request.numbers is None or request.first_steps is None:
        return draws
    steps = draws.steps + request.first_steps[draws.rows[:, 0]]
    return draws._replace(steps=steps.astype(np.int32), rows=request.numbers[draws.rows].astype(np.int32))


def _record(records: Shaped[np.ndarray, "R N"], draws: Draws, fields: dict[str, np.ndarray]) -> None:
    places, numbers = np.nonzero(draws.rows >= 0)
    where = draws.rows[places, numbers], draws.steps[places]
    records["sampled"][where] = True
    for name, values in fields.items():
        records[name][where] = values[places, numbers]


class _Queue:
    """One lane's branches, which are kept near to depth-first order so that neighbours share their prefixes."""

    def __init__(self, index: SlotIndex, request: Request, lane: int) -> None:
        self._index = index
        self._request = request
        self._limits = request.limits.tolist()
        # A row is admitted with room for this many more tokens. Reserving its whole limit would keep out rows that fit.
        self._lookahead = max(_LEAST_LOOKAHEAD, max(self._limits) // 2)
        self.ended = 0
        self.running = collections.deque[_Branch]()
        self.waiting = collections.deque[_Branch]()
        alike = collections.defaultdict(list)
        for row in np.flatnonzero((request.lanes == lane) & (request.limits > 0)).tolist():
            first_step = 0 if request.first_steps is None else request.first_steps[row]
            alike[request.inputs[row].tobytes(), first_step].append(row)
        for _, rows in sorted(alike.items()):
            self.waiting.extend(_Branch(rows[start : start + _DRAWS], []) for start in range(0, len(rows), _DRAWS))

    def admit(self, width: int) -> list[Path]:
        """If a step would have empty places, start all branches that fit, and give the paths before their last tokens.

        Starting many at once lets their prompts share passes.
        """
        if not self.waiting or len(self.running) >= width:
            return []
        reserved = sum(len(branch.rows) * self._growth(branch) for branch in self.running)
        paths = []
        while self.waiting:
            branch = self.waiting[0]
            inputs = np.concatenate([self._request.inputs[branch.rows[0]], np.array(branch.drawn, np.int64)])
            fitting = (self._index.room - reserved - self._index.cost(inputs)) // self._growth(branch)
            count = min(len(branch.rows), max(fitting, 0 if self.running else 1))
            if not count:
                break
            self.waiting.popleft()
            if count < len(branch.rows):
                self.waiting.appendleft(_Branch(branch.rows[count:], branch.drawn))
            self.running.append(_Branch(branch.rows[:count], branch.drawn, self._index.claim(inputs)))
            paths.append(self.running[-1].path[:-1])
            reserved += count * self._growth(branch)
        return paths

    def take(self, width: int) -> list[_Branch]:
        """Take out the branches of the next step."""
        return [self.running.popleft() for _ in range(min(width, len(self.running)))]

    def last_tokens(self, branches: Sequence[_Branch]) -> list[Run]:
        """The branches' distinct last tokens that have not been run."""
        by_slot = {branch.path[-1]: Run(branch.path, 1) for branch in branches}
        return [run for slot, run in by_slot.items() if not self._index.is_written[slot]]

    def advance(self, branches: Sequence[_Branch], tokens: list[list[int]]) -> None:
        """Put back what becomes of `branches` when their rows draw these `tokens`."""
        children = []
        for branch, own_tokens in zip(branches, tokens, strict=False):
            children += self._split(branch, own_tokens)
        self.running.extendleft(reversed(children))

    def _split(self, branch: _Branch, tokens: list[int]) -> list[_Branch]:
        """The branches that go on running. The first takes over the hold on their parent's path."""
        by_token = collections.defaultdict(list)
        for row, token in zip(branch.rows, tokens, strict=False):
            by_token[token].append(row)
        children: list[_Branch] = []
        for token, rows in by_token.items():
            drawn = [*branch.drawn, token]
            unfinished = [row for row in rows if len(drawn) < self._limits[row]]
            if not unfinished or self._request.stops.ends(drawn):
                self.ended += len(rows)
                continue
            self.ended += len(rows) - len(unfinished)
            if not self._index.room:
                self.waiting.appendleft(_Branch(unfinished, drawn))
                continue
            if children:
                self._index.hold(branch.path)
            slot = self._index.claim_child(int(branch.path[-1]), token)
            children.append(_Branch(unfinished, drawn, np.append(branch.path, np.int32(slot))))
        if not children:
            self._index.release(branch.path)
        return children

    def _growth(self, branch: _Branch) -> int:
        """The slots that are kept free for each of a branch's rows."""
        return min(self._lookahead, max(self._limits[row] for row in branch.rows) - len(branch.drawn))
