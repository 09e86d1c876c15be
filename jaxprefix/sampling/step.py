"""The prefix cache's passes on the device: run new tokens against the pool, store them, and draw the next ones."""

import dataclasses
import functools
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, PyTree

from jaxprefix.compiling import compiled
from jaxprefix.kernels import cached_attention, cached_delta_rule, fused
from jaxprefix.kernels.attention import Attended, AttentionSpec, with_sinks
from jaxprefix.kernels.blocks import power_of_two
from jaxprefix.kernels.delta_rule import DeltaInputs, Writes
from jaxprefix.kernels.filters import Filters, floor_of
from jaxprefix.kernels.head import logits_of
from jaxprefix.kernels.products import Arithmetic, Prepared, narrowed
from jaxprefix.kernels.readout import Targets
from jaxprefix.models import Conditioning, Decoder, Depths
from jaxprefix.models.layers import BRANCH_OUTPUTS
from jaxprefix.models.layout import Layout, Products, Recurrent
from jaxprefix.models.routing import Routing, split_routing
from jaxprefix.programs.boundary import Boundary, take
from jaxprefix.programs.passes import partition_of, read_targets
from jaxprefix.sampling.batches import Batch
from jaxprefix.sampling.pool import NORMALISER, OUTPUT, Pool, Recording, Visit
from jaxprefix.sampling.taps import Taps
from jaxprefix.sampling.tokens import as_temperature, draw
from jaxprefix.sharding import LANES, constrain, lane_count, per_lane

__all__ = ["Draws", "Network", "Sampler", "fill", "pool_shapes", "read", "step"]

_LEAST_ROWS = 512  # Up to this many rows, a turn with more of them than the last compiles nothing.
# XLA would join the matrices that multiply the same rows, and would copy them at every step to do so.
_STEP_OPTIONS = {"xla_gpu_dot_merger_threshold_mb": 0}


@dataclasses.dataclass(frozen=True)
class Network:
    """All that is static in a pass."""

    module: Decoder
    depths: Depths
    recording: Recording


class Sampler(struct.PyTreeNode):
    """How the tokens of one turn are drawn.

    Attributes:
        temperature: 0 takes the likeliest token, which is then scored at `fallback`, with no filter.
        rows: At least the number of rows.
    """

    key: PRNGKeyArray
    temperature: Float[Array, ""]
    fallback: Float[Array, ""]
    filters: Filters = struct.field(pytree_node=False)
    rows: int = struct.field(pytree_node=False)

    @classmethod
    def of(cls, key: PRNGKeyArray, temperature: ArrayLike, filters: Filters, rows: int, fallback: float = 1) -> Self:
        rows = power_of_two(max(rows, _LEAST_ROWS))
        return cls(key, as_temperature(temperature), as_temperature(fallback), filters, rows)

    def uniform(self, step: Int[Array, ""], rows: Int[Array, " n"]) -> Float[Array, " n"]:
        """A row's random number depends on the key, its number and its step, and on nothing else."""
        return jax.random.uniform(jax.random.fold_in(self.key, step), (self.rows,))[rows]


class Draws(NamedTuple):
    """The tokens to draw: for each of `B` distinct prefixes, one for each of up to `n` rows that have it.

    Attributes:
        slots: Where the prefix ends.
        steps: How many tokens its rows have drawn in this turn.
    """

    slots: Int[Array, " B"]
    steps: Int[Array, " B"]
    rows: Int[Array, "B n"]


class _Kept(NamedTuple):
    state: PyTree[Array]
    activations: dict[str, Float[Array, "T _"]]


@dataclasses.dataclass(frozen=True)
class _CachedLayout(Layout):
    """New tokens that attend to each other and to a pool, which they only read. With no pool, only shapes are right."""

    batch: Batch
    pool: Pool | None
    recording: Recording
    routes: Int[Array, "layers k T"] | None = None

    @property
    def positions(self) -> Int[Array, " T"]:
        return self.batch.positions

    def memory(self, stage: str) -> Visit | None:
        return self.pool.visits(stage) if self.pool else None

    def attend(self, q: Array, k: Array, v: Array, memory: Visit, spec: AttentionSpec) -> tuple[Array, _Kept]:
        attended = self._attended(q, k, v, memory, spec)
        output = with_sinks(attended, spec.sinks)
        state = narrowed(k.swapaxes(0, 1), spec.arithmetic), narrowed(v.swapaxes(0, 1), spec.arithmetic)
        # A fused kernel gives no normaliser, and its backward pass runs it again.
        if self.recording == "nothing" or fused.kernel_for(spec, q.shape[-1]):
            return output, _Kept(state, {})
        activations = {OUTPUT: attended.output.reshape(len(q), -1), NORMALISER: attended.normaliser[..., 0]}
        return output, _Kept(state, activations)

    def preceding(self, x: Array, reach: int, memory: Visit, arithmetic: Arithmetic) -> tuple[list[Array], Array]:
        tapped = narrowed(x[None], arithmetic)
        if self.pool is None or not reach:
            return [x] * reach, tapped
        stored = self.pool.boundary.keys_values[memory.stage].tapped
        by_visit = stored.reshape(-1, *stored.shape[-2:])
        lane = functools.partial(Taps.read, reach=reach)
        in_lanes = per_lane(lane, (P(LANES), P(LANES), P(None, LANES), P()), P(LANES))
        return in_lanes(self.batch.taps, x, by_visit, memory.number), tapped

    def recur(self, inputs: DeltaInputs, memory: Visit, arithmetic: Arithmetic) -> tuple[Array, Writes]:
        outputs, writes = self._recurred(inputs, memory, arithmetic)
        return outputs, jax.tree.map(lambda x: narrowed(x, arithmetic), writes)

    def records(self, name: str) -> bool:
        return self.recording == "products" or (self.recording == "stream" and name in BRANCH_OUTPUTS)

    def keep(self, state: _Kept | Recurrent, products: Products) -> _Kept:
        if isinstance(state, Recurrent):
            return _Kept(state, products)
        return state._replace(activations=state.activations | products)

    def _attended(self, q: Array, k: Array, v: Array, visit: Visit, spec: AttentionSpec) -> Attended:
        if self.pool is None:
            return Attended(q, q[..., :1])
        stored = tuple(x.reshape(-1, *x.shape[-3:]) for x in self.pool.boundary.keys_values[visit.stage])
        by_head = P(LANES, "tensor")
        specs = by_head, by_head, by_head, P(None, "tensor", LANES), P(), P(LANES), partition_of(spec)
        in_lanes = per_lane(cached_attention.attend, specs, by_head, heads=k.shape[1])
        return in_lanes(q, k, v, stored, visit.number, self.batch.tables, spec)

    def _recurred(self, inputs: DeltaInputs, visit: Visit, arithmetic: Arithmetic) -> tuple[Array, Writes]:
        if self.pool is None:
            return inputs.values, Writes.of(inputs, inputs.values)
        assert self.batch.resumption
        states, trails, owners = self.batch.resumption
        kept = self.pool.boundary.keys_values[visit.stage].writes, states[visit.stage]
        writes, snapshots = jax.tree.map(lambda x: x.reshape(-1, *x.shape[-3:]), kept)
        by_head = P(LANES, "tensor")
        stored = P(None, "tensor", LANES)
        specs = by_head, stored, stored, P(), P(LANES), P(LANES), P(LANES)
        lane = functools.partial(cached_delta_rule.recur, platform=arithmetic.platform)
        in_lanes = per_lane(lane, specs, (by_head, P("tensor", LANES)), heads=inputs.keys.shape[1])
        return in_lanes(inputs, writes, snapshots, visit.number, trails, owners, self.batch.tables.own_ends)


def _run(
    network: Network, weights: PyTree, pool: Pool | None, batch: Batch, conditioning: Conditioning
) -> tuple[Pool, Routing | None]:
    """What the model leaves of `batch`, as a pool with a slot for each of its tokens, and their routing."""
    layout = _CachedLayout(batch, pool, network.recording, batch.routes)
    tokens = constrain(batch.tokens, LANES)
    states, kept = network.module.states(weights, tokens, layout, network.depths, conditioning.at(batch.kinds))
    kept, routing = split_routing(kept, batch.routes)
    keys_values = {stage: each and each.state for stage, each in kept.items()}
    activations: dict = {stage: each.activations if each else {} for stage, each in kept.items()}
    return Pool(Boundary(keys_values, states), activations), routing


def _with_batch(
    network: Network, weights: PyTree, pool: Pool, batch: Batch, conditioning: Conditioning
) -> tuple[Pool, Routing | None]:
    new, routing = _run(network, weights, pool, batch, conditioning)
    # Unless the writes wait for the last layer's reads, a GPU's compiler copies the pool to keep them apart.
    slots, states = lax.optimization_barrier((batch.slots, new.boundary.states))
    if jax.process_count() > 1:
        routing = constrain(routing)  # Each process must be sent all of it.
    return pool.written(slots, new._replace(boundary=new.boundary._replace(states=states))), routing


@compiled(static=["network"])
def _one_token(network: Network, weights: PyTree, conditioning: Conditioning) -> Pool:
    zeros = jnp.zeros(lane_count(), jnp.int32)
    batch = Batch(zeros, zeros, zeros, zeros, None)  # type: ignore[arg-type]
    pool, _ = _run(network, weights, None, batch, conditioning)
    return pool


def pool_shapes(network: Network, weights: PyTree, conditioning: Conditioning) -> Pool:
    """The shapes of a pool with one slot in each lane. The model itself says what it keeps, by being traced."""
    shapes = _one_token.eval_shape(network, weights, conditioning)
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), shapes)


@compiled(static=["network"], donated=["pool"], gives=("prefix cache", "other"))
def fill(
    network: Network, weights: PyTree, pool: Pool, batch: Batch, conditioning: Conditioning
) -> tuple[Pool, Routing | None]:
    """Run tokens that are given, such as a prompt's, and store them."""
    return _with_batch(network, weights, pool, batch, conditioning)


@compiled(static=["network"], donated=["pool"], gives=("prefix cache", "other", "other"), options=_STEP_OPTIONS)
def step(
    network: Network,
    weights: PyTree,
    pool: Pool,
    batch: Batch,
    conditioning: Conditioning,
    draws: Draws,
    sampler: Sampler,
) -> tuple[Pool, dict[str, Array], Routing | None]:
    """Run and store the rows' last tokens, and draw their next ones.

    Returns:
        The pool, for each of `draws.rows` the fields of `record_type`, and the routing of `batch`.
    """
    if not isinstance(network.module.head(weights).matrix, Prepared):
        weights = network.module.for_decoding(weights)
    pool, routing = _with_batch(network, weights, pool, batch, conditioning)
    states = take(pool.boundary.states, draws.slots)
    return pool, _for_the_host(_drawn(network, weights, states, draws, sampler)), routing


@compiled(static=["network", "filters"])
def read(
    network: Network,
    filters: Filters,
    weights: PyTree,
    states: Float[Array, "Z slots D"],
    slots: Int[Array, " T"],
    targets: Targets,
    counts: Int[Array, " lanes"],
) -> dict[str, Array]:
    """Score `targets`, which follow the stored tokens of `slots`, and give the fields of `record_type` that result."""
    parents = take(states, slots)
    readout, floors = read_targets(network.module, network.depths, filters, weights, parents, targets, counts)
    fields = {name: x.T for name, x in readout._asdict().items() if x is not None}
    return _for_the_host(fields | {"floor": jnp.full(len(slots), -jnp.inf) if floors is None else floors})


def _for_the_host(fields: dict[str, Array]) -> dict[str, Array]:
    """One process reads each lane's results where they lie. Several must each be sent them all."""
    return constrain(fields) if jax.process_count() > 1 else constrain(fields, LANES)


def _drawn(
    network: Network, weights: PyTree, states: Float[Array, "Z B D"], draws: Draws, sampler: Sampler
) -> dict[str, Array]:
    """Draw from the last depth, and score the tokens at every depth that is read out."""
    module = network.module
    is_greedy = sampler.temperature == 0
    temperature = jnp.where(is_greedy, sampler.fallback, sampler.temperature)
    logits = logits_of(states, module.head(weights), temperature, module.arch.arithmetic)
    shifted = logits - logits.max(axis=-1, keepdims=True)
    odds = jnp.exp(shifted)
    totals = odds.sum(axis=-1)
    entropy = jnp.log(totals) - (odds * shifted).sum(axis=-1) / totals

    last_odds = odds[-1]
    floors = jnp.full(len(draws.slots), -jnp.inf)
    if sampler.filters:
        kept = sampler.filters.kept(logits[-1]) | is_greedy
        last_odds = jnp.where(kept, last_odds, 0)
        totals = totals.at[-1].set(last_odds.sum(axis=-1))
        floors = floor_of(logits[-1], kept)
    tokens = draw(last_odds, shifted[-1] == 0, jax.vmap(sampler.uniform)(draws.steps, draws.rows), is_greedy)
    margins = jnp.take_along_axis(shifted, tokens[None], axis=-1)
    exits = module.exit_distribution(weights, states) if network.depths.all_depths else None

    def depth_last(x: Float[Array, "Z B #n"]) -> Float[Array, "B n Z"]:
        return jnp.moveaxis(jnp.broadcast_to(x, margins.shape), 0, -1)

    return {
        "id": tokens,
        "temperature": jnp.broadcast_to(temperature, tokens.shape),
        "floor": jnp.broadcast_to(floors[:, None], tokens.shape),
        "logprobs": depth_last(margins - jnp.log(totals)[..., None]),
        "entropy": depth_last(entropy[..., None]),
        "accuracy": depth_last((margins == 0).astype(jnp.float32)),
    } | ({} if exits is None else {"exit_distribution": depth_last(exits[..., None])})
