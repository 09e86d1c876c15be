"""Add a microbatch's gradient to the running sums, in place."""

import jax
from jaxtyping import PyTree

from jaxprefix.programs.boundary import Boundary, placed
from jaxprefix.sharding import as_weights

__all__ = ["add_pullback"]


def add_pullback(
    pullback: PyTree, cotangents: PyTree, sums: tuple[PyTree, list[Boundary]]
) -> tuple[PyTree, list[Boundary]]:
    """Add the result of `pullback`, which `jax.vjp` gave for `run`, to the gradients in `sums`."""
    # Through references each layer adds in place; a returned gradient would be a second copy of the whole model.
    # jax 0.10 transposes a scan wrongly if, among its constants or among its inputs, one that is not a reference comes
    # before one that is. So a model carries its activations through a scan, or lists them after weights and memory.
    references = jax.tree.map(jax.new_ref, sums)
    pullback.with_refs(*references)(cotangents)
    grads, boundaries = jax.tree.map(jax.freeze, references)
    return as_weights(grads), list(map(placed, boundaries))
