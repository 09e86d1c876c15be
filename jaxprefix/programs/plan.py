"""Find the prefix tree of a batch and cut it into microbatches, on the host."""

import dataclasses
import functools
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Int

from jaxprefix.programs.lanes import deal
from jaxprefix.programs.sizing import Size, Sizing
from jaxprefix.programs.stems import Stems
from jaxprefix.programs.trie import Trie

__all__ = ["Microbatch", "Plan", "plan_tree"]


class Microbatch(NamedTuple):
    """For each lane in turn, a run of its tree's tokens in depth-first order, padded to a capacity.

    A lane's first `size` slots hold tokens to run. Apart from them, its first `reads` of `targets` are tokens to score.
    A leaf is scored without being run, since nothing reads its state. Slots are numbered within their lane.

    Attributes:
        positions: Each token's depth in the tree.
        ends: The slot at which each token's subtree ends.
        anchors: For each earlier microbatch that this one reads, each token's deepest ancestor there, or -1.
        outputs: The start and the stop of the slots that hold every token whose final state is read.
        read_from: Each target's parent, as a slot of those earlier microbatches and this one laid end to end.
            It is `~row` for a row's first token, whose parent is in the enclosing program.
    """

    tokens: Int[Array, " T"]
    positions: Int[Array, " T"]
    ends: Int[Array, " T"]
    anchors: Int[Array, "sources T"]
    size: Int[Array, " lanes"]
    outputs: Int[Array, " 2*lanes"]
    targets: Int[Array, " T"]
    read_from: Int[Array, " T"]
    reads: Int[Array, " lanes"]


class Plan(NamedTuple):
    """How to run a batch.

    Attributes:
        sources: For each microbatch, the earlier ones that hold its ancestors.
        results: Where each scored position's result is, in the microbatches' targets laid end to end; else -1.
        origins: For each microbatch, the row and the position that each of its tokens comes from.
        tips: Each row's deepest token in each microbatch and lane, or -1; only for rows that are run whole.
        homes: The lanes that run each row.
        sizes: How much of each microbatch is computed. Their arrays all have one capacity, which holds the largest.
        width: The most tokens that a row could have, with its stem.
    """

    microbatches: list[Microbatch]
    sources: list[tuple[int, ...]]
    results: Int[np.ndarray | Array, "B S"]
    origins: list[Int[np.ndarray, "2 T"]]
    tips: Int[np.ndarray, "microbatches lanes B"]
    homes: Bool[np.ndarray, "lanes B"]
    sizes: list[Size]
    width: int


def plan_tree(
    tokens: Int[np.ndarray, "B S"],
    lengths: Int[np.ndarray, " B"],
    scored: Bool[np.ndarray, "B S"] | None,
    sizing: Sizing,
    *,
    kinds: Int[np.ndarray, "#B #S"] | int = 0,
    allowed: Bool[np.ndarray, "lanes B"] | None = None,
    stems: Stems | None = None,
) -> Plan:
    """Plan to run each distinct prefix of a lane's rows once.

    Args:
        scored: The positions to read out. With None the rows are run whole, to be continued later.
        kinds: Tells apart positions that hold the same token but not the same input.
        allowed: The lanes that may run each row; by default there is one.
        stems: What comes before the rows, which must then be `scored`.
    """
    # With its kind in the high bits, a token equals another only if the model's whole input there is the same.
    inputs = tokens + (np.asarray(kinds, np.int64) << 32)
    stems = stems and stems.with_kinds(kinds)
    allowed = np.ones((1, len(tokens)), bool) if allowed is None else allowed
    homes = deal(inputs, lengths, allowed, will_continue=scored is None, stems=stems)
    if stems and scored is not None:
        tries = [stems.trie(inputs, lengths * home, scored) for home in homes]
    else:
        tries = [Trie.merge(inputs, lengths * home, scored) for home in homes]

    width = tokens.shape[1] + (stems.tokens.shape[1] if stems else 0)
    needed = max(1, *(trie.count_from(0) for trie in tries))
    budget = sizing.budget(needed, longest=width)
    capacity = sizing.size(budget, min(budget, needed)).slots
    cuts = [trie.cut(budget) for trie in tries]
    count = max(map(len, cuts))
    lanes = [
        _Lane(trie, spans + [range(0)] * (count - len(spans)), capacity)
        for trie, spans in zip(tries, cuts, strict=True)
    ]

    # All lanes run one program, so a microbatch holds every lane's part, and reads every source that any lane needs.
    microbatches = []
    sources = []
    origins = []
    for index in range(count):
        sources.append(tuple(sorted(set().union(*(lane.sources(index) for lane in lanes)))))
        parts = [lane.microbatch(index, sources[-1]) for lane in lanes]
        microbatches.append(Microbatch(*(_int32(np.hstack(field)) for field in zip(*parts, strict=True))))
        origins.append(np.hstack([lane.origins(index) for lane in lanes]))

    results = np.full(tokens.shape, -1, np.int32)
    if scored is not None:
        for number, lane in enumerate(lanes):
            places = lane.targets(stride=len(lanes) * capacity)
            results = np.where(scored & (places >= 0), number * capacity + places, results)
    tips = [[lane.tips(index) for lane in lanes] for index in range(count if scored is None else 0)]
    sizes = [sizing.size(budget, int(batch.size.max()), int(batch.reads.max())) for batch in microbatches]
    all_tips = _int32(tips).reshape(len(tips), *homes.shape)
    return Plan(microbatches, sources, _int32(results), origins, all_tips, homes, sizes, width)


@dataclasses.dataclass(frozen=True)
class _Lane:
    """One lane's trie, and the nodes of each of its microbatches."""

    trie: Trie
    spans: list[range]
    capacity: int

    def sources(self, index: int) -> list[int]:
        """In depth-first order, every ancestor that lies before a run of nodes is an ancestor of the first."""
        span = self.spans[index]
        if not span:
            return []
        return np.unique(np.searchsorted(self._starts, self.trie.ancestors(span.start), "right") - 1).tolist()

    def microbatch(self, index: int, sources: tuple[int, ...]) -> Microbatch:
        trie = self.trie
        span = self.spans[index]
        run = self._counted(trie.runs_before, index)
        read = self._counted(trie.reads_before, index)
        anchors = [self._padded(self._deepest(run, i), fill=-1) for i in sources]
        # A target's parent is in the last of these microbatches that holds any of its ancestors.
        read_from = ~trie.rows[read]
        for place, i in enumerate([*sources, index]):
            parents = self._deepest(trie.parents[read], i)
            read_from = np.where(parents < 0, read_from, place * self.capacity + parents)
        outputs = np.flatnonzero(trie.is_output[run])
        return Microbatch(
            tokens=self._padded(trie.tokens[run]),
            positions=self._padded(trie.depths[run]),
            ends=self._padded(self._slots(np.minimum(trie.ends[run], span.stop), index)),
            anchors=_int32(anchors).reshape(-1, self.capacity),
            size=_int32([len(run)]),
            outputs=_int32([outputs[0], outputs[-1] + 1] if len(outputs) else [0, 0]),
            targets=self._padded(trie.tokens[read]),
            read_from=self._padded(read_from),
            reads=_int32([len(read)]),
        )

    def origins(self, index: int) -> Int[np.ndarray, "2 capacity"]:
        run = self._counted(self.trie.runs_before, index)
        return np.stack([self._padded(self.trie.rows[run]), self._padded(self.trie.depths[run])])

    def targets(self, stride: int) -> Int[np.ndarray, "B S"]:
        """Each position's slot among the targets, with microbatches `stride` apart; -1 where this lane has none."""
        places = np.full(len(self.trie.ends) + 1, -1)
        for index in range(len(self.spans)):
            read = self._counted(self.trie.reads_before, index)
            places[read] = index * stride + np.arange(len(read))
        return places[self.trie.paths]

    def tips(self, index: int) -> Int[np.ndarray, " B"]:
        return self._deepest(self.trie.tips, index)

    @functools.cached_property
    def _starts(self) -> Int[np.ndarray, " _"]:
        return np.array([span.start for span in self.spans if span])

    def _counted(self, before: Int[np.ndarray, " N+1"], index: int) -> Int[np.ndarray, " n"]:
        return self.trie.counted(before, self.spans[index])

    def _deepest(self, nodes: np.ndarray, index: int) -> np.ndarray:
        return self._slots(self.trie.deepest(nodes, self.spans[index]), index)

    def _slots(self, nodes: np.ndarray, index: int) -> np.ndarray:
        before = self.trie.runs_before
        return np.where(nodes < 0, -1, before[nodes] - before[self.spans[index].start])

    def _padded(self, values: np.ndarray, fill: int = 0) -> Any:
        return _int32(np.pad(values, (0, self.capacity - len(values)), constant_values=fill))


def _int32(values: Any) -> Any:
    """A host array, for a field that will be sent to the device."""
    return np.asarray(values, np.int32)
