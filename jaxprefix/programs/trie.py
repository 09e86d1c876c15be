"""Merge rows into the trie of their distinct prefixes, numbered depth first."""

import dataclasses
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
        rows, depths: For each node, one position at which it occurs.
        ends: The number at which each node's subtree ends.
        runs_before, reads_before: For each number, how many of the nodes before it are run, and scored.
        is_output: Whether the node's final state is read.
    """

    paths: Int[np.ndarray, "B S"]
    rows: Int[np.ndarray, " N"]
    depths: Int[np.ndarray, " N"]
    ends: Int[np.ndarray, " N"]
    runs_before: Int[np.ndarray, " N+1"]
    reads_before: Int[np.ndarray, " N+1"]
    is_output: Bool[np.ndarray, " N"]

    @classmethod
    def merge(
        cls, tokens: Int[np.ndarray, "B S"], lengths: Int[np.ndarray, " B"], scored: Bool[np.ndarray, "B S"] | None
    ) -> Self:
        paths = np.full(tokens.shape, -1)
        rows, depths, ends = np.zeros((3, lengths.sum()), int)
        size, last = 0, 0
        for row, shared in zip(*depth_first(tokens, lengths), strict=True):
            length = lengths[row]
            new = np.arange(size, size + length - shared)
            paths[row, :length] = np.concatenate([paths[last, :shared], new])
            rows[new], depths[new] = row, np.arange(shared, length)
            size, last = size + len(new), row
            ends[paths[row, :length]] = size
        nodes = np.arange(size)
        if scored is None:
            is_run, is_read, outputs = nodes >= 0, nodes < 0, paths.max(axis=1, initial=-1)
        else:
            is_run, is_read, outputs = (
                ends[:size] > nodes + 1,
                np.isin(nodes, paths[scored]),
                paths[:, :-1][scored[:, 1:]],
            )
        runs_before, reads_before = (np.concatenate([[0], np.cumsum(mask)]) for mask in (is_run, is_read))
        paths = np.where(paths < 0, size, paths)
        return cls(paths, rows[:size], depths[:size], ends[:size], runs_before, reads_before, np.isin(nodes, outputs))

    def deepest(self, rows: Int[np.ndarray, " n"], depths: Int[np.ndarray, " n"], span: range) -> Int[np.ndarray, " n"]:
        """Find the deepest node in `span` on each of `rows`, down to `depths`; -1 where there is none."""
        depths = np.minimum(depths, (self.paths < span.stop).sum(axis=1)[rows] - 1)
        nodes = self.paths[rows, depths]
        return np.where((depths >= 0) & (nodes >= span.start), nodes, -1)

    def ancestors(self, node: int) -> Int[np.ndarray, " depth"]:
        return self.paths[self.rows[node], : self.depths[node]]

    def cut(self, budget: int) -> list[range]:
        """Cut the nodes into long runs, each with at most `budget` to run and as many to score, that form a tree.

        The last run that holds one of a run's ancestors is its parent. A run that finishes its parent's part of the
        tree does not go on to leave a subtree unfinished: that would chain the runs, and none could be let go.
        """
        cuts = [0]
        while (start := cuts[-1]) < len(self.ends):
            stop = self.furthest(start, budget)
            if stop < len(self.ends) and self.depths[start]:
                parent_start = cuts[np.searchsorted(cuts, self.ancestors(start)[-1], "right") - 1]
                unfinished = (above := self.ancestors(stop))[above >= parent_start]
                stop = int(unfinished[0]) if len(unfinished) and unfinished[0] > start else stop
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
