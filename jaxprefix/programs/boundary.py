"""What later tokens read of earlier ones, and the ways to move it between buffers."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Int, PyTree

from jaxprefix.compiling import compiled
from jaxprefix.kernels import slots as by_slot
from jaxprefix.sharding import LANES, constrain, per_lane

__all__ = ["Boundary", "add_taken", "placed", "put", "take", "with_capacity", "zero_boundary"]


class Boundary(NamedTuple):
    """What descendants read from some tokens; also the shape of the cotangent that they send back.

    Every array has a slot for each token on its second to last axis, lane after lane.

    Attributes:
        keys_values: For each stage of the model, the state of every visit to a layer, `[*visits, G, T, d]`.
        states: Those of each depth that is read out. In a microbatch, only the slots of its `outputs` are meaningful.
    """

    keys_values: dict[str, PyTree[Array]]
    states: Float[Array, "Z T D"]


def placed(boundary: Boundary) -> Boundary:
    """Keep each lane's tokens on its own devices."""
    keys_values = jax.tree.map(lambda x: constrain(x, *[None] * (x.ndim - 3), "tensor", LANES), boundary.keys_values)
    return Boundary(keys_values, constrain(boundary.states, None, LANES))


def take(tree: PyTree[Array], slots: Int[Array, " T"]) -> PyTree[Array]:
    """Read `slots`, which are numbered within their lane, from every array. The slot -1 gives zeros."""
    return jax.tree.map(lambda x: _in_lanes(by_slot.take, x, slots), tree)


def put(tree: PyTree[Array], slots: Int[Array, " T"], values: PyTree[Array]) -> PyTree[Array]:
    """Write `values` to `slots`, which are numbered within their lane, but for those that are -1 or do not exist."""
    return jax.tree.map(lambda x, new: _in_lanes(by_slot.put, x, slots, new), tree, values)


def _in_lanes(function: Callable[..., Array], array: Array, slots: Array, *values: Array) -> Array:
    spec = P(*[None] * (array.ndim - 2), LANES)
    return per_lane(function, (spec, P(LANES), *[spec] * len(values)), spec)(array, slots, *values)


@compiled(gives="activations")
def zero_boundary(boundary: Boundary) -> Boundary:
    return placed(jax.tree.map(jnp.zeros_like, boundary))


@compiled(static=["slots"], gives="activations")
def with_capacity(boundary: Boundary, slots: int) -> Boundary:
    """A boundary of float32 zeros that is shaped like this one, but has this many `slots` over all lanes."""
    return placed(jax.tree.map(lambda x: jnp.zeros((*x.shape[:-2], slots, x.shape[-1])), boundary))


@compiled(donated=["total"], gives="activations")
def add_taken(total: Boundary, source: Boundary, slots: Int[Array, " T"]) -> Boundary:
    """Add `take(source, slots)` to `total`, in place."""
    return placed(jax.tree.map(jnp.add, total, take(source, slots)))
