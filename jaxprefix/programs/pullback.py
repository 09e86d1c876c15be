"""Carry a pullback from one jitted call to another without a copy of the weights."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, PyTree

__all__ = ["SavedPullback"]


class SavedPullback(struct.PyTreeNode):
    """The result of `jax.vjp`, less the residuals that are just its inputs, which `jax.jit` would copy on return.

    Attributes:
        slots: For each residual, its place among the inputs' leaves followed by `activations`.
        outputs: The structure and the shapes of the function's outputs.
        pass_options: How the function was run, for whoever counts the work.
    """

    activations: list[Array]
    structure: Any = struct.field(pytree_node=False)
    slots: tuple[int, ...] = struct.field(pytree_node=False)
    outputs: tuple[Any, tuple[tuple[int, ...], ...]] = struct.field(pytree_node=False)
    pass_options: Any = struct.field(pytree_node=False)

    @classmethod
    def strip(cls, pullback: Any, inputs: PyTree, outputs: PyTree, pass_options: Any) -> Self:
        residuals, structure = jax.tree.flatten(pullback)
        given = jax.tree.leaves(inputs)
        given_ids = set(map(id, given))
        activations = [residual for residual in residuals if id(residual) not in given_ids]
        places = {id(array): place for place, array in enumerate(given + activations)}
        shapes = jax.tree.structure(outputs), tuple(x.shape for x in jax.tree.leaves(outputs))
        return cls(activations, structure, tuple(places[id(residual)] for residual in residuals), shapes, pass_options)

    def zero_cotangents(self) -> PyTree:
        structure, shapes = self.outputs
        return jax.tree.unflatten(structure, map(jnp.zeros, shapes))

    def restore(self, inputs: PyTree) -> Any:
        """Put `inputs` back. Nothing here checks that they are the ones that were stripped: the binding does."""
        arrays = jax.tree.leaves(inputs) + self.activations
        return jax.tree.unflatten(self.structure, [arrays[slot] for slot in self.slots])
