"""Support for a batch that is split over devices, whether by automatic sharding, explicit sharding or `shard_map`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import PyTree

__all__ = ["batch_sharded", "varying"]


def batch_sharded(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Let the compiler place a kernel's work. The kernel's first argument and all its results lead with the batch axis.

    Without this decorator, explicit sharding would need a rule at each gather and scatter, and `shard_map` would need a
    cast on each weight that the batch shares.
    """

    @functools.wraps(kernel)
    def wrapped(*arrays: PyTree, **options: Any) -> Any:
        run = functools.partial(kernel, **options)
        sharding = jax.typeof(arrays[0]).sharding
        mesh = sharding.mesh
        if not mesh.explicit_axes:
            return run(*varying(arrays, like=arrays))
        with jax.sharding.use_abstract_mesh(mesh):
            by_batch = NamedSharding(mesh, PartitionSpec(sharding.spec[0]))
            return jax.sharding.auto_axes(run, axes=mesh.explicit_axes, out_sharding=by_batch)(*arrays)

    return wrapped


def varying(tree: PyTree, like: PyTree) -> PyTree:
    """Under `shard_map`, mark each leaf of `tree` as varying over every mesh axis that a leaf of `like` varies over."""
    wanted = frozenset().union(*map(_varying_axes, jax.tree.leaves(like)))

    def cast(leaf: Any) -> Any:
        missing = wanted - _varying_axes(leaf)
        if not missing:
            return leaf
        return jax.lax.pcast(leaf, tuple(missing), to="varying")

    return jax.tree.map(cast, tree)


def _varying_axes(x: Any) -> frozenset:
    return jax.typeof(x).manual_axis_type.varying
