"""Shard arrays over the mesh that `jax.set_mesh` has set. Without a mesh, every array stays on one device.

A *lane* is one shard of the batch. There is one lane for each position along the axes `data` and `fsdp` together, and
each lane runs its own rows. An array of tokens holds the lanes' tokens one lane after another. Weights are sharded
along `fsdp` and `tensor`, and the compiler gathers the parts that a lane needs.

A mesh may have a fourth axis, `expert`. The devices along it work on the same rows, each with some of the experts.
"""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import multihost_utils
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, PyTree

from jaxprefix.compiling import Placeholder, compiled
from jaxprefix.errors import JaxprefixError, UnsupportedError
from jaxprefix.parameters import param_spec

__all__ = [
    "AXES",
    "EXPERT",
    "LANES",
    "Place",
    "any_process",
    "as_weights",
    "axis_sizes",
    "blank_weights",
    "broadcast_from_first",
    "check_contact",
    "constrain",
    "gathered",
    "lane_count",
    "per_lane",
    "place_weight",
    "resize_lanes",
    "split_features",
    "sum_over_expert_shards",
    "to_host",
    "weight_sharding",
]

AXES = ("data", "fsdp", "tensor")
LANES = ("data", "fsdp")
EXPERT = "expert"

# A collective whose peer is gone names its library in the error. If the peer only goes silent, JAX's heartbeat ends
# this process instead.
_LOST_PEER = re.compile("gloo|nccl", re.IGNORECASE)

Place = Callable[[str, Any], Any]
"""A function such as `place_weight`, which takes a weight's name and values, and returns the array to keep."""


def axis_sizes() -> dict[str, int]:
    """Return the size of each axis. The result is empty if no mesh is set, and inside `jax.shard_map`."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.manual_axes:
        return {}
    if set(mesh.axis_names) - {EXPERT} != set(AXES):
        if mesh.size <= 1:
            return {}
        raise UnsupportedError(
            f"The mesh has the axes {mesh.axis_names}, but jaxprefix lays out its arrays along {AXES}. "
            "Give the mesh those three axes, any of which may have the size 1, or call this under jax.set_mesh(None)."
        )
    if mesh.explicit_axes:
        raise UnsupportedError(
            "The mesh's axes must be Auto. Give jax.make_mesh axis_types=(jax.sharding.AxisType.Auto,) * 3."
        )
    return dict(mesh.shape)


def lane_count() -> int:
    """Return the number of lanes, which is 1 without a mesh."""
    sizes = axis_sizes()
    return math.prod(sizes.get(axis, 1) for axis in LANES)


def per_lane(function: Callable[..., Any], in_specs: PyTree, out_specs: PyTree, heads: int = 0) -> Callable[..., Any]:
    """Run `function` on each lane's own part of the arrays, so that its loops are only as long as that lane needs.

    Args:
        function: The function to run under `jax.shard_map`.
        in_specs, out_specs: The partition specs of its arguments and of its results.
        heads: The number of attention heads along the axes that the specs mark as `tensor`. Each device then gets its
            own heads, or all of them if they do not divide evenly. With 0, the `tensor` axis is left to the compiler.
    """
    sizes = axis_sizes()
    if not sizes or (lane_count() == 1 and not heads):
        return function
    if heads % sizes["tensor"]:
        in_specs = jax.tree.map(lambda spec: _without_axis(spec, "tensor"), in_specs)
        out_specs = jax.tree.map(lambda spec: _without_axis(spec, "tensor"), out_specs)
    axis_names = {axis for axis, size in sizes.items() if heads or axis in LANES or size == 1}
    return jax.shard_map(function, in_specs=in_specs, out_specs=out_specs, axis_names=axis_names, check_vma=False)


def sum_over_expert_shards(function: Callable[..., Array], params: PyTree, *rows: Array) -> Array:
    """Compute `function(first, params, *rows)` for each lane's rows and each device's experts, and sum over the latter.

    The leading axis of `params` lists experts, and `first` is the number of a device's first one. Lanes are kept apart,
    inside `per_lane` or not, because sorting their rows together would send them to and fro.
    """
    mesh = jax.sharding.get_abstract_mesh()
    free = {axis: size for axis, size in mesh.shape.items() if axis not in mesh.manual_axes}
    experts = len(jax.tree.leaves(params)[0])
    lanes = math.prod(free.get(axis, 1) for axis in LANES)
    shards = free.get(EXPERT, 1)
    by_lane = LANES if lanes > 1 and len(rows[0]) % lanes == 0 else ()
    by_expert = (EXPERT,) if shards > 1 and experts % shards == 0 else ()
    if not (by_lane or by_expert):
        return function(0, params, *rows)

    def on_a_device(firsts: Array, params: PyTree, rows: tuple[Array, ...]) -> Array:
        return lax.psum(function(firsts[0], params, *rows), by_expert)

    unused = [axis for axis, size in free.items() if size == 1]
    sharded = jax.shard_map(
        on_a_device,
        in_specs=(P(by_expert), P(by_expert), P(by_lane)),
        out_specs=P(by_lane),
        axis_names={*by_lane, *by_expert, *unused},
        check_vma=False,
    )
    return sharded(jnp.arange(experts), params, rows)


def constrain(tree: PyTree, *spec: Any) -> PyTree:
    """Shard every leaf by `spec`, inside `jax.jit`. With no `spec`, leaves are replicated, so any host can read them.

    A dimension that the `tensor` axis does not divide evenly is replicated along that axis.
    """
    sizes = axis_sizes()
    if not sizes:
        return tree

    def constrain_leaf(x: Array) -> Array:
        axes = []
        for axis, length in zip(spec, x.shape, strict=False):
            is_uneven = axis == "tensor" and length % sizes["tensor"] != 0
            axes.append(None if is_uneven else axis)
        return lax.with_sharding_constraint(x, P(*axes))

    return jax.tree.map(constrain_leaf, tree)


def split_features(x: Array, sections: int | Sequence[int]) -> list[Array]:
    """Split the last axis as `jnp.split` does, after gathering it along `tensor`.

    The parts of a fused product do not line up with its shards. Left to itself, the compiler realigns them by a
    permutation that every device must join, and that hangs in a loop which some lanes run longer than others.
    """
    mesh = jax.sharding.get_abstract_mesh()
    if "tensor" not in mesh.auto_axes or mesh.shape["tensor"] == 1:
        return jnp.split(x, sections, axis=-1)
    whole_features = P(*[P.UNCONSTRAINED] * (x.ndim - 1), None)
    parts = jnp.split(lax.with_sharding_constraint(x, whole_features), sections, axis=-1)
    return [lax.with_sharding_constraint(part, whole_features) for part in parts]


def _without_axis(spec: P, mesh_axis: str) -> P:
    """Return `spec`, but replicated along `mesh_axis`."""
    return P(*(None if axis == mesh_axis else axis for axis in spec))


def _weight_spec(name: str, shape: tuple[int, ...]) -> P:
    """Shard experts along `expert`, a matrix's features along `tensor`, and the longest other dimension along `fsdp`.

    A dimension is sharded only if the mesh's axis divides it evenly. The layers of a stack are never sharded.
    """
    sizes = axis_sizes()
    spec: list[str | None] = [None] * len(shape)
    # The last dimensions are the weight's own, and any before them number the layers of a stack.
    declared = param_spec(name)
    own_dims = range(len(shape))[-declared.own_axes :]

    has_all_dims = len(own_dims) == declared.own_axes
    if declared.by_expert and has_all_dims and EXPERT in sizes and shape[own_dims[0]] % sizes[EXPERT] == 0:
        spec[own_dims[0]] = EXPERT
    features = declared.tensor_axis
    if features is not None and has_all_dims and sizes["tensor"] > 1 and shape[features] % sizes["tensor"] == 0:
        spec[features] = "tensor"

    candidates = [dim for dim in own_dims if spec[dim] is None and shape[dim] % sizes["fsdp"] == 0]
    if candidates:
        longest = max(candidates, key=lambda dim: shape[dim])
        spec[longest] = "fsdp"
    return P(*spec)


def weight_sharding(name: str, shape: tuple[int, ...]) -> jax.sharding.Sharding:
    """Return the sharding of a parameter, of its gradient, and of any optimizer state whose name has the same end."""
    if axis_sizes():
        return jax.NamedSharding(jax.sharding.get_mesh(), _weight_spec(name, shape))
    return jax.sharding.SingleDeviceSharding(jax.local_devices()[0])


def place_weight(name: str, x: Array | np.ndarray) -> Array:
    """Send each device its shard of a weight that every host holds. Inside `jax.jit`, constrain the weight instead."""
    if isinstance(x, Placeholder):
        return cast(Array, x)
    if not axis_sizes():
        return jnp.asarray(x)
    if isinstance(x, jax.core.Tracer):
        return lax.with_sharding_constraint(x, _weight_spec(name, x.shape))
    if isinstance(x, jax.Array):
        return jax.device_put(x, weight_sharding(name, x.shape))
    values = np.asarray(x)
    return jax.make_array_from_callback(x.shape, weight_sharding(name, x.shape), lambda index: values[index])


def as_weights(tree: PyTree, place: Place = place_weight) -> PyTree:
    """Apply `place` to every leaf of `tree`. A leaf's name is its path, joined with slashes."""

    def place_leaf(path: jax.tree_util.KeyPath, x: Any) -> Any:
        name = jax.tree_util.keystr(path, simple=True, separator="/")
        return place(name, x)

    return jax.tree.map_with_path(place_leaf, tree)


def blank_weights(shapes: PyTree, place: Place = place_weight) -> PyTree:
    """Make zero weights and place them one by one, as loading does. A rehearsal uses them in place of a checkpoint."""
    return as_weights(shapes, lambda name, x: place(name, _blank_weight(name, x.shape)))


@compiled(static=["name", "shape"], gives="weights")
def _blank_weight(name: str, shape: tuple[int, ...]) -> Array:
    return place_weight(name, jnp.zeros(shape))


def gathered(name: str, x: Array) -> Array:
    """Gather a weight along `fsdp`, inside `jax.jit`, so that each lane has what its rows need."""
    if not axis_sizes():
        return x
    return lax.with_sharding_constraint(x, _without_axis(_weight_spec(name, x.shape), "fsdp"))


def resize_lanes(x: Array, slots: int, axis: int = -1) -> Array:
    """Give each lane `slots` entries along `axis`, by truncating its part of `x` or by padding it with zeros."""
    axis %= x.ndim
    num_lanes = lane_count()
    current_slots = x.shape[axis] // num_lanes
    if slots == current_slots:
        return x

    before = x.shape[:axis]
    after = x.shape[axis + 1 :]
    by_lane = x.reshape(*before, num_lanes, current_slots, *after)
    slot_axis = axis + 1
    if slots < current_slots:
        by_lane = lax.slice_in_dim(by_lane, 0, slots, axis=slot_axis)
    else:
        padding = [(0, 0)] * by_lane.ndim
        padding[slot_axis] = (0, slots - current_slots)
        by_lane = jnp.pad(by_lane, padding)
    return by_lane.reshape(*before, num_lanes * slots, *after)


def to_host(x: Array | np.ndarray) -> np.ndarray:
    """Copy an entire array to the host. If other processes hold shards of it, they must all make this call too."""
    if isinstance(x, jax.Array) and not x.is_fully_addressable:
        return multihost_utils.process_allgather(x, tiled=True)
    return np.asarray(x)


def broadcast_from_first(x: np.ndarray) -> np.ndarray:
    """Return the first process's value of `x`. If the mesh spans several processes, they must all make this call."""
    if not axis_sizes() or jax.process_count() == 1:
        return x
    # The values travel as raw 32-bit words, because JAX would narrow 64-bit numbers.
    with jax.set_mesh(None):
        words = multihost_utils.broadcast_one_to_all(x.view(np.uint32))
        return np.asarray(words).view(x.dtype)


def any_process(flag: bool) -> bool:
    """Return whether `flag` is true in any process. Every process must make this call, and waits for the others."""
    if jax.process_count() == 1:
        return flag
    with jax.set_mesh(None):
        flags = multihost_utils.process_allgather(np.array(flag))
        return bool(flags.any())


def check_contact(error: Exception) -> None:
    """If `error` came from losing another of the run's processes, raise one that says so in its place."""
    if jax.process_count() > 1 and not isinstance(error, JaxprefixError) and _LOST_PEER.search(str(error)):
        cause = " ".join(str(error).split())[:200]
        raise JaxprefixError(
            f"This process lost contact with another process. Start all of them again to resume. ({cause})"
        ) from error
