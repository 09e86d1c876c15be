"""Where a program's prompts end, and how a tree that was planned alone is hung below them."""

from collections.abc import Sequence
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Int

from jaxprefix.compiling import is_traced
from jaxprefix.errors import InputError
from jaxprefix.programs.plan import Microbatch, Plan
from jaxprefix.sharding import lane_count

__all__ = ["PromptEnds"]


class PromptEnds(struct.PyTreeNode):
    """The ends of `Q` prompts. The arrays stay on the host unless a caller's `jax.jit` traces them.

    Attributes:
        tips: Each prompt's deepest token in each node and lane, or -1.
        lanes: For each lane, whether it holds each prompt.
    """

    tips: Int[np.ndarray | Array, "nodes lanes Q"]
    lengths: Int[np.ndarray | Array, " Q"]
    lanes: tuple[tuple[bool, ...], ...] = struct.field(pytree_node=False)

    @classmethod
    def empty(cls) -> Self:
        """One prompt of no tokens, which every lane holds."""
        return cls(np.zeros((0, lane_count(), 1), np.int32), np.zeros(1, np.int32), ((True,),) * lane_count())

    @property
    def homes(self) -> Bool[np.ndarray, "lanes Q"]:
        return np.array(self.lanes, bool)

    def for_rows(self, count: int) -> Self:
        """Repeat the prompts for `count` rows, of which each prompt has equally many in turn."""
        each, rest = divmod(count, len(self.lengths))
        if rest:
            raise InputError(
                f"The program has {len(self.lengths)} prompts, so it needs a multiple of that many rows, not {count}."
            )
        lanes = tuple(map(tuple, self.homes.repeat(each, axis=1).tolist()))
        return type(self)(self.tips.repeat(each, axis=2), self.lengths.repeat(each), lanes)

    def ranks(self) -> Int[np.ndarray, " Q"]:
        """Number the prompts in the order in which they lie in the nodes. Equal prompts get equal numbers."""
        by_prompt = np.asarray(self.tips)[::-1].reshape(-1, len(self.lengths)).T
        return np.unique(by_prompt, axis=0, return_inverse=True)[1]

    def paths(self, lane: int, node_ends: Sequence[Int[np.ndarray | Array, " _"]]) -> list[Int[np.ndarray, " _"]]:
        """Each prompt's tokens, as slots of the lane's part of the nodes laid end to end; none if it lies elsewhere."""
        is_ancestor = []
        for tips, all_ends in zip(np.asarray(self.tips)[:, lane, :, None], node_ends, strict=True):
            ends = all_ends.reshape(len(self.lanes), -1)[lane]
            is_ancestor.append((np.arange(len(ends)) <= tips) & (tips < ends))
        return [np.flatnonzero(prompt) for prompt in np.hstack(is_ancestor)]

    def extended(self, plan: Plan, lengths: Int[np.ndarray, " Q"]) -> Self:
        """The ends of the prompts once they have gone on with the rows of `plan`."""
        tips = self._xp.concatenate([self._xp.where(plan.homes[None], self.tips, -1), plan.tips])
        return type(self)(tips, self.lengths + lengths.astype(np.int32), tuple(map(tuple, plan.homes.tolist())))

    def graft(self, batch: Microbatch, rows: Int[np.ndarray, " T"], capacities: list[int]) -> Microbatch:
        """Make `batch`, whose tokens come from `rows`, read the prompts' nodes, which have these `capacities`."""
        if not capacities:
            return batch
        xp = self._xp
        lane, slot = np.divmod(np.arange(len(rows)), len(rows) // len(self.lanes))
        starts = np.cumsum([0, *capacities], dtype=np.int32)
        last_slots = xp.where(self.tips < 0, -1, self.tips + starts[:-1, None, None]).max(axis=0)
        anchors = xp.where((slot < batch.size[lane])[None], self.tips[:, lane, rows], -1)
        parents = last_slots[lane, np.maximum(~batch.read_from, 0)]
        return batch._replace(
            positions=batch.positions + self.lengths[rows],
            anchors=xp.concatenate([anchors, batch.anchors]),
            read_from=xp.where(batch.read_from < 0, parents, starts[-1] + batch.read_from),
        )

    @property
    def _xp(self) -> Any:
        return jnp if is_traced(self) else np
