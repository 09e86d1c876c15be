"""Merge rows into the trie of their distinct prefixes, numbered depth first."""

import bisect
import dataclasses
import functools
import itertools
from typing import Self

import numpy as np
from jaxtyping import Bool, Int

__all__ = ["Trie", "depth_first", "distinct_tokens", "shared_with_previous"]


def depth_first(
    tokens: Int[np.ndarray, "B S"], lengths: Int[np.ndarray, " B"]
) -> tuple[Int[np.ndarray, " B"], Int[np.ndarray, " B"]]:
    """Order the rows so that each shares more with the one before it than with any earlier one, and say how much."""
    # Big-endian bytes sort as the numbers do, so rows that differ in their high bits, by prompt, come out by prompt.
    digits = tokens.astype(">i8")
    order = np.array(sorted(range(len(tokens)), key=lambda row: digits[row, : lengths[row]].tobytes()), int)
    return order, shared_with_previous(tokens[order], lengths[order])


def shared_with_previous(tokens: Int[np.ndarray, "B S"], lengths: Int[np.ndarray, " B"]) -> Int[np.ndarray, " B"]:
    """The length of the prefix that each row has in common with the one before it."""
    shared = np.zeros(len(tokens), int)
    agreeing = np.logical_and.accumulate(tokens[1:] == tokens[:-1], axis=1).sum(axis=1)
    shared[1:] = np.minimum(agreeing, np.minimum(lengths[1:], lengths[:-1]))
    return shared


def distinct_tokens(tokens: Int[np.ndarray, "B S"], lengths: Int[np.ndarray, " B"]) -> int:
    """The number of nodes in the rows' trie."""
    return int(lengths.sum() - depth_first(tokens, lengths)[1].sum())


@dataclasses.dataclass(frozen=True)
class Trie:
    """The distinct prefixes of some rows, numbered in depth-first order.

    Attributes:
        paths: The node at each position of each row, which grows along the row; past its end, the number of nodes.
        tokens: Each node's token, without the high bits that tell equal tokens apart.
        rows, depths: For each node, one position at which it occurs.
        parents: Each node's parent, or -1.
        ends: The number at which each node's subtree ends.
        is_run, is_read: Whether the node goes through the model, and whether it is scored.
        is_output: Whether the node's final state is read.
    """

    paths: Int[np.ndarray, "B S"]
    tokens: Int[np.ndarray, " N"]
    rows: Int[np.ndarray, " N"]
    depths: Int[np.ndarray, " N"]
    parents: Int[np.ndarray, " N"]
    ends: Int[np.ndarray, " N"]
    is_run: Bool[np.ndarray, " N"]
    is_read: Bool[np.ndarray, " N"]
    is_output: Bool[np.ndarray, " N"]

    @classmethod
    def merge(
        cls, tokens: Int[np.ndarray, "B S"], lengths: Int[np.ndarray, " B"], scored: Bool[np.ndarray, "B S"] | None
    ) -> Self:
        """Without `scored`, the rows are run whole, to be continued later."""
        order, shared = depth_first(tokens, lengths)
        count = int(lengths.sum() - shared.sum())
        paths = np.full(tokens.shape, count)
        rows, depths, parents, ends = np.zeros((4, count), int)
        size = 0
        previous = 0
        # In this order, a row follows the path of the one before it for a while, and then adds a chain of new nodes.
        for row, common in zip(order.tolist(), shared.tolist(), strict=True):
            length = lengths[row]
            new = np.arange(size, size + length - common)
            paths[row, :length] = np.concatenate([paths[previous, :common], new])
            rows[new] = row
            depths[new] = np.arange(common, length)
            parents[new] = new - 1
            parents[new[:1]] = paths[row, common - 1] if common else -1
            size += len(new)
            ends[paths[row, :length]] = size  # Every node on the path has a subtree that reaches at least this far.
            previous = row
        ids = tokens[rows, depths] & 0xFFFFFFFF
        if scored is not None:
            return cls.reading(paths, ids, rows, depths, parents, ends, scored)
        tips = paths[np.flatnonzero(lengths), lengths[lengths > 0] - 1]
        is_run = np.ones(count, bool)
        return cls(paths, ids, rows, depths, parents, ends, is_run, ~is_run, _marked(tips, count))

    @classmethod
    def reading(
        cls,
        paths: np.ndarray,
        tokens: np.ndarray,
        rows: np.ndarray,
        depths: np.ndarray,
        parents: np.ndarray,
        ends: np.ndarray,
        scored: Bool[np.ndarray, "B S"],
    ) -> Self:
        """The trie that reads the `scored` positions. Its leaves are not run, since nothing needs their states."""
        count = len(ends)
        is_run = ends > np.arange(count) + 1
        is_read = _marked(paths[scored], count)
        return cls(paths, tokens, rows, depths, parents, ends, is_run, is_read, _marked(parents[is_read], count))

    @functools.cached_property
    def runs_before(self) -> Int[np.ndarray, " N+1"]:
        """For each number, how many of the nodes before it are run."""
        return np.concatenate([[0], np.cumsum(self.is_run)])

    @functools.cached_property
    def reads_before(self) -> Int[np.ndarray, " N+1"]:
        return np.concatenate([[0], np.cumsum(self.is_read)])

    @functools.cached_property
    def tips(self) -> Int[np.ndarray, " B"]:
        """Each row's last node, or -1 for an empty row."""
        return np.where(self.paths < len(self.ends), self.paths, -1).max(axis=1, initial=-1)

    @functools.cached_property
    def _chain_starts(self) -> Int[np.ndarray, " N"]:
        """For each node, its highest ancestor from which the numbers run on to it without a gap."""
        nodes = np.arange(len(self.parents))
        return np.maximum.accumulate(np.where(self.parents == nodes - 1, 0, nodes))

    def ancestors(self, node: int) -> Int[np.ndarray, " depth"]:
        """Those of `node`, from the root down; none for the number past the last node."""
        chains = [np.zeros(0, int)]
        above = self.parents[node] if node < len(self.parents) else -1
        while above >= 0:
            start = self._chain_starts[above]
            chains.append(np.arange(start, above + 1))
            above = self.parents[start]
        return np.concatenate(chains[::-1])

    def deepest(self, nodes: Int[np.ndarray, " n"], span: range) -> Int[np.ndarray, " n"]:
        """Find the deepest node in `span` on the way to each of `nodes`, itself included; -1 where there is none."""
        # An ancestor in `span` of any later node is an ancestor of the first later one.
        above = self.ancestors(span.stop) if span else np.zeros(0, int)
        above = above[above >= span.start]
        enclosing = np.searchsorted(-self.ends[above], -nodes)
        of_later = np.concatenate([[-1], above])[enclosing]
        return np.where(nodes >= span.stop, of_later, np.where(nodes >= span.start, nodes, -1))

    def cut(self, budget: int) -> list[range]:
        """Cut the nodes into long runs, each with at most `budget` to run and as many to score, that form a tree.

        The last run that holds one of a run's ancestors is its parent. A run that finishes its parent's part of the
        tree does not go on to leave a subtree unfinished: that would chain the runs, and none could be let go.
        """
        cuts = [0]
        while cuts[-1] < len(self.ends):
            start = cuts[-1]
            stop = self.furthest(start, budget)
            if stop < len(self.ends) and self.depths[start]:
                parent_start = cuts[bisect.bisect(cuts, self.parents[start]) - 1]
                above = self.ancestors(stop)
                unfinished = above[above >= parent_start]
                if len(unfinished) and unfinished[0] > start:
                    stop = int(unfinished[0])
            cuts.append(stop)
        return [range(start, stop) for start, stop in itertools.pairwise(cuts)]

    @staticmethod
    def counted(before: Int[np.ndarray, " N+1"], span: range) -> Int[np.ndarray, " n"]:
        """The nodes of `span` that `before`, which is `runs_before` or `reads_before`, counts."""
        return span.start + np.flatnonzero(np.diff(before[span.start : span.stop + 1]))

    def count_from(self, start: int) -> int:
        """How many of the nodes from `start` on are run, or how many are scored, whichever is more."""
        return max(int(sums[-1] - sums[start]) for sums in (self.runs_before, self.reads_before))

    def furthest(self, start: int, budget: int) -> int:
        """The stop of the longest run of nodes from `start` that has at most `budget` to run and as many to score."""
        totals = self.runs_before, self.reads_before
        return min(int(np.searchsorted(sums, sums[start] + budget, "right")) - 1 for sums in totals)


def _marked(nodes: Int[np.ndarray, " _"], count: int) -> Bool[np.ndarray, " count"]:
    """Which of `count` nodes are among `nodes`, where -1 and `count` stand for none."""
    marks = np.zeros(count + 1, bool)
    marks[nodes] = True
    return marks[:count]
