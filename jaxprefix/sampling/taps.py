"""Where the nearest ancestors of a pass's new tokens lie, for the layers that convolve over them."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Shaped

from jaxprefix.kernels.ancestors import rows_at
from jaxprefix.kernels.products import widened
from jaxprefix.kernels.slots import take_visit
from jaxprefix.sampling.index import Path

__all__ = ["Taps", "last_slots", "places_among"]


def last_slots(paths: Sequence[Path], rows: int, count: int) -> Int[np.ndarray, "rows count"]:
    """Give the last `count` slots of each path, padded on the left with -1. Rows that have no path hold only -1."""
    slots = np.full((rows, count), -1, np.int32)
    for row, path in zip(slots, paths, strict=False):
        kept = min(len(path), count)
        row[count - kept :] = path[len(path) - kept :]
    return slots


def places_among(slots: Int[np.ndarray, "..."], listed: Int[np.ndarray, " n"]) -> Int[np.ndarray, "..."]:
    """Find each of `slots` in `listed`. One that is not there, or that is -1, gets -1."""
    order = np.argsort(listed).astype(np.int32)
    places = order[np.searchsorted(listed[order], slots).clip(max=len(listed) - 1)]
    return np.where((listed[places] == slots) & (slots >= 0), places, -1)


class Taps(NamedTuple):
    """For each new token, its parent, its parent's parent and so on. An ancestor that does not exist is -1 in both.

    Attributes:
        stored: The ancestor's slot, if an earlier pass has stored it.
        own: The ancestor's place among its lane's new tokens, if it is one of them.
    """

    stored: Int[Array, "T reach"]
    own: Int[Array, "T reach"]

    @classmethod
    def plan(cls, runs: Sequence[Sequence[tuple[Path, int]]], slots: Int[np.ndarray, "lanes size"], reach: int) -> Self:
        """Find the taps of each lane's `runs`, whose new tokens are to be stored in `slots`."""
        stored = []
        own = []
        for lane_runs, lane_slots in zip(runs, slots, strict=True):
            above = [path[:depth] for path, count in lane_runs for depth in range(len(path) - count, len(path))]
            ancestors = last_slots(above, len(lane_slots), reach)[:, ::-1]
            places = places_among(ancestors, lane_slots)
            own.append(places)
            stored.append(np.where(places < 0, ancestors, -1))
        return cls(np.concatenate(stored), np.concatenate(own))  # type: ignore[arg-type]

    def read(
        self, x: Float[Array, "T C"], pool: Shaped[Array, "visits slots C"], visit: Int[Array, ""], reach: int
    ) -> list[Float[Array, "T C"]]:
        """Give one lane's first `reach` taps, from the new tokens' `x` and from what one `visit` has stored."""
        taps = []
        for slots, places in zip(self.stored.T[:reach], self.own.T[:reach], strict=True):
            stored = widened(take_visit(pool, visit, jnp.maximum(slots, 0)))
            taps.append(jnp.where(slots[:, None] >= 0, stored, rows_at(x, places)))
        return taps
