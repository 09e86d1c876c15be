"""Plan a prefix cache's backward pass on the host, and walk it.

Only tokens that lead to a cotangent other than zero take part. Their tree is cut into pieces in depth-first order, and
the pieces are pulled back from the last to the first. A piece reads its ancestors' keys and values from the pool, so
none is run for another's sake, and its own activations too where the pool still has them.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Float, Int, PyTree

from jaxprefix.kernels.blocks import capacity_for, power_of_two
from jaxprefix.kernels.readout import Readout
from jaxprefix.programs import passes
from jaxprefix.programs.boundary import Boundary, with_capacity
from jaxprefix.programs.memory import kept_slots
from jaxprefix.programs.passes import PassOptions
from jaxprefix.programs.plan import Microbatch
from jaxprefix.programs.sizing import BLOCK, Size
from jaxprefix.programs.tree import SHORT
from jaxprefix.programs.trie import Trie
from jaxprefix.sampling import pullback
from jaxprefix.sampling.index import ROOT, Path, SlotIndex
from jaxprefix.sampling.pullback import Piece
from jaxprefix.sampling.route_log import RouteLog
from jaxprefix.sampling.rows import Rows, as_inputs
from jaxprefix.sampling.storage import Storage

__all__ = ["pull_back"]

_LEAST_PATH = 128  # Tokens; one tile of a fused kernel.
_LARGE_PIECE = 3 * BLOCK  # Tokens. On a CPU the products of a weight's gradient are slow over fewer.


def pull_back(
    storage: Storage,
    rows: Rows,
    is_wanted: Bool[np.ndarray, "R S"],
    cotangent: Readout | Float[np.ndarray, "D n"],
    slope: Float[np.ndarray, " E"] | None = None,
) -> PyTree:
    """Turn the cotangent of the `n` wanted tokens, row after row, into a gradient.

    Args:
        cotangent: On the host. It is that of the tokens' readouts, `[Z, n]`, or of the states that predict them.
        slope: The cotangent of the routers' probabilities at every token that each row runs; by default 0.
    """
    model = storage.model
    storage.end_decoding()
    grads = passes.zero_weights(model.params)
    if not is_wanted.any():
        return grads

    lanes = [_Lane(rows, lane, is_wanted, cotangent, storage.route_log, slope) for lane in range(len(storage.indices))]
    cuts = list(_cuts(storage, [lane.trie for lane in lanes]))
    longest = storage.workload.longest if storage.workload else power_of_two(rows.lengths.max())
    # On an accelerator an empty path costs as much as a full one.
    needs_path = storage.is_cpu or len(cuts) > 1
    path_size = max(capacity_for(longest, BLOCK), _LEAST_PATH) if needs_path else _LEAST_PATH
    pending = with_capacity(storage.pool.boundary, path_size * len(lanes))
    room = _room_for_products(storage, pending)

    def arguments(spans: Sequence[range], size: Size) -> tuple:
        piece = _piece(storage, lanes, spans, size, path_size)
        checkpointing = piece.slots is not None or size.slots > room
        pass_options = PassOptions(storage.network.depths, size, checkpointing, short=longest <= SHORT)
        return (
            model.module,
            pass_options,
            model.params,
            model.frozen,
            storage.pool,
            piece,
            storage.conditioning,
            grads,
            pending,
        )

    for size in _sizes_to_come(storage):
        pullback.pull_piece.precompile(*arguments([range(0)] * len(lanes), size))
    for spans, size in reversed(cuts):
        grads, pending = pullback.pull_piece(*arguments(spans, size))
    return grads


def _cuts(storage: Storage, tries: Sequence[Trie]) -> Iterator[tuple[list[range], Size]]:
    """Each piece's nodes in every lane, and its size."""
    starts = [0] * len(tries)
    while any(start < len(trie.ends) for start, trie in zip(starts, tries, strict=True)):
        budget = _budget(storage, max(map(Trie.count_from, tries, starts)))
        spans = [range(start, trie.furthest(start, budget)) for start, trie in zip(starts, tries, strict=True)]
        tokens = max(len(trie.counted(trie.runs_before, span)) for trie, span in zip(tries, spans, strict=True))
        targets = max(len(trie.counted(trie.reads_before, span)) for trie, span in zip(tries, spans, strict=True))
        yield spans, storage.sizing.size(budget, budget if storage.is_cpu else tokens, targets)
        starts = [span.stop for span in spans]


def _budget(storage: Storage, tokens: int) -> int:
    """The most that the next piece takes of `tokens`. A CPU has two sizes, and wastes less than a block in all."""
    budget = storage.sizing.budget(_LARGE_PIECE, longest=0)
    if not storage.is_cpu:
        return budget
    return _LARGE_PIECE if budget >= _LARGE_PIECE and tokens > _LARGE_PIECE - BLOCK else min(budget, BLOCK)


def _sizes_to_come(storage: Storage) -> list[Size]:
    """A size may first be needed long after the other, and a run should not stop to compile then."""
    if not (storage.is_cpu and storage.workload):
        return []
    budgets = {_budget(storage, tokens) for tokens in (1, storage.workload.tokens)}
    return [storage.sizing.size(budget, budget) for budget in budgets] if len(budgets) > 1 else []


def _room_for_products(storage: Storage, pending: Boundary) -> int:
    """The most slots of a piece that can keep their products, beside the pool, its path and that path's cotangents."""
    held = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves((storage.pool, [pending] * 3))) // len(
        storage.indices
    )
    return kept_slots(storage.model, storage.network.depths, storage.budgets.activation_checkpointing, beside=held)


def _piece(storage: Storage, lanes: Sequence["_Lane"], spans: Sequence[range], size: Size, path_size: int) -> Piece:
    """Describe one piece, having run again whatever has been evicted of its path."""
    parts = list(zip(lanes, storage.indices, spans, strict=True))
    paths = [index.claim(lane.inputs_above(span)) for lane, index, span in parts]
    storage.fill([[path] for path in paths])
    pieces = []
    for (lane, index, span), path in zip(parts, paths, strict=True):
        slots = lane.recorded_slots(span, index, path, storage)
        pieces.append(lane.piece(span, path, slots, size, path_size))
        index.release(path)
    return _joined(pieces)


def _joined(pieces: list[Piece]) -> Piece:
    """Lay the lanes' pieces end to end. They run one program, so if any lacks its activations, all recompute theirs."""
    if any(piece.slots is None for piece in pieces):
        pieces = [piece._replace(slots=None) for piece in pieces]
    return jax.tree.map(lambda *parts: np.concatenate(parts, axis=-1), *pieces)


class _Lane:
    """The tree of one lane's tokens that have a cotangent, or lead to one."""

    def __init__(
        self,
        rows: Rows,
        lane: int,
        is_wanted: Bool[np.ndarray, "R S"],
        cotangent: PyTree,
        route_log: RouteLog | None,
        slope: Float[np.ndarray, " E"] | None,
    ) -> None:
        is_own = rows.lanes[np.nonzero(is_wanted)[0]] == lane
        is_wanted = is_wanted & (rows.lanes == lane)[:, None]
        chosen = np.flatnonzero(is_wanted.any(axis=1))
        is_wanted = is_wanted[chosen]
        lengths = np.where(is_wanted, 1 + np.arange(is_wanted.shape[1]), 0).max(axis=1)
        self._records = rows.records[chosen]
        self._kinds = rows.kinds[chosen]
        self._inputs = as_inputs(self._records["id"], self._kinds)
        self.trie = Trie.merge(_told_apart(self._inputs, self._records), lengths, is_wanted)
        nodes = self.trie.paths[is_wanted]

        def by_node(values: Float[np.ndarray, "Z n"]) -> Float[np.ndarray, "Z nodes"]:
            """Rows that share a token share its node, which gets the sum of their cotangents."""
            sums = [np.bincount(nodes, each[is_own], len(self.trie.ends)).astype(np.float32) for each in values]
            return np.array(sums)

        self._cotangent = jax.tree.map(by_node, cotangent)
        self._route_log = route_log
        self._slope = 0 if slope is None else slope
        if route_log:
            self._entries = route_log.find(self._inputs, lengths - 1)
            self._row_counts = np.bincount(self.trie.paths[self._entries >= 0], minlength=len(self.trie.ends))

    def inputs_above(self, span: range) -> Int[np.ndarray, " _"]:
        """The inputs on the path to the first node of `span`."""
        if not span:
            return np.zeros(0, np.int64)
        return self._inputs[self.trie.rows[span.start], : self.trie.depths[span.start]]

    def recorded_slots(self, span: range, index: SlotIndex, path: Path, storage: Storage) -> list[int] | None:
        """The slots of the tokens to run below `path`, if the pool has the activations of them all."""
        if storage.sizes.recording == "nothing":
            return None
        run = self.trie.counted(self.trie.runs_before, span)
        depths = self.trie.depths[run]
        above = [ROOT, *path.tolist()]
        slots = []
        for depth, token in zip(depths.tolist(), self._inputs[self.trie.rows[run], depths].tolist(), strict=True):
            slot = index.child(above[depth], token)
            if slot is None or slot >= storage.sizes.recorded or not index.is_written[slot]:
                return None
            above[depth + 1 :] = [slot]
            slots.append(slot)
        return slots

    def piece(self, span: range, path: Path, slots: list[int] | None, size: Size, path_size: int) -> Piece:
        trie = self.trie
        run = trie.counted(trie.runs_before, span)
        read = trie.counted(trie.reads_before, span)
        targets = self._records[trie.rows[read], trie.depths[read]]

        def padded(values: Any, fill: float = 0, dtype: Any = np.int32, length: int = size.slots) -> Any:
            result = np.full((*np.shape(values)[:-1], length), fill, dtype)
            result[..., : np.shape(values)[-1]] = values
            return result

        for_targets = functools.partial(padded, length=size.targets)

        def place_of(nodes: np.ndarray) -> np.ndarray:
            return trie.runs_before[nodes] - trie.runs_before[span.start]

        # In depth-first order, a node has left the path at the least depth that any node up to it has.
        anchors = np.minimum.accumulate(trie.depths[span.start : span.stop])[run - span.start] - 1
        parents = trie.parents[read]
        batch = Microbatch(
            tokens=padded(self._records["id"][trie.rows[run], trie.depths[run]]),
            positions=padded(trie.depths[run]),
            ends=padded(place_of(np.minimum(trie.ends[run], span.stop))),
            anchors=padded(anchors[None], fill=-1),
            size=padded([len(run)], length=1),
            outputs=padded([0, len(run)], length=2),
            targets=for_targets(targets["id"]),
            read_from=for_targets(np.where(parents < span.start, trie.depths[parents], path_size + place_of(parents))),
            reads=padded([len(read)], length=1),
        )
        routes = None
        of_router = None
        if self._route_log:
            routing = self._route_log.read(padded(self._entries[trie.rows[run], trie.depths[run]], fill=-1))
            routes = routing.routes
            of_router = np.zeros_like(routing.probabilities)
            of_router += np.outer(self._slope, padded(self._row_counts[run]))
        return Piece(
            batch=batch,
            path=padded(path, fill=-1, length=path_size),
            slots=None if slots is None else padded(slots),
            kinds=padded(self._kinds[trie.rows[run]]),
            continued=padded(np.where(trie.ends[run] > span.stop, trie.depths[run], -1), fill=-1),
            temperatures=for_targets(targets["temperature"], fill=1, dtype=np.float32),
            floors=for_targets(targets["floor"], fill=-np.inf, dtype=np.float32),
            cotangent=jax.tree.map(lambda x: for_targets(x[:, read], dtype=np.float32), self._cotangent),
            routes=routes,
            of_router=of_router,  # type: ignore[arg-type]
        )


def _told_apart(inputs: Int[np.ndarray, "R S"], records: np.ndarray) -> Int[np.ndarray, "R S"]:
    """Equal tokens that were drawn from different distributions are different targets, and so different nodes."""
    is_sampled = records["sampled"]
    settings = records["temperature"][is_sampled] + 1j * np.maximum(records["floor"][is_sampled], -1e30)
    distinct = inputs.copy()
    distinct[is_sampled] = as_inputs(inputs[is_sampled][:, None], 1 + np.unique(settings, return_inverse=True)[1])[:, 0]
    return distinct
