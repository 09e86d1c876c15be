"""One microbatch's forward and backward pass on the device."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from jaxprefix.binding import merge_weights
from jaxprefix.models import Decoder, Depths, Latent
from jaxprefix.programs.attention import KeysValues, Reach, attend
from jaxprefix.programs.blocks import block_size, map_rows
from jaxprefix.programs.plan import BLOCK, Microbatch
from jaxprefix.programs.pullback import SavedPullback
from jaxprefix.programs.readout import Readout, read_out

__all__ = ["Boundary", "backward", "forward"]


class Boundary(NamedTuple):
    """What descendants read from a microbatch; also the shape of the cotangent that they send back.

    Attributes:
        keys_values: For each stage of the model, those of every visit to a layer.
        states: Those of each depth that is read out.
    """

    keys_values: dict[str, tuple[Float[Array, "*visits G T d"], Float[Array, "*visits G T d"]]]
    states: Float[Array, "Z T D"]


@dataclasses.dataclass(frozen=True)
class _TreeLayout:
    """Packed tokens that attend to their ancestors, in earlier microbatches and in their own."""

    positions: Int[Array, " T"]
    boundaries: list[Boundary]
    reaches: list[Reach]
    size: Int[Array, ""]

    def memory(self, stage: str) -> list[KeysValues]:
        return [boundary.keys_values[stage] for boundary in self.boundaries]

    def map(self, function: Callable[..., PyTree], params: PyTree, *inputs: Array) -> PyTree:
        return map_rows(function, block_size(len(self.positions), BLOCK), params, inputs, self.size)

    def attend(self, q: Array, k: Array, v: Array, memory: list[KeysValues]) -> tuple[Array, KeysValues]:
        own = k.swapaxes(0, 1), v.swapaxes(0, 1)
        return attend(q, [*memory, own], self.reaches, self.size), own


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def forward(
    module: Decoder,
    depths: Depths,
    short: bool,
    params: PyTree,
    frozen: PyTree,
    boundaries: list[Boundary],
    sources: list[Microbatch],
    batch: Microbatch,
    latent: Latent,
    temperature: Float[Array, ""],
) -> tuple[Boundary, Readout, SavedPullback]:
    """Run `batch` below `sources`: the whole enclosing program, then the microbatches that its plan names."""
    batch = _graft(batch, sources[: len(sources) - len(batch.anchors)])
    slots = jnp.arange(len(batch.tokens))
    anchors = [*batch.anchors, jnp.where(slots < batch.size, slots, -1)]
    reaches = [
        Reach.of(rows, source.ends, short=short) for rows, source in zip(anchors, [*sources, batch], strict=True)
    ]

    def run(params: PyTree, boundaries: list[Boundary]) -> tuple[Boundary, Readout]:
        weights, layout = merge_weights(params, frozen), _TreeLayout(batch.positions, boundaries, reaches, batch.size)
        states, keys_values = module.states(weights, batch.tokens, layout, depths, latent)
        parents = jnp.concatenate([*(source.states for source in boundaries), states], axis=1)[:, batch.read_from]
        # With each target's depths side by side, the rows to read are again the first ones.
        rows, count = parents.swapaxes(0, 1).reshape(-1, parents.shape[-1]) / temperature, len(parents)
        readout = read_out(rows, module.head(weights), batch.targets.repeat(count), batch.reads * count)
        readout = jax.tree.map(lambda x: x.reshape(-1, count).T, readout)
        exits = module.exit_distribution(weights, parents) if depths.all_depths else None
        return Boundary(keys_values, states), readout._replace(exit_distribution=exits)

    (boundary, readout), pullback = jax.vjp(run, params, boundaries)
    return boundary, readout, SavedPullback.strip(pullback, (params, frozen, boundaries))


@functools.partial(jax.jit, donate_argnames="sums")
def backward(
    pullback: SavedPullback,
    inputs: tuple[PyTree, PyTree, list[Boundary]],
    cotangents: tuple[Boundary, Readout],
    sums: tuple[PyTree, list[Boundary]],
) -> tuple[PyTree, list[Boundary]]:
    """Add one microbatch's share to `sums`, the gradients of the parameters and of its sources' boundaries."""
    # Through references each layer adds in place; a returned gradient would be a second copy of the whole model.
    # jax 0.10 transposes a scan wrongly if, among its constants or among its inputs, one that is not a reference comes
    # before one that is. So a model carries its activations through a scan, or lists them after weights and memory.
    references = jax.tree.map(jax.new_ref, sums)
    pullback.restore(inputs).with_refs(*references)(cotangents)
    return jax.tree.map(jax.freeze, references)


def _graft(batch: Microbatch, trunk: Sequence[Microbatch]) -> Microbatch:
    """Hang a tree that was planned alone below `trunk`, the microbatches of a single sequence."""
    if not trunk:
        return batch
    filled = jnp.arange(len(batch.tokens)) < batch.size
    own_start = sum(len(part.tokens) for part in trunk)
    tip = own_start - len(trunk[-1].tokens) + trunk[-1].size - 1
    return batch._replace(
        positions=batch.positions + sum(part.size for part in trunk),
        anchors=jnp.stack([*(jnp.where(filled, part.size - 1, -1) for part in trunk), *batch.anchors]),
        read_from=jnp.where(batch.read_from < 0, tip, own_start + batch.read_from),
    )
