"""What ends a turn before its length limit."""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Self

import numpy as np

from jaxprefix.errors import InputError
from jaxprefix.models import as_tokens

__all__ = ["StopTokens", "Stops"]

StopTokens = Collection[int | Sequence[int]]


@dataclasses.dataclass(frozen=True)
class Stops:
    """Single tokens, sequences of them, and a test of the tokens drawn so far, such as for a piece of text."""

    tokens: frozenset[int] = frozenset()
    sequences: tuple[tuple[int, ...], ...] = ()
    test: Callable[[list[int]], bool] | None = None

    @classmethod
    def of(cls, stop_tokens: StopTokens | Self) -> Self:
        if isinstance(stop_tokens, cls):
            return stop_tokens
        stops = [tuple(as_tokens(np.atleast_1d(stop), ndim=1).tolist()) for stop in stop_tokens]  # type: ignore[union-attr]
        if () in stops:
            raise InputError("stop_tokens holds an empty sequence, which would end every turn at once.")
        singles = frozenset(stop[0] for stop in stops if len(stop) == 1)
        return cls(singles, tuple(stop for stop in stops if len(stop) > 1))

    def ends(self, drawn: list[int]) -> bool:
        """Whether the last of the tokens `drawn` in a turn completes a stop."""
        if drawn[-1] in self.tokens or any(tuple(drawn[-len(stop) :]) == stop for stop in self.sequences):
            return True
        return self.test is not None and self.test(drawn)
