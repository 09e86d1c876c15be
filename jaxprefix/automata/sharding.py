"""What the kernels need in order to run on a batch that is split over devices, in each of JAX's three ways."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import PyTree

__all__ = ["batch_sharded", "varying"]


def batch_sharded(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Let the compiler place a kernel's work. The first argument and every result lead with the batch axis.

    Explicit sharding would need a rule at each gather and scatter, and `shard_map` a cast on each shared weight.
    """

    @functools.wraps(kernel)
    def wrapped(*arrays: PyTree, **options: Any) -> Any:
        run, sharding = functools.partial(kernel, **options), jax.typeof(arrays[0]).sharding
        if axes := sharding.mesh.explicit_axes:
            with jax.sharding.use_abstract_mesh(sharding.mesh):
                by_batch = NamedSharding(sharding.mesh, PartitionSpec(sharding.spec[0]))
                return jax.sharding.auto_axes(run, axes=axes, out_sharding=by_batch)(*arrays)
        return run(*varying(arrays, like=arrays))

    return wrapped


def varying(tree: PyTree, like: PyTree) -> PyTree:
    """Under `shard_map`, mark every leaf as differing between devices wherever a leaf of `like` does."""

    def axes(x: Any) -> frozenset:
        return jax.typeof(x).manual_axis_type.varying

    wanted = frozenset().union(*map(axes, jax.tree.leaves(like)))
    return jax.tree.map(
        lambda x: jax.lax.pcast(x, tuple(wanted - axes(x)), to="varying") if wanted - axes(x) else x, tree
    )
