"""The routes that sampling took through a model's experts, kept on the host for the gradient."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Array, Int

from jaxprefix.models import Architecture
from jaxprefix.models.routing import UNKNOWN, Routing
from jaxprefix.programs.balancing import ExpertLoad
from jaxprefix.sampling.batches import Run
from jaxprefix.sampling.index import ROOT, SlotIndex

__all__ = ["RouteLog"]

_FIRST_CAPACITY = 1024


class RouteLog:
    """The routing of every prefix that a storage has run. Unlike the pool, it evicts nothing.

    So a token that is run again, because it was evicted or because its gradient is wanted, goes to the experts that it
    went to when its successor was drawn. Each prefix has an *entry*, and the entry -1 stands for padding.
    """

    def __init__(self, arch: Architecture) -> None:
        assert arch.router
        self._trie = SlotIndex(_FIRST_CAPACITY)
        self._entries: dict[tuple[int, int], int] = {}  # Of what each lane's slots hold, or last held.
        self._in_pass = np.zeros(0, int)
        # The last row of each is that of padding, and is never written.
        self._routes = np.full((_FIRST_CAPACITY + 1, arch.num_hidden_layers, arch.router.per_token), UNKNOWN, np.int16)
        self._probabilities = np.zeros((_FIRST_CAPACITY + 1, arch.router.experts), np.float32)

    def begin_pass(
        self, indices: Sequence[SlotIndex], runs: Sequence[Sequence[Run]], size: int
    ) -> Int[Array, "layers k T"]:
        """Give the known routes of a pass that has `size` places for each lane's `runs`. `write` must follow it."""
        entries = np.full((len(indices), size), -1)
        for lane, (index, lane_runs) in enumerate(zip(indices, runs, strict=True)):
            own = []
            for path, count in lane_runs:
                entry = self._entries[lane, path[-count - 1]] if len(path) > count else ROOT
                for slot in path[-count:].tolist():
                    entry = self._child(entry, int(index.inputs[slot]))
                    self._entries[lane, slot] = entry
                    own.append(entry)
            entries[lane, : len(own)] = own
        self._in_pass = entries.ravel()
        return self.read(self._in_pass).routes

    def find(self, inputs: Int[np.ndarray, "R S"], lengths: Int[np.ndarray, " R"]) -> Int[np.ndarray, "R S"]:
        """Give the entries of each row's first `lengths` tokens, which must have been run."""
        entries = np.full(inputs.shape, -1)
        for row, length in enumerate(lengths):
            entries[row, :length] = self._trie.find(inputs[row, :length])
        return entries

    def load(self, inputs: Int[np.ndarray, "R S"], lengths: Int[np.ndarray, " R"]) -> ExpertLoad:
        """Sum the routing of each row's first `lengths` tokens, which must have been run."""
        entries = self.find(inputs, lengths)
        distinct, row_counts = np.unique(entries[entries >= 0], return_counts=True)
        experts = self._probabilities.shape[1]
        return ExpertLoad.of(experts, [self.read(distinct)], [row_counts])

    def read(self, entries: Int[np.ndarray, " T"]) -> Routing:
        """Give the routing of these entries. The routes of a token that has not been run yet are unknown."""
        return Routing(self._routes[entries].transpose(1, 2, 0), self._probabilities[entries].T)

    def write(self, routing: Routing) -> None:
        """Keep the routing, which is on the host, of the pass that was begun last."""
        entries = self._in_pass
        is_used = entries >= 0
        self._routes[entries[is_used]] = routing.routes.transpose(2, 0, 1)[is_used]
        self._probabilities[entries[is_used]] = routing.probabilities.T[is_used]

    def _child(self, parent: int, token: int) -> int:
        if not self._trie.room:
            added = len(self._trie.inputs)
            self._trie.grow(2 * added)
            self._routes = np.pad(self._routes, [(0, added), (0, 0), (0, 0)], constant_values=UNKNOWN)
            self._probabilities = np.pad(self._probabilities, [(0, added), (0, 0)])
        return self._trie.claim_child(parent, token)
