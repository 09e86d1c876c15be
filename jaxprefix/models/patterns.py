"""Divide a model's layers into stacks, so that a few scans run all of them.

A *stack* is some layers of one kind, whose parameters share arrays with a leading axis for the layer. A *cycle* is some
stacks of equal size whose layers take turns, and one scan runs it. For example, the layers A A B A A B A are a cycle of
three stacks with two layers each, and then a cycle of one stack with one layer. A model with one kind of layer has one
stack, which is named "layers".
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

from jaxprefix.models.blocks import Block

__all__ = ["Cycle", "Stack", "cycles_of"]


@dataclasses.dataclass(frozen=True)
class Stack:
    """Layers whose blocks have the same `kind`.

    Attributes:
        name: Its name among the model's parameters.
        layers: The layers' numbers in Hugging Face's tensor names.
        blocks: The description of each layer.
    """

    name: str
    layers: range
    blocks: tuple[Block, ...]


Cycle = tuple[Stack, ...]


class _Repetition(NamedTuple):
    """The layers from `start` up to `stop`, whose kinds repeat with this `period`."""

    start: int
    stop: int
    period: int


@functools.cache
def cycles_of(blocks: tuple[Block, ...]) -> tuple[Cycle, ...]:
    """Cover the layers with as few stacks as possible, because each stack is traced and compiled once.

    The stacks' names and shapes are stored in checkpoints, so the choice among equally good covers must not change.
    """
    repetitions = _fewest_stacks([block.kind for block in blocks])
    has_one_stack = _stack_count(repetitions) == 1
    cycles = []
    for start, stop, period in repetitions:
        cycle = []
        for first in range(start, start + period):
            name = "layers" if has_one_stack else f"layers_{first}"
            cycle.append(Stack(name, range(first, stop, period), blocks[first:stop:period]))
        cycles.append(tuple(cycle))
    return tuple(cycles)


def _fewest_stacks(kinds: Sequence[object]) -> list[_Repetition]:
    """Find the best cover of the layers from each `start` on, beginning with the last layer."""
    count = len(kinds)
    best: dict[int, list[_Repetition]] = {count: []}
    for start in reversed(range(count)):
        covers = []
        for period in range(1, count - start + 1):
            for stop in range(start + period, count + 1, period):
                if kinds[stop - period : stop] != kinds[start : start + period]:
                    break
                covers.append([_Repetition(start, stop, period), *best[stop]])
        best[start] = min(covers, key=_stack_count)
    return best[0]


def _stack_count(repetitions: Sequence[_Repetition]) -> int:
    return sum(repetition.period for repetition in repetitions)
