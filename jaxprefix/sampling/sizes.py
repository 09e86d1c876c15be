"""How large a prefix cache's pool is made, and which activations it stores for the backward pass."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, Self

from jaxprefix.binding import Model
from jaxprefix.errors import InputError
from jaxprefix.kernels.blocks import capacity_for, power_of_two
from jaxprefix.programs.memory import cache_bytes
from jaxprefix.programs.sizing import BLOCK
from jaxprefix.sampling.pool import Pool, Recording, bytes_per_token
from jaxprefix.sampling.snapshots import snapshot_bytes, writes_in

__all__ = ["Budgets", "Sizes", "Workload"]

_LEAST_SLOTS = 1024
_MOST_SLOTS = {True: 2**16, False: 2**20}  # By default, on a CPU and on an accelerator.
_FIRST_BYTES = 2**27  # A pool that may grow begins with this much, if that is more than `_LEAST_SLOTS`.
_USUAL_TOKENS = 4096  # What a cache is taken to hold when nothing is known of its use.
_USUAL_ROWS = 32
_LEAST_SNAPSHOTS = 8
_MOST_ROWS = {True: 32, False: 256}  # The rows of the widest step.
_ALWAYS_ROWS = 16  # The rows of an accelerator's narrowest step.


@dataclasses.dataclass(frozen=True)
class Budgets:
    """A caller's limits; see `prefix_cache`. With `differentiated` false, no gradient will be asked for."""

    kv_budget: int | None = None
    token_budget: int | None = None
    activation_checkpointing: bool | None = None
    differentiated: bool = True

    def __post_init__(self) -> None:
        for name, budget in (("kv_budget", self.kv_budget), ("token_budget", self.token_budget)):
            if budget is not None and budget < 1:
                raise InputError(f"{name} must be at least 1, got {budget}.")

    def check_length(self, length: int, what: str) -> None:
        """Refuse `what`, a row of `length` tokens, if it would not fit even alone."""
        if self.kv_budget is not None and length > self.kv_budget:
            raise InputError(
                f"{what} has {length} tokens, and a row must fit within kv_budget={self.kv_budget} by itself. "
                "Raise kv_budget, or ask for fewer tokens."
            )


class Workload(NamedTuple):
    """Upper bounds on what one lane will be asked to do, from a caller that knows them. They fix every shape.

    Attributes:
        tokens: The distinct tokens of all rows that are to be stored together.
        longest: The tokens of the longest row.
    """

    rows: int
    tokens: int
    longest: int


@dataclasses.dataclass(frozen=True)
class Sizes:
    """The size of one lane's part of a pool, in tokens.

    Attributes:
        capacity: Its slots now.
        limit: The most slots that it may grow to.
        recorded: How many of its slots have activations.
        most_recorded: How many may have.
        snapshots: The recurrent states that it has at first, one for each row of a step; 0 if the model has none.
        most_rows: The most rows that may step together.
    """

    recording: Recording
    capacity: int
    limit: int
    recorded: int
    most_recorded: int
    snapshots: int
    most_rows: int

    @classmethod
    def choose(
        cls, model: Model, shapes: Callable[[Recording], Pool], budgets: Budgets, workload: Workload | None
    ) -> Self:
        """Snapshots and then keys and values get the cache's share of the memory, and activations what they leave."""
        is_cpu = model.module.arch.platform.is_cpu
        least = shapes("nothing")
        memory = cache_bytes(model)
        most_rows = _most_rows(memory, snapshot_bytes(least), is_cpu)
        snapshots = _snapshots(workload, most_rows) if writes_in(least) else 0
        most_snapshots = snapshots if workload else most_rows
        memory = max(memory - most_snapshots * snapshot_bytes(least), 0)
        state_bytes = bytes_per_token(least)
        affordable = min(memory // state_bytes, _MOST_SLOTS[is_cpu])
        limit = budgets.kv_budget or max(affordable, workload.longest if workload else 1)
        expected = min(limit, workload.tokens if workload else _USUAL_TOKENS)
        memory -= expected * state_bytes

        def affordable_with(recording: Recording) -> int:
            return max(memory, 0) // max(bytes_per_token(shapes(recording).activations), 1)

        recording = _recording(budgets, workload, lambda recording: affordable_with(recording) >= expected)
        most_recorded = max(affordable_with(recording), 1)
        if workload:
            capacity = power_of_two(max(workload.tokens, _LEAST_SLOTS))
            most_recorded = min(most_recorded, capacity_for(max(workload.tokens, _LEAST_SLOTS), BLOCK))
        elif budgets.kv_budget:
            capacity = affordable
        else:
            capacity = power_of_two(_FIRST_BYTES // bytes_per_token(shapes(recording)))
        capacity = min(max(capacity, _LEAST_SLOTS), limit)
        return cls(recording, capacity, limit, min(capacity, most_recorded), most_recorded, snapshots, most_rows)

    def grown(self, tokens: int, longest: int) -> Self:
        """Sizes that hold `tokens`, as far as the limit allows, and in any case a row of `longest`."""
        capacity = max(self.capacity, min(power_of_two(tokens), self.limit))
        if capacity < longest:
            capacity = power_of_two(longest)
        # A slot that was written without activations must not come to look as if it had them.
        recorded = min(capacity, self.most_recorded) if self.recorded == self.capacity else self.recorded
        return dataclasses.replace(self, capacity=capacity, recorded=recorded)


def _most_rows(memory: int, bytes_per_row: int, is_cpu: bool) -> int:
    """Each row of a step needs a snapshot, and those may take half of the cache's `memory`."""
    rows = _MOST_ROWS[is_cpu]
    while rows > _ALWAYS_ROWS and rows * bytes_per_row > memory // 2:
        rows //= 2
    return rows


def _snapshots(workload: Workload | None, most_rows: int) -> int:
    rows = workload.rows if workload else _USUAL_ROWS
    return min(max(power_of_two(rows), _LEAST_SNAPSHOTS), most_rows)


def _recording(budgets: Budgets, workload: Workload | None, fits: Callable[[Recording], bool]) -> Recording:
    if not budgets.differentiated:
        return "nothing"
    if budgets.activation_checkpointing is False:
        return "products"
    # Rows that may not stay within a budget are run again for the gradient, so their activations would be wasted.
    may_be_evicted = budgets.kv_budget is not None and (workload is None or workload.tokens > budgets.kv_budget)
    if may_be_evicted:
        return "nothing"
    if budgets.activation_checkpointing is None and fits("products"):
        return "products"
    return "stream" if fits("stream") else "nothing"
