"""The device memory of a prefix cache: a slot for each token, which holds what the model left of it."""

import math
from typing import Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int, PyTree

from jaxprefix.compiling import compiled
from jaxprefix.programs.boundary import Boundary, placed, put
from jaxprefix.sharding import LANES, constrain, resize_lanes

__all__ = ["NORMALISER", "OUTPUT", "Pool", "Recording", "Visit", "bytes_per_token", "resized"]

Recording = Literal["nothing", "stream", "products"]
"""Which activations are stored for the backward pass.

With "stream", those that give every layer's input and its attention's output, so the backward pass recomputes each
layer once. With "products", every linear map's output too, so it repeats no product at all.
"""

OUTPUT = "attention_output"
NORMALISER = "attention_normaliser"


class Visit(struct.PyTreeNode):
    """Names the visits to the layers of one stage of the model. Scanning over it leaves one visit's `number`."""

    stage: str = struct.field(pytree_node=False)
    number: Int[Array, "*visits"]


class Pool(NamedTuple):
    """Every array has its slots on the second to last axis, lane after lane. Nothing here looks into a layer's state.

    Attributes:
        activations: For each stage, arrays of `[*visits, slots, width]` by name. They may have fewer slots than
            `boundary`, and then only a lane's first slots have any.
    """

    boundary: Boundary
    activations: dict[str, dict[str, Float[Array, "*visits slots width"]]]

    def visits(self, stage: str) -> Visit | None:
        """The numbers of a stage's visits, in the shape of its loops and layers; None if it has no layers."""
        leaves = jax.tree.leaves(self.boundary.keys_values[stage])
        if not leaves:
            return None
        shape = leaves[0].shape[:-3]
        return Visit(stage, jnp.arange(math.prod(shape)).reshape(shape))

    def written(self, slots: Int[Array, " T"], new: Self) -> "Pool":
        return _placed(put(self, slots, new))


def bytes_per_token(shapes: PyTree[jax.ShapeDtypeStruct]) -> int:
    return sum(x.size // x.shape[-2] * x.dtype.itemsize for x in jax.tree.leaves(shapes))


def resized(pool: Pool | None, shapes: Pool, capacity: int, recorded: int) -> Pool:
    """A pool with `capacity` slots in each lane, the first `recorded` with activations. It begins with `pool`'s."""
    leaves, structure = jax.tree.flatten(shapes)
    return _resized(pool, structure, tuple(leaves), capacity, recorded)


@compiled(static=["structure", "leaves", "capacity", "recorded"], gives="prefix cache")
def _resized(pool: Pool | None, structure: PyTree, leaves: tuple, capacity: int, recorded: int) -> Pool:
    pool = pool or jax.tree.unflatten(structure, [jnp.zeros((*x.shape[:-2], 0, x.shape[-1]), x.dtype) for x in leaves])
    boundary = jax.tree.map(lambda x: resize_lanes(x, capacity, axis=-2), pool.boundary)
    activations = jax.tree.map(lambda x: resize_lanes(x, recorded, axis=-2), pool.activations)
    return _placed(Pool(boundary, activations))


def _placed(pool: Pool) -> Pool:
    activations = jax.tree.map(lambda x: constrain(x, *[None] * (x.ndim - 2), LANES), pool.activations)
    return Pool(placed(pool.boundary), activations)
