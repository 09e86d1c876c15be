"""Where arrays lie on the mesh that `jax.set_mesh` has set. With no such mesh, all of this does nothing.

The axes `data` and `fsdp` together number the *lanes*, each of which runs its own rows. Arrays of tokens hold the
lanes end to end. Weights are cut along `fsdp` and `tensor`, and the compiler gathers what a lane needs of them.
"""

import math
import re
from collections.abc import Callable
from typing import Any, cast

import jax
import numpy as np
from jax import lax
from jax.experimental import multihost_utils
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, PyTree

from jaxprefix.compiling import Placeholder, compiled
from jaxprefix.errors import UnsupportedError

__all__ = [
    "AXES",
    "LANES",
    "Place",
    "any_process",
    "as_weights",
    "axis_sizes",
    "blank_weights",
    "broadcast_from_first",
    "constrain",
    "gathered",
    "lane_count",
    "per_lane",
    "place_weight",
    "resize_lanes",
    "to_host",
    "weight_sharding",
]

AXES = ("data", "fsdp", "tensor")
LANES = AXES[:2]

Place = Callable[[str, Any], Any]
"""Takes a weight's name and its values, and gives what is to be kept of it; see `place_weight`."""

# As in Megatron-LM, these matrices take their inputs cut along `tensor`, which the others' outputs are.
_CUT_BY_INPUT = re.compile(r"(o_proj|down_proj|out_proj|output_dense)\W\w+$")


def axis_sizes() -> dict[str, int]:
    """The sizes of `AXES`; nothing where no mesh is set, or within `jax.shard_map`."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.manual_axes or (mesh.size <= 1 and set(mesh.axis_names) != set(AXES)):
        return {}
    if set(mesh.axis_names) != set(AXES):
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
    return math.prod(axis_sizes().get(axis, 1) for axis in LANES)


def per_lane(function: Callable[..., Any], in_specs: PyTree, out_specs: PyTree, heads: int = 0) -> Callable[..., Any]:
    """Run `function` on each lane's own part of the arrays, so that its loops are as long as that lane needs.

    Args:
        heads: Also cut the axes that the specs mark as `tensor`, if this many can be. By default the compiler does.
    """
    if not (sizes := axis_sizes()) or (lane_count() == 1 and not heads):
        return function
    specs = in_specs, out_specs
    if heads % sizes["tensor"]:
        specs = jax.tree.map(lambda spec: P(*(None if axis == "tensor" else axis for axis in spec)), specs)
    manual = AXES if heads or sizes["tensor"] == 1 else LANES
    return jax.shard_map(function, in_specs=specs[0], out_specs=specs[1], axis_names=set(manual), check_vma=False)


def constrain(tree: PyTree, *spec: Any) -> PyTree:
    """Inside `jax.jit`, lay out every leaf by `spec`; by default whole on each device, where any host can read it."""
    if not (sizes := axis_sizes()):
        return tree

    def fitted(x: Array) -> Array:
        uncut = (None if axis == "tensor" and n % sizes[axis] else axis for axis, n in zip(spec, x.shape, strict=False))
        return lax.with_sharding_constraint(x, P(*uncut))

    return jax.tree.map(fitted, tree)


def _weight_spec(name: str, shape: tuple[int, ...]) -> P:
    """Cut a matrix's features along `tensor`, and its longest other axis along `fsdp`; never a stack's layers."""
    sizes, spec = axis_sizes(), list[str | None]([None] * len(shape))
    # The last axes are the weight's own: one of a vector, three of a convolution, and two of a matrix.
    own = 1 if name.endswith(("bias", "scale")) else 3 if name.endswith(("weight", "weight_g", "weight_v")) else 2
    axes = range(len(shape))[-own:]
    if len(axes) == 2 and shape[features := -2 if _CUT_BY_INPUT.search(name) else -1] % sizes["tensor"] == 0:
        spec[features] = "tensor" if sizes["tensor"] > 1 else None
    if free := [axis for axis in axes if spec[axis] is None and shape[axis] % sizes["fsdp"] == 0]:
        spec[max(free, key=shape.__getitem__)] = "fsdp"
    return P(*spec)


def weight_sharding(name: str, shape: tuple[int, ...]) -> jax.sharding.Sharding:
    """Where the parameter of this name belongs; also its gradient, and any optimizer state whose name ends alike."""
    if axis_sizes():
        return jax.NamedSharding(jax.sharding.get_mesh(), _weight_spec(name, shape))
    return jax.sharding.SingleDeviceSharding(jax.local_devices()[0])


def place_weight(name: str, x: Array | np.ndarray) -> Array:
    """Send each device its own part of a weight that every host holds, or constrain a traced one."""
    if isinstance(x, Placeholder):
        return cast(Array, x)
    if not axis_sizes():
        return jax.numpy.asarray(x)
    if isinstance(x, jax.core.Tracer):
        return lax.with_sharding_constraint(x, _weight_spec(name, x.shape))
    if isinstance(x, jax.Array):
        return jax.device_put(x, weight_sharding(name, x.shape))
    return jax.make_array_from_callback(x.shape, weight_sharding(name, x.shape), np.asarray(x).__getitem__)


def as_weights(tree: PyTree, place: Place = place_weight) -> PyTree:
    """Apply `place` to every leaf."""
    return jax.tree.map_with_path(lambda p, x: place(jax.tree_util.keystr(p, simple=True, separator="/"), x), tree)


def blank_weights(shapes: PyTree, place: Place = place_weight) -> PyTree:
    """Zeros that are placed one by one, as a file's weights are. A rehearsal takes them, and opens no such file."""
    return as_weights(shapes, lambda name, x: place(name, _blank_weight(name, x.shape)))


@compiled(static=["name", "shape"], gives="weights")
def _blank_weight(name: str, shape: tuple[int, ...]) -> Array:
    return place_weight(name, jax.numpy.zeros(shape))


def gathered(name: str, x: Array) -> Array:
    """Inside `jax.jit`, lay out a weight so that every lane has all of it that its own rows need."""
    if not axis_sizes():
        return x
    return lax.with_sharding_constraint(
        x, P(*(None if axis == "fsdp" else axis for axis in _weight_spec(name, x.shape)))
    )


def resize_lanes(x: Array, slots: int, axis: int = -1) -> Array:
    """Cut each lane's part of `x` to its first `slots`, or pad it with zeros to that many."""
    axis %= x.ndim
    before = x.shape[:axis]
    after = x.shape[axis + 1 :]
    own = x.shape[axis] // lane_count()
    if slots == own:
        return x
    by_lane = x.reshape(*before, lane_count(), own, *after)
    if slots < own:
        by_lane = lax.slice_in_dim(by_lane, 0, slots, axis=axis + 1)
    else:
        by_lane = jax.numpy.pad(by_lane, [(0, slots - own if each == axis + 1 else 0) for each in range(by_lane.ndim)])
    return by_lane.reshape(*before, lane_count() * slots, *after)


def to_host(x: Array | np.ndarray) -> np.ndarray:
    """The whole of an array. If other processes hold parts of it, they must ask too."""
    if isinstance(x, jax.Array) and not x.is_fully_addressable:
        return multihost_utils.process_allgather(x, tiled=True)
    return np.asarray(x)


def broadcast_from_first(x: np.ndarray) -> np.ndarray:
    """The first process's value of `x`, if the mesh spans several. All of them must ask."""
    if not axis_sizes() or jax.process_count() == 1:
        return x
    with jax.set_mesh(None):
        return np.asarray(multihost_utils.broadcast_one_to_all(x.view(np.uint32))).view(x.dtype)


def any_process(flag: bool) -> bool:
    """Whether `flag` is true in any process. All of them must ask, and none returns before all have."""
    if jax.process_count() == 1:
        return flag
    with jax.set_mesh(None):
        return bool(multihost_utils.process_allgather(np.array(flag)).any())
