"""Which tokens one lane's slots hold, on the host: a trie of prefixes that forgets the least recently used."""

import numpy as np
from jaxtyping import Int

__all__ = ["ROOT", "Path", "SlotIndex"]

ROOT = -1  # The parent of a row's first token.

Path = Int[np.ndarray, " length"]
"""The slots of a row's tokens, in order."""

_EVICTED_AT_ONCE = 1 / 32  # A share of the capacity, so that the cost of choosing is spread over many tokens.


class SlotIndex:
    """Gives each distinct prefix one slot. A slot that nobody holds stays in the trie until its room is needed.

    Whoever holds a slot holds all its ancestors too.

    Attributes:
        inputs: What each slot's token is. Rows with equal inputs so far have equal states.
        is_written: Whether the device has stored the slot's token yet.
        room: How many slots nobody holds.
    """

    def __init__(self, capacity: int) -> None:
        self.inputs = np.zeros(capacity, np.int64)
        self.is_written = np.zeros(capacity, bool)
        self.room = capacity
        self._children: dict[tuple[int, int], int] = {}
        self._parents = np.zeros(capacity, np.int32)
        self._depths = np.zeros(capacity, np.int32)
        self._holders = np.zeros(capacity, np.int32)
        self._last_used = np.zeros(capacity, np.int64)
        self._clock = 0
        self._evicted: list[int] = []

    def child(self, parent: int, token: int) -> int | None:
        """The slot of `token` after the prefix that ends in `parent`, if it has one."""
        return self._children.get((parent, token))

    def find(self, inputs: Int[np.ndarray, " length"]) -> Path:
        """The slots of the longest prefix of `inputs` that has any."""
        path = [ROOT]
        for token in inputs.tolist():
            slot = self._children.get((path[-1], token))
            if slot is None:
                break
            path.append(slot)
        return np.array(path[1:], np.int32)

    def cost(self, inputs: Int[np.ndarray, " length"]) -> int:
        """How much `room` it would take to `claim` these inputs."""
        return len(inputs) - int(np.count_nonzero(self._holders[self.find(inputs)]))

    def claim(self, inputs: Int[np.ndarray, " length"]) -> Path:
        """Hold a slot for every token of `inputs`. There must be room."""
        found = self.find(inputs)
        self.hold(found)
        path = [ROOT, *found.tolist()]
        for token in inputs[len(found) :].tolist():
            path.append(self.claim_child(path[-1], token))
        return np.array(path[1:], np.int32)

    def claim_child(self, parent: int, token: int) -> int:
        """Hold the slot of `token` after `parent`, which the caller holds. There must be room."""
        slot = self.child(parent, token)
        if slot is None:
            slot = self._free_slot()
            self._children[parent, token] = slot
            self.inputs[slot] = token
            self.is_written[slot] = False
            self._parents[slot] = parent
            self._depths[slot] = 0 if parent == ROOT else self._depths[parent] + 1
        if not self._holders[slot]:
            self.room -= 1
        self._holders[slot] += 1
        return slot

    def hold(self, path: Path) -> None:
        self.room -= int(np.count_nonzero(self._holders[path] == 0))
        self._holders[path] += 1

    def release(self, path: Path) -> None:
        self._holders[path] -= 1
        self.room += int(np.count_nonzero(self._holders[path] == 0))
        self._clock += 1
        self._last_used[path] = self._clock

    def grow(self, capacity: int) -> None:
        """Add empty slots, up to `capacity`."""
        added = capacity - len(self.inputs)
        self.room += added
        for name in ("inputs", "is_written", "_parents", "_depths", "_holders", "_last_used"):
            setattr(self, name, np.pad(getattr(self, name), (0, added)))

    def _free_slot(self) -> int:
        if self._evicted:
            return self._evicted.pop()
        if len(self._children) < len(self.inputs):
            return len(self._children)
        self._evict()
        return self._evicted.pop()

    def _evict(self) -> None:
        """A token was last used no later than its parent. So with the deepest first among equals, none is orphaned."""
        idle = np.flatnonzero(self._holders == 0)
        oldest_first = idle[np.lexsort((-self._depths[idle], self._last_used[idle]))]
        self._evicted = oldest_first[: 1 + int(_EVICTED_AT_ONCE * len(self.inputs))].tolist()
        for slot in self._evicted:
            del self._children[self._parents[slot], self.inputs[slot]]
