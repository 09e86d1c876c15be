"""One microbatch's forward and backward pass on the device."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Bool, Float, Int, PyTree

from jaxprefix.binding import merge_weights
from jaxprefix.models import Decoder, Depths, Latent
from jaxprefix.programs import fused
from jaxprefix.programs.attention import KeysValues, Reach, attend
from jaxprefix.programs.blocks import block_size, map_rows
from jaxprefix.programs.plan import BLOCK, Microbatch
from jaxprefix.programs.pullback import SavedPullback
from jaxprefix.programs.readout import Readout, read_out
from jaxprefix.sharding import LANES, as_weights, constrain, per_lane

__all__ = ["Boundary", "Method", "backward", "forward", "zero_boundary", "zero_weights"]

_BY_LANE, _STATES = P(LANES), P(None, LANES)
_QUERIES, _KEYS = P(LANES, "tensor"), P("tensor", LANES)


@dataclasses.dataclass(frozen=True)
class Method:
    """All that is static in how a microbatch is run.

    Attributes:
        checkpointing: Recompute a layer's products in the backward pass, in place of keeping them.
        platform: "cpu", "gpu" or "tpu".
        short: Whether all sequences through it are short.
        reads: Whether it has targets to score.
    """

    depths: Depths
    checkpointing: bool
    platform: str
    short: bool = False
    reads: bool = True

    @property
    def in_blocks(self) -> bool:
        """Whether to loop over the filled blocks. An accelerator is better served by one product, padding and all."""
        return self.checkpointing and self.platform == "cpu"


class Boundary(NamedTuple):
    """What descendants read from a microbatch; also the shape of the cotangent that they send back.

    Attributes:
        keys_values: For each stage of the model, those of every visit to a layer.
        states: Those of each depth that is read out. Only the slots in `Microbatch.outputs` are meaningful.
    """

    keys_values: dict[str, tuple[Float[Array, "*visits G T d"], Float[Array, "*visits G T d"]]]
    states: Float[Array, "Z T D"]


@dataclasses.dataclass(frozen=True)
class _TreeLayout:
    """Packed tokens that attend to their ancestors, in earlier microbatches and in their own.

    Attributes:
        span: For each lane, the start and the stop of the slots to compute.
    """

    method: Method
    batch: Microbatch
    boundaries: list[Boundary]
    reaches: list[Reach]
    span: Int[Array, " 2*lanes"]

    @property
    def positions(self) -> Int[Array, " T"]:
        return self.batch.positions

    @property
    def checkpointing(self) -> bool:
        return self.method.checkpointing

    def only_outputs(self, wanted: Bool[Array, ""]) -> Self:
        return dataclasses.replace(self, span=jnp.where(wanted, self.batch.outputs, self.span))

    def memory(self, stage: str) -> list[KeysValues]:
        return [boundary.keys_values[stage] for boundary in self.boundaries]

    def map(self, function: Callable[..., PyTree], params: PyTree, *inputs: Array) -> PyTree:
        def lane(params: PyTree, rows: tuple[Array, ...], span: Array) -> PyTree:
            size = block_size(len(rows[0]), BLOCK) if self.method.in_blocks else len(rows[0])
            return map_rows(function, size, params, rows, span)

        return per_lane(lane, (P(), _BY_LANE, _BY_LANE), _BY_LANE)(as_weights(params), inputs, self.span)

    def attend(self, q: Array, k: Array, v: Array, memory: list[KeysValues], bf16: bool) -> tuple[Array, KeysValues]:
        def lane(q: Array, sources: list[KeysValues], reaches: list[Reach], span: Array) -> Array:
            if kernel := fused.kernel_for(self.method.platform, q, sources, bf16):
                return fused.attend(kernel, q, sources, reaches)
            return attend(q, sources, reaches, span, bf16)

        own = k.swapaxes(0, 1), v.swapaxes(0, 1)
        by_head = per_lane(lane, (_QUERIES, _KEYS, _BY_LANE, _BY_LANE), _QUERIES, heads=k.shape[1])
        return by_head(q, [*memory, own], self.reaches, self.span), own


@functools.partial(jax.jit, static_argnums=(0, 1))
def forward(
    module: Decoder,
    method: Method,
    params: PyTree,
    frozen: PyTree,
    boundaries: list[Boundary],
    ends: list[Int[Array, " _"]],
    batch: Microbatch,
    latent: Latent,
    temperature: Float[Array, ""],
) -> tuple[Boundary, Readout | None, SavedPullback]:
    """Run `batch` below the microbatches that have these `boundaries` and `ends`."""

    def reach(anchors: list[Array], ends: list[Array], size: Array) -> tuple[list[Reach], Array]:
        slots = jnp.arange(len(ends[-1]))
        pairs = zip([*anchors, jnp.where(slots < size, slots, -1)], ends, strict=True)
        return [Reach.of(*pair, short=method.short) for pair in pairs], jnp.pad(size, (1, 0))

    def read(head: Array, states: list[Array], read_from: Array, targets: Array, reads: Array) -> tuple[Readout, Array]:
        parents = jnp.concatenate(states, axis=1)[:, read_from]
        # With each target's depths side by side, the rows to read are again the first ones.
        rows, depths = parents.swapaxes(0, 1).reshape(-1, parents.shape[-1]) / temperature, len(parents)
        readout = read_out(rows, head, targets.repeat(depths), reads[0] * depths, module.arch.bf16)
        return jax.tree.map(lambda x: x.reshape(-1, depths).T, readout), parents

    reaches, span = per_lane(reach, _BY_LANE, _BY_LANE)(list(batch.anchors), [*ends, batch.ends], batch.size)

    def run(params: PyTree, boundaries: list[Boundary]) -> tuple[Boundary, Readout | None]:
        weights, layout = merge_weights(params, frozen), _TreeLayout(method, batch, boundaries, reaches, span)
        states, keys_values = module.states(weights, constrain(batch.tokens, LANES), layout, method.depths, latent)
        boundary = _placed(Boundary(keys_values, states))
        if not method.reads:
            return boundary, None
        readout, parents = per_lane(read, (P(), _STATES, _BY_LANE, _BY_LANE, _BY_LANE), _STATES)(
            module.head(weights),
            [each.states for each in (*boundaries, boundary)],
            batch.read_from,
            batch.targets,
            batch.reads,
        )
        exits = module.exit_distribution(weights, parents) if method.depths.all_depths else None
        return boundary, readout._replace(exit_distribution=exits)

    outputs, pullback = jax.vjp(run, params, boundaries)
    return *outputs, SavedPullback.strip(pullback, (params, frozen, boundaries), outputs)


@functools.partial(jax.jit, donate_argnames="sums")
def backward(
    pullback: SavedPullback,
    inputs: tuple[PyTree, PyTree, list[Boundary]],
    boundary: Boundary | None,
    readout: Readout | None,
    sums: tuple[PyTree, list[Boundary]],
) -> tuple[PyTree, list[Boundary]]:
    """Add one microbatch's share to `sums`, the gradients of the parameters and of its sources' boundaries.

    `boundary` and `readout` are the cotangents of its outputs, or None for zeros.
    """
    no_boundary, no_readout = pullback.zero_cotangents()
    # Through references each layer adds in place; a returned gradient would be a second copy of the whole model.
    # jax 0.10 transposes a scan wrongly if, among its constants or among its inputs, one that is not a reference comes
    # before one that is. So a model carries its activations through a scan, or lists them after weights and memory.
    references = jax.tree.map(jax.new_ref, sums)
    pullback.restore(inputs).with_refs(*references)((boundary or no_boundary, readout or no_readout))
    grads, boundaries = jax.tree.map(jax.freeze, references)
    return as_weights(grads), list(map(_placed, boundaries))


@jax.jit
def zero_weights(params: PyTree) -> PyTree:
    return as_weights(jax.tree.map(jnp.zeros_like, params))


@jax.jit
def zero_boundary(boundary: Boundary) -> Boundary:
    return _placed(jax.tree.map(jnp.zeros_like, boundary))


def _placed(boundary: Boundary) -> Boundary:
    """Keep each lane's tokens on its own devices."""
    keys_values = jax.tree.map(lambda x: constrain(x, *[None] * (x.ndim - 3), *_KEYS), boundary.keys_values)
    return Boundary(keys_values, constrain(boundary.states, *_STATES))
