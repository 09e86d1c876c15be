"""How many tokens a microbatch takes, and how many slots it computes for them."""

import dataclasses
from typing import NamedTuple

from jaxprefix.errors import InputError
from jaxprefix.kernels.blocks import capacity_for, size_near
from jaxprefix.kernels.platform import Platform

__all__ = ["BLOCK", "Size", "Sizing"]

BLOCK = 256  # Tokens in one of a CPU's matrix products.
_LEAST_ON_A_CPU = 32
_MOST_ON_A_CPU = 8192  # Unless a token budget is given.
_FUSED_TILE = 128
_ENOUGH_FOR_AN_ACCELERATOR = 2048
_SMALL_CARD = 2**34  # Bytes. Half as many tokens keep such a card busy, and take half the scratch memory.


class Size(NamedTuple):
    """The slots that one lane computes for a microbatch's tokens, and for its targets."""

    slots: int
    targets: int


@dataclasses.dataclass(frozen=True)
class Sizing:
    """Each size is a program to compile, and each empty slot is wasted arithmetic. So sizes are few, and near.

    Attributes:
        token_budget: The caller's cap on a microbatch's tokens in one lane.
        in_blocks: Whether only the filled blocks of a microbatch cost anything. All then take the budget's size.
    """

    platform: Platform
    token_budget: int | None = None
    in_blocks: bool = False

    def __post_init__(self) -> None:
        if self.token_budget is not None and self.token_budget < 1:
            raise InputError(f"token_budget must be at least 1, got {self.token_budget}.")

    def budget(self, tokens: int, longest: int) -> int:
        """The most that a microbatch takes of a tree of `tokens`, whose `longest` row is this long."""
        if self.platform.is_cpu:
            return self.token_budget or min(capacity_for(tokens, _MOST_ON_A_CPU), _MOST_ON_A_CPU)
        # An accelerator scores every pair of a microbatch's tokens, so a larger one would only add unrelated pairs.
        least = _ENOUGH_FOR_AN_ACCELERATOR // (2 if self.platform.memory < _SMALL_CARD else 1)
        enough = max(least, size_near(longest // 4, _FUSED_TILE))
        return min(self.token_budget or enough, enough)

    def size(self, budget: int, tokens: int, targets: int = 0) -> Size:
        """The size of a microbatch that runs `tokens` and scores `targets`, neither of them more than `budget`."""
        count = max(tokens, targets)
        if self.platform.is_cpu:
            whole = max(capacity_for(budget, BLOCK), _LEAST_ON_A_CPU)
            slots = whole if self.in_blocks else min(size_near(count, BLOCK), whole)
            return Size(slots, slots)
        slots = size_near(count, _FUSED_TILE)
        return Size(slots, min(size for size in (slots, slots // 2, slots // 4) if size >= targets))
