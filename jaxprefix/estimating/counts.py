"""Count the slots that a rehearsal's steps compute, and what their decoding does for each token."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from jaxprefix.estimating.hlo import Hlo
from jaxprefix.estimating.rehearsal import Call
from jaxprefix.models.layout import Recurrent
from jaxprefix.programs.passes import PassOptions
from jaxprefix.programs.plan import Microbatch
from jaxprefix.sampling.batches import Batch
from jaxprefix.sampling.pool import Pool
from jaxprefix.sharding import lane_count

__all__ = ["Counts"]

_BACKWARD = 2  # A backward pass has twice the products of a forward one.


@dataclasses.dataclass
class Counts:
    """Sums over all lanes, and over every pass but a decoding step.

    Attributes:
        tokens, slots: Those that were run, and those that were computed for them.
        work: Slots, each counted once for a forward pass and twice for a backward one.
        cache_capacity: The most slots of a prefix cache in one lane.
    """

    tokens: int = 0
    slots: int = 0
    work: int = 0
    cache_capacity: int = 0
    _fullest_step: tuple[int, Call] | None = None

    def observe(self, call: Call) -> None:
        arguments = call.arguments
        if call.name == "forward":
            self._add_microbatch(arguments["batch"], arguments["pass_options"], passes=1)
        elif call.name == "backward":
            pass_options = arguments["pullback"].pass_options
            self.work += pass_options.size.slots * lane_count() * (_BACKWARD + pass_options.checkpointing)
        elif call.name == "pull_piece":
            self._add_piece(arguments["piece"], arguments["pass_options"], arguments["pool"])
        elif call.name == "fill":
            slots = arguments["batch"].slots
            self._add(int(np.count_nonzero(slots >= 0)), len(slots), passes=1)
        elif call.name == "resized":
            self.cache_capacity = max(self.cache_capacity, arguments["capacity"])
        elif call.name == "step":
            self._note_step(call)

    def decoding(self) -> dict[str, float] | None:
        """What the step that reads the most of the cache does, on one device. Reading its result is one wait."""
        if self._fullest_step is None:
            return None
        needed, call = self._fullest_step
        hlo = Hlo(call.executable.as_text() or "")
        return {
            "host_synchronisations": 1 + hlo.host_synchronisations(),
            "bytes_moved_over_needed": round(hlo.bytes_moved() / needed, 2),
            "exchanged_gb": round(hlo.bytes_exchanged() / 1e9, 6),
        }

    def _add(self, tokens: int, slots: int, passes: int) -> None:
        self.tokens += tokens
        self.slots += slots
        self.work += passes * slots

    def _add_microbatch(self, batch: Microbatch, pass_options: PassOptions, passes: int) -> None:
        self._add(int(batch.size.sum()), pass_options.size.slots * lane_count(), passes)

    def _add_piece(self, piece: Any, pass_options: PassOptions, pool: Any) -> None:
        if piece.slots is None:
            forward = 1 + pass_options.checkpointing
        else:
            has_all_products = any("up_proj" in name for stage in pool.activations.values() for name in stage)
            forward = 0 if has_all_products else 1
        self._add_microbatch(piece.batch, pass_options, forward + _BACKWARD)

    def _note_step(self, call: Call) -> None:
        weights = dict(call.arguments["weights"])
        if "head" in weights:
            del weights["embedding"]  # Only a row of it is read for each token.
        needed = _bytes_on_a_device(weights) + _cache_bytes_needed(call.arguments["batch"], call.arguments["pool"])
        if self._fullest_step is None or needed > self._fullest_step[0]:
            self._fullest_step = needed, call._replace(arguments={})


def _cache_bytes_needed(batch: Batch, pool: Pool) -> int:
    """Count what one device must read of the cache in a decoding step.

    A layer that attends needs every ancestor. Any other needs only each row's last taps, and one state for each row.
    """
    ancestors = batch.tables.sizes.sum() + np.count_nonzero(batch.tables.private >= 0)  # type: ignore[operator]
    taps = np.count_nonzero(batch.taps.stored >= 0) if batch.taps else 0
    needed = 0.0
    for kept in pool.boundary.keys_values.values():
        if isinstance(kept, Recurrent):
            needed += _bytes_of_slots(kept.tapped, taps)
        else:
            needed += _bytes_of_slots(kept, ancestors)
    if batch.resumption:
        needed += _bytes_of_slots(batch.resumption.states, np.count_nonzero(batch.slots >= 0))
    return int(needed)


def _bytes_of_slots(tree: PyTree, count: Any) -> float:
    """Give one device's share of the bytes of `count` slots, which are spread over all lanes."""
    return sum(count / x.shape[-2] * _bytes_on_a_device(x) for x in jax.tree.leaves(tree))


def _bytes_on_a_device(tree: PyTree) -> int:
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(tree))
