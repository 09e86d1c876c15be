"""Pack the nodes of a program that has been extended into one source, so that no further turn brings a new shape."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Array, Int

from jaxprefix.compiling import compiled
from jaxprefix.kernels.blocks import power_of_two
from jaxprefix.programs.boundary import Boundary, add_taken, placed, put, with_capacity
from jaxprefix.programs.prompt_ends import PromptEnds
from jaxprefix.programs.rows import pad_rows
from jaxprefix.programs.sizing import BLOCK
from jaxprefix.programs.trie import Trie

__all__ = ["Context"]


class Context(NamedTuple):
    """The tokens of some nodes that lead to a program's prompts, in one buffer and in depth-first order.

    The buffer exists only while a microbatch is run or pulled back, so a program still holds each token once.

    Attributes:
        places: For each slot of the nodes laid end to end, its slot in the buffer, or -1.
        ends: For each slot of the buffer, the one at which its subtree ends.
    """

    places: Int[np.ndarray | Array, "lanes slots"]
    ends: Int[np.ndarray | Array, " lanes*capacity"]

    @classmethod
    def of(cls, prompt_ends: PromptEnds, node_ends: Sequence[Int[np.ndarray | Array, " _"]]) -> tuple[Self, PromptEnds]:
        """Plan the buffer, and give the prompts' ends as they are seen from it, as if it were the only node."""
        lanes = len(prompt_ends.lanes)
        places = np.full((lanes, sum(map(len, node_ends)) // lanes), -1, np.int32)
        tips = np.full((1, *prompt_ends.homes.shape), -1, np.int32)
        tries = []
        for lane in range(lanes):
            paths, filled = pad_rows(prompt_ends.paths(lane, node_ends))
            trie = Trie.merge(paths, filled.sum(axis=1), None)
            places[lane, paths[filled]] = trie.paths[filled]
            tips[0, lane] = trie.tips
            tries.append(trie)
        capacity = power_of_two(max(BLOCK, *(len(trie.ends) for trie in tries)))
        ends = np.concatenate([np.pad(trie.ends, (0, capacity - len(trie.ends))) for trie in tries])
        return cls(places, ends.astype(np.int32)), prompt_ends.replace(tips=tips)

    def pack(self, boundaries: Sequence[Boundary]) -> Boundary:
        """Copy the nodes' `boundaries` into a new buffer."""
        packed = with_capacity(boundaries[0], len(self.ends))
        for boundary, places in zip(boundaries, self._places_of(boundaries), strict=True):
            packed = _write(packed, places, boundary)
        return packed

    def unpack(self, cotangent: Boundary, totals: Sequence[Boundary]) -> list[Boundary]:
        """Add the buffer's `cotangent` to the nodes' own, which are donated."""
        pairs = zip(totals, self._places_of(totals), strict=True)
        return [add_taken(total, cotangent, places) for total, places in pairs]

    def _places_of(self, boundaries: Sequence[Boundary]) -> list[Int[np.ndarray | Array, " _"]]:
        stops = np.cumsum([boundary.states.shape[1] // len(self.places) for boundary in boundaries])
        return [self.places[:, start:stop].ravel() for start, stop in zip([0, *stops], stops, strict=False)]


@compiled(donated=["packed"], gives="activations")
def _write(packed: Boundary, places: Int[Array, " T"], boundary: Boundary) -> Boundary:
    return placed(put(packed, places, boundary))
