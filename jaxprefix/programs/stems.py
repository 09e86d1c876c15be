"""Prompts that many rows continue, planned without a copy of the prompt in each row."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from jaxprefix.programs.trie import Trie, depth_first

__all__ = ["Stems"]


class Stems(NamedTuple):
    """Row `b` of a batch is read as if it came after the first `lengths[q]` of `tokens[q]`, where `q = owners[b]`."""

    tokens: Int[np.ndarray, "Q P"]
    lengths: Int[np.ndarray, " Q"]
    owners: Int[np.ndarray, " B"]

    def with_kinds(self, kinds: Int[np.ndarray, "#B 1"] | int) -> "Stems":
        """Tell the stems apart as their rows are. Rows that have one stem must be of one kind."""
        own = np.zeros(len(self.tokens), np.int64)
        own[self.owners] = np.broadcast_to(kinds, (len(self.owners), 1))[:, 0]
        return self._replace(tokens=self.tokens + (own[:, None] << 32))

    def order(
        self, tokens: Int[np.ndarray, "B S"], lengths: Int[np.ndarray, " B"]
    ) -> tuple[Int[np.ndarray, " B"], Int[np.ndarray, " B"], Int[np.ndarray, " B"]]:
        """What `depth_first` gives for the whole rows, and their whole lengths in that order."""
        stem_order, stem_shared = depth_first(self.tokens, self.lengths)
        ranks = np.argsort(stem_order)[self.owners]
        order, shared = depth_first(np.column_stack([ranks, tokens]), lengths + 1)
        stem_lengths = self.lengths[self.owners[order]]
        shared = np.where(shared > 0, stem_lengths + shared - 1, stem_shared[ranks[order]])
        return order, shared, stem_lengths + lengths[order]

    def trie(
        self, tokens: Int[np.ndarray, "B S"], lengths: Int[np.ndarray, " B"], scored: Bool[np.ndarray, "B S"]
    ) -> Trie:
        """The trie of the whole rows. Its `paths` are those of `tokens`, without the stems."""
        used = np.flatnonzero(lengths)
        first_rows = np.full(len(self.tokens), -1)
        first_rows[self.owners[used]] = used
        stem_lengths = np.where(first_rows < 0, 0, self.lengths)
        upper = Trie.merge(self.tokens, stem_lengths, None)
        tips = upper.tips[self.owners]

        # Rows whose stems end in one node are merged, and are numbered right after that node.
        kinds = np.unique(np.column_stack([tips, tokens[:, :1] >> 32]), axis=0, return_inverse=True)[1]
        lower = Trie.merge((tokens & 0xFFFFFFFF) + (kinds[:, None] << 32), lengths, None)
        hooks = tips[lower.rows]

        def moved(upper_nodes: np.ndarray) -> np.ndarray:
            return upper_nodes + np.searchsorted(hooks, upper_nodes)

        count = len(upper.ends) + len(lower.ends)
        lower_numbers = np.arange(len(hooks)) + hooks + 1
        numbers = np.concatenate([moved(np.arange(len(upper.ends))), lower_numbers])

        def joined(of_upper: np.ndarray, of_lower: np.ndarray) -> np.ndarray:
            values = np.empty(count, int)
            values[numbers] = np.concatenate([of_upper, of_lower])
            return values

        return Trie.reading(
            paths=np.append(lower_numbers, count)[lower.paths],
            tokens=joined(upper.tokens, lower.tokens),
            rows=joined(first_rows[upper.rows], lower.rows),
            depths=joined(upper.depths, self.lengths[self.owners[lower.rows]] + lower.depths),
            parents=joined(moved(upper.parents), np.where(lower.parents < 0, moved(hooks), lower.parents + hooks + 1)),
            ends=joined(moved(upper.ends), lower.ends + hooks + 1),
            scored=scored,
        )
