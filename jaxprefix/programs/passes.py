"""One microbatch's forward and backward pass on the device."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Bool, Float, Int, PyTree

from jaxprefix.binding import merge_weights
from jaxprefix.compiling import compiled
from jaxprefix.kernels import tree_delta_rule
from jaxprefix.kernels.ancestors import parents_of, tree_taps
from jaxprefix.kernels.attention import ATTENDED, Attended, AttentionSpec, KeysValues
from jaxprefix.kernels.blocks import block_size, map_rows
from jaxprefix.kernels.delta_rule import DeltaInputs, Writes
from jaxprefix.kernels.filters import Filters
from jaxprefix.kernels.head import Head
from jaxprefix.kernels.platform import Platform
from jaxprefix.kernels.products import Arithmetic
from jaxprefix.kernels.readout import Readout, Targets, find_floors, read_out
from jaxprefix.kernels.tree_attention import TreeMask, attend
from jaxprefix.models import Architecture, Conditioning, Decoder, Depths
from jaxprefix.models.layout import PROJECTED, Layout, Recurrent
from jaxprefix.models.routing import UNKNOWN, Routing, split_routing
from jaxprefix.programs.accumulate import add_pullback
from jaxprefix.programs.boundary import Boundary, placed
from jaxprefix.programs.plan import Microbatch
from jaxprefix.programs.pullback import SavedPullback
from jaxprefix.programs.sizing import BLOCK, Size
from jaxprefix.sharding import LANES, as_weights, constrain, lane_count, per_lane, resize_lanes

__all__ = [
    "PassOptions",
    "TreeLayout",
    "backward",
    "forward",
    "masks_of",
    "parents_of_targets",
    "partition_of",
    "read_targets",
    "run",
    "run_tokens",
    "unknown_routes",
    "zero_weights",
]

_BY_LANE = P(LANES)
_STATES = P(None, LANES)
_QUERIES = P(LANES, "tensor")
_KEYS = P("tensor", LANES)


@dataclasses.dataclass(frozen=True)
class PassOptions:
    """All that is static in how a microbatch is run.

    Attributes:
        checkpointing: Recompute a layer's products in the backward pass, in place of keeping them.
        in_blocks: Loop over its filled blocks, in place of one product over all its slots. They are then recomputed.
        filters: Those of the distribution that targets are scored under.
        short: Whether all sequences through it are short.
        reads: Whether it has targets to score.
    """

    depths: Depths
    size: Size
    checkpointing: bool
    in_blocks: bool = False
    filters: Filters = dataclasses.field(default_factory=Filters)
    short: bool = False
    reads: bool = True


class TreeMasks(NamedTuple):
    """What each token of a microbatch sees: one `TreeMask` for each earlier source, and a last for its own keys.

    Attributes:
        span: For each lane, the start and the stop of the slots to compute.
    """

    each: list[TreeMask]
    span: Int[Array, " 2*lanes"]


def masks_of(batch: Microbatch, ends: list[Int[Array, " _"]], platform: Platform, short: bool) -> TreeMasks:
    """Work out, once for all layers, what `batch` sees of the sources that have these `ends`."""

    def lane(anchors: list[Array], ends: list[Array], size: Array) -> TreeMasks:
        slots = jnp.arange(len(ends[-1]))
        pairs = zip([*anchors, jnp.where(slots < size, slots, -1)], ends, strict=True)
        return TreeMasks([TreeMask.of(*pair, platform, short=short) for pair in pairs], jnp.pad(size, (1, 0)))

    return per_lane(lane, _BY_LANE, _BY_LANE)(list(batch.anchors), [*ends, batch.ends], batch.size)


def partition_of(spec: AttentionSpec) -> AttentionSpec:
    """Say how a spec lies on the mesh: its sinks are cut as the queries are, and its window is replicated."""
    return jax.tree.map(lambda x: _QUERIES if jnp.ndim(x) else P(), spec)


@dataclasses.dataclass(frozen=True)
class TreeLayout(Layout):
    """Packed tokens that attend to their ancestors, in earlier microbatches and in their own."""

    module: Decoder
    pass_options: PassOptions
    batch: Microbatch
    boundaries: list[Boundary]
    masks: TreeMasks
    routes: Int[Array, "layers k T"] | None = dataclasses.field(default=None, kw_only=True)

    @property
    def positions(self) -> Int[Array, " T"]:
        return self.batch.positions

    def saved_names(self, is_looped: bool) -> list[str]:
        return super().saved_names(is_looped) if self.pass_options.checkpointing else [ATTENDED, PROJECTED]

    def only_outputs(self, wanted: Bool[Array, ""]) -> Self:
        span = jnp.where(wanted, self.batch.outputs, self.masks.span)
        return dataclasses.replace(self, masks=self.masks._replace(span=span))

    def memory(self, stage: str) -> PyTree:
        return [boundary.keys_values[stage] for boundary in self.boundaries]

    def map(self, function: Callable[..., PyTree], params: PyTree, *inputs: PyTree) -> PyTree:
        def lane(params: PyTree, rows: tuple, span: Array) -> PyTree:
            capacity = len(rows[-1])
            size = block_size(capacity, BLOCK) if self.pass_options.in_blocks else capacity
            return map_rows(function, size, params, rows, span)

        return per_lane(lane, (P(), _BY_LANE, _BY_LANE), _BY_LANE)(as_weights(params), inputs, self.masks.span)

    def attend(
        self, q: Array, k: Array, v: Array, memory: PyTree, spec: AttentionSpec, known: Attended | None = None
    ) -> tuple[Array, KeysValues]:
        def lane(
            q: Array, known: Attended | None, sources: list[KeysValues], masks: TreeMasks, spec: AttentionSpec
        ) -> Array:
            return attend(q, sources, masks.each, masks.span, spec, known)

        own = k.swapaxes(0, 1), v.swapaxes(0, 1)
        by_head = per_lane(lane, (_QUERIES, _QUERIES, _KEYS, _BY_LANE, partition_of(spec)), _QUERIES, heads=k.shape[1])
        return by_head(q, known, [*memory, own], self.masks, spec), own

    def preceding(
        self, x: Array, reach: int, memory: list[Recurrent], arithmetic: Arithmetic
    ) -> tuple[list[Array], Array]:
        def lane(sources: list[Array], masks: list[TreeMask]) -> list[Array]:
            anchors = [mask.anchors for mask in masks]
            parents = [parents_of(mask.ends) for mask in masks]
            return tree_taps([source[0] for source in sources], anchors, parents, reach)

        sources = [*(source.tapped for source in memory), x[None]]
        return per_lane(lane, (P(None, LANES), _BY_LANE), _BY_LANE)(sources, self.masks.each), x[None]

    def recur(self, inputs: DeltaInputs, memory: list[Recurrent], arithmetic: Arithmetic) -> tuple[Array, Writes]:
        def lane(inputs: DeltaInputs, sources: list[Writes], masks: list[TreeMask]) -> tuple[Array, Writes]:
            *earlier, own = [tree_delta_rule.Forest.of(mask.ends) for mask in masks]
            anchors = [mask.anchors for mask in masks[:-1]]
            inherited = tree_delta_rule.read_sources(inputs, sources, earlier, anchors, arithmetic.platform)
            return tree_delta_rule.recur(inputs, own, inherited, arithmetic.platform)

        by_head = per_lane(lane, (_QUERIES, _KEYS, _BY_LANE), (_QUERIES, _KEYS), heads=inputs.keys.shape[1])
        return by_head(inputs, [source.writes for source in memory], self.masks.each)


def run(
    layout: TreeLayout, weights: PyTree, conditioning: Conditioning, targets: Targets
) -> tuple[Boundary, Readout | None, Routing | None]:
    """Run a microbatch and score its targets. This is the function that is differentiated."""
    options = layout.pass_options
    boundary, routing = run_tokens(layout, weights, conditioning)
    if not options.reads:
        return boundary, None, routing
    parents = parents_of_targets(layout, boundary)
    counts = layout.batch.reads
    readout, _ = read_targets(layout.module, options.depths, options.filters, weights, parents, targets, counts)
    return boundary, readout, routing


def run_tokens(layout: TreeLayout, weights: PyTree, conditioning: Conditioning) -> tuple[Boundary, Routing | None]:
    """Run a microbatch's tokens through the model."""
    tokens = constrain(layout.batch.tokens, LANES)
    states, kept = layout.module.states(weights, tokens, layout, layout.pass_options.depths, conditioning)
    keys_values, routing = split_routing(kept, layout.routes)
    return placed(Boundary(keys_values, states)), routing


def parents_of_targets(layout: TreeLayout, own: Boundary) -> Float[Array, "Z T D"]:
    """The state that predicts each target. It may belong to the microbatch's `own` tokens, or to a source's."""

    def in_lane(states: list[Array], read_from: Array) -> Float[Array, "Z T D"]:
        return jnp.concatenate(states, axis=1)[:, read_from]

    states = [each.states for each in (*layout.boundaries, own)]
    return per_lane(in_lane, (_STATES, _BY_LANE), _STATES)(states, layout.batch.read_from)


def read_targets(
    module: Decoder,
    depths: Depths,
    filters: Filters,
    weights: PyTree,
    parents: Float[Array, "Z T D"],
    targets: Targets,
    counts: Int[Array, " lanes"],
) -> tuple[Readout, Float[Array, " T"] | None]:
    """Score each lane's first `counts` of `targets` from their parents' states. Also give the floors that were used."""
    arithmetic = module.arch.arithmetic

    def lane(head: Head, parents: Array, targets: Targets, counts: Array) -> tuple[Readout, Array | None]:
        read = len(parents)
        if filters:
            floors = find_floors(parents[-1], head, targets.temperatures[0], counts[0], filters, arithmetic)
            targets = targets._replace(floors=floors)
        # With each target's depths side by side, the rows to read are again the first ones.
        rows = parents.swapaxes(0, 1).reshape(-1, parents.shape[-1])
        readout = read_out(rows, head, _at_each_depth(targets, read), counts[0] * read, arithmetic)
        return jax.tree.map(lambda x: x.reshape(-1, read).T, readout), targets.floors

    by_lane = per_lane(lane, (P(), _STATES, _BY_LANE, _BY_LANE), (_STATES, _BY_LANE))
    readout, floors = by_lane(module.head(weights), parents, targets, counts)
    exits = module.exit_distribution(weights, parents) if depths.all_depths else None
    return readout._replace(exit_distribution=exits), floors


def _at_each_depth(targets: Targets, depths: int) -> Targets:
    """Tokens are drawn from the last depth, so only that one is filtered."""
    repeated = jax.tree.map(lambda x: x.repeat(depths), targets)
    if targets.floors is None:
        return repeated
    is_last = jnp.arange(len(repeated.floors)) % depths == depths - 1
    return repeated._replace(floors=jnp.where(is_last, repeated.floors, -jnp.inf))


@compiled(static=["module", "pass_options"], gives="activations")
def forward(
    module: Decoder,
    pass_options: PassOptions,
    params: PyTree,
    frozen: PyTree,
    boundaries: list[Boundary],
    ends: list[Int[Array, " _"]],
    batch: Microbatch,
    conditioning: Conditioning,
    temperature: Float[Array, ""],
    routes: Int[Array, "layers k T"] | None = None,
) -> tuple[Boundary, Readout | None, Routing | None, SavedPullback]:
    """Run `batch` below the microbatches that have these `boundaries` and `ends`.

    Only `pass_options.size` of its slots are computed. The results are padded to its capacity again, so that what
    reads them is compiled for one shape. A model with experts takes the `routes` that are known.
    """
    capacity = len(batch.tokens) // lane_count()
    batch = _trimmed(batch, pass_options.size)
    conditioning = conditioning.resized(pass_options.size.slots)
    routes = None if routes is None else resize_lanes(routes, pass_options.size.slots)
    masks = masks_of(batch, ends, module.arch.platform, pass_options.short)
    targets = Targets(batch.targets, jnp.full(len(batch.targets), temperature))

    def differentiated(params: PyTree, boundaries: list[Boundary]) -> tuple[tuple, Routing | None]:
        layout = TreeLayout(module, pass_options, batch, boundaries, masks, routes=routes)
        boundary, readout, routing = run(layout, merge_weights(params, frozen), conditioning, targets)
        boundary = placed(jax.tree.map(lambda x: resize_lanes(x, capacity, axis=-2), boundary))
        readout, routing = jax.tree.map(lambda x: resize_lanes(x, capacity), (readout, routing))
        return (boundary, readout, routing and routing.probabilities), routing

    outputs, pullback, routing = jax.vjp(differentiated, params, boundaries, has_aux=True)
    boundary, readout, _ = outputs
    if routing:
        routing = routing._replace(routes=constrain(routing.routes, None, None, LANES))
    return (
        boundary,
        readout,
        routing,
        SavedPullback.strip(pullback, (params, frozen, boundaries), outputs, pass_options),
    )


@compiled(static=["arch", "slots"], gives="activations")
def unknown_routes(arch: Architecture, slots: int) -> Int[Array, "layers k slots"]:
    """Make routes that leave every choice to the routers, and that lie on the mesh as those from `forward` do."""
    assert arch.router
    routes = jnp.full((arch.num_hidden_layers, arch.router.per_token, slots), UNKNOWN, jnp.int16)
    return constrain(routes, None, None, LANES)


def _trimmed(batch: Microbatch, size: Size) -> Microbatch:
    for_tokens = {
        name: resize_lanes(getattr(batch, name), size.slots) for name in ("tokens", "positions", "ends", "anchors")
    }
    for_targets = {name: resize_lanes(getattr(batch, name), size.targets) for name in ("targets", "read_from")}
    return batch._replace(**for_tokens, **for_targets)


@compiled(donated=["sums"], gives=("gradient", "activations"))
def backward(
    pullback: SavedPullback,
    inputs: tuple[PyTree, PyTree, list[Boundary]],
    boundary: Boundary | None,
    readout: Readout | None,
    probabilities: Float[Array, "E T"] | None,
    sums: tuple[PyTree, list[Boundary]],
) -> tuple[PyTree, list[Boundary]]:
    """Add one microbatch's share to `sums`, the gradients of the parameters and of its sources' boundaries.

    `boundary`, `readout` and the routers' `probabilities` are the cotangents of its outputs, or None for zeros.
    """
    no_boundary, no_readout, no_probabilities = pullback.zero_cotangents()
    if probabilities is None:
        probabilities = no_probabilities
    cotangents = boundary or no_boundary, readout or no_readout, probabilities
    return add_pullback(pullback.restore(inputs), cotangents, sums)


@compiled(gives="gradient")
def zero_weights(params: PyTree) -> PyTree:
    return as_weights(jax.tree.map(jnp.zeros_like, params))
