"""Find the prefix tree of a batch and cut it into microbatches, on the host."""

import dataclasses
import itertools
from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import Array, Bool, Int

from jaxprefix.errors import InputError
from jaxprefix.programs.blocks import capacity_for

__all__ = ["BLOCK", "Microbatch", "Plan", "plan_tree"]

BLOCK = 256  # Tokens in one matrix product.
_SMALLEST_CAPACITY = 32
_LARGEST_CAPACITY = 8192  # Unless a token budget is given.


class Microbatch(NamedTuple):
    """A run of a tree's tokens in depth-first order, padded to a capacity `T`.

    The first `size` slots hold tokens to run. Apart from them, the first `reads` of `targets` are tokens to score.
    A leaf is scored without being run, since nothing reads its state.

    Attributes:
        positions: Each token's depth in the tree.
        ends: The slot at which each token's subtree ends.
        anchors: For each earlier microbatch that this one reads, each token's deepest ancestor there, or -1.
        read_from: Each target's parent, as a slot of those earlier microbatches and this one laid end to end.
            It is -1 for a root, whose parent is the last token of the enclosing program.
    """

    tokens: Int[Array, " T"]
    positions: Int[Array, " T"]
    ends: Int[Array, " T"]
    anchors: Int[Array, "sources T"]
    size: Int[Array, ""]
    targets: Int[Array, " T"]
    read_from: Int[Array, " T"]
    reads: Int[Array, ""]


class Plan(NamedTuple):
    """How to run a batch.

    Attributes:
        sources: For each microbatch, the earlier ones that hold its ancestors.
        results: Where each scored position's result is, in the microbatches' targets laid end to end; else -1.
        origins: For each microbatch, the row and the position that each of its tokens comes from.
        tips: For each microbatch, each row's deepest token there, or -1. It is meant for rows that are run whole.
    """

    microbatches: list[Microbatch]
    sources: list[tuple[int, ...]]
    results: Int[np.ndarray | Array, "B S"]
    origins: list[Int[np.ndarray, "2 T"]]
    tips: Int[np.ndarray, "microbatches B"]


@dataclasses.dataclass(frozen=True)
class _Tree:
    """The distinct prefixes of some rows, numbered in depth-first order.

    Attributes:
        paths: The node at each position of each row, which grows along the row; past its end, the number of nodes.
        rows, depths: For each node, one position at which it occurs.
        ends: The number at which each node's subtree ends.
    """

    paths: Int[np.ndarray, "B S"]
    rows: Int[np.ndarray, " N"]
    depths: Int[np.ndarray, " N"]
    ends: Int[np.ndarray, " N"]

    @classmethod
    def merge(cls, tokens: Int[np.ndarray, "B S"], lengths: Int[np.ndarray, " B"]) -> Self:
        paths = np.full(tokens.shape, -1)
        rows, depths, ends = np.zeros((3, lengths.sum()), int)
        size, last = 0, 0
        # Once sorted, a row shares more with the one before it than with any earlier one.
        for row in sorted(range(len(tokens)), key=lambda row: tokens[row, : lengths[row]].tobytes()):
            length = lengths[row]
            same = (tokens[row, :length] == tokens[last, :length]) & (paths[last, :length] >= 0)
            shared = np.logical_and.accumulate(same).sum()
            new = np.arange(size, size + length - shared)
            paths[row, :length] = np.concatenate([paths[last, :shared], new])
            rows[new], depths[new] = row, np.arange(shared, length)
            size, last = size + len(new), row
            ends[paths[row, :length]] = size
        return cls(np.where(paths < 0, size, paths), rows[:size], depths[:size], ends[:size])

    def deepest(self, rows: Int[np.ndarray, " n"], depths: Int[np.ndarray, " n"], span: range) -> Int[np.ndarray, " n"]:
        """Find the deepest node in `span` on each of `rows`, down to `depths`; -1 where there is none."""
        depths = np.minimum(depths, (self.paths < span.stop).sum(axis=1)[rows] - 1)
        nodes = self.paths[rows, depths]
        return np.where((depths >= 0) & (nodes >= span.start), nodes, -1)


def plan_tree(
    tokens: Int[np.ndarray, "B S"],
    lengths: Int[np.ndarray, " B"],
    scored: Bool[np.ndarray, "B S"] | None,
    token_budget: int | None,
    kinds: Int[np.ndarray, "#B #S"] | int = 0,
) -> Plan:
    """Plan to run each distinct prefix of the rows once.

    Args:
        scored: The positions to read out. With None the rows are run whole, to be continued later.
        token_budget: The most tokens in a microbatch, as in `score`.
        kinds: Tells apart positions that hold the same token but not the same input.
    """
    if token_budget is not None and token_budget < 1:
        raise InputError(f"token_budget must be at least 1, got {token_budget}.")
    tree = _Tree.merge(tokens + (np.asarray(kinds, np.int64) << 32), lengths)
    nodes = np.arange(len(tree.ends))
    is_run = tree.ends > nodes + 1 if scored is not None else np.ones(len(nodes), bool)
    scored = np.zeros(tokens.shape, bool) if scored is None else scored
    is_read = np.isin(nodes, tree.paths[scored])
    runs_before, reads_before = (np.concatenate([[0], np.cumsum(mask)]) for mask in (is_run, is_read))
    needed = int(max(runs_before[-1], reads_before[-1], 1))
    budget = token_budget or min(capacity_for(needed, _LARGEST_CAPACITY), _LARGEST_CAPACITY)
    capacity = max(capacity_for(budget, BLOCK), _SMALLEST_CAPACITY)
    spans = _cut([runs_before, reads_before], budget)

    def slots(found: np.ndarray, span: range) -> np.ndarray:
        return np.where(found < 0, -1, runs_before[found] - runs_before[span.start])

    def padded(values: np.ndarray, fill: int = 0) -> Any:
        return _int32(np.pad(values, (0, capacity - len(values)), constant_values=fill))

    microbatches, sources, origins, result_of = [], [], [], np.full(len(nodes) + 1, -1)
    starts = [span.start for span in spans]
    for index, span in enumerate(spans):
        run, read = (span.start + np.flatnonzero(mask[span.start : span.stop]) for mask in (is_run, is_read))
        # In depth-first order, every ancestor that lies before a run of nodes is an ancestor of the first.
        ancestors = tree.paths[tree.rows[span.start], : tree.depths[span.start]]
        earlier = np.unique(np.searchsorted(starts, ancestors, side="right") - 1).tolist()
        anchors = [slots(tree.deepest(tree.rows[run], tree.depths[run], spans[i]), spans[i]) for i in earlier]
        read_from = np.full(len(read), -1)
        for place, i in enumerate([*earlier, index]):
            parents = slots(tree.deepest(tree.rows[read], tree.depths[read] - 1, spans[i]), spans[i])
            read_from = np.where(parents < 0, read_from, place * capacity + parents)
        microbatches.append(
            Microbatch(
                tokens=padded(tokens[tree.rows[run], tree.depths[run]]),
                positions=padded(tree.depths[run]),
                ends=padded(slots(np.minimum(tree.ends[run], span.stop), span)),
                anchors=_int32(np.reshape([padded(row, fill=-1) for row in anchors], (-1, capacity))),
                size=_int32(len(run)),
                targets=padded(tokens[tree.rows[read], tree.depths[read]]),
                read_from=padded(read_from),
                reads=_int32(len(read)),
            )
        )
        sources.append(tuple(earlier))
        origins.append(np.stack([padded(tree.rows[run]), padded(tree.depths[run])]))
        result_of[read] = index * capacity + np.arange(len(read))
    tips = [slots(tree.deepest(np.arange(len(tokens)), lengths - 1, span), span) for span in spans]
    results = np.where(scored, result_of[tree.paths], -1)
    return Plan(microbatches, sources, results.astype(np.int32), origins, np.array(tips, np.int32))


def _cut(running_totals: list[Int[np.ndarray, " N+1"]], budget: int) -> list[range]:
    """Cut the nodes into the longest runs over which no running total grows by more than `budget`."""
    cuts = [0]
    while cuts[-1] < len(running_totals[0]) - 1:
        cuts.append(min(int(np.searchsorted(sums, sums[cuts[-1]] + budget, "right")) - 1 for sums in running_totals))
    return [range(start, stop) for start, stop in itertools.pairwise(cuts)]


def _int32(values: np.ndarray | int) -> Any:
    """A host array, for a field that will be sent to the device."""
    return np.asarray(values, np.int32)
