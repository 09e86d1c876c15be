"""Tangents that JAX knows to be zero, whose share of a custom derivative rule need not be computed."""

from collections.abc import Callable
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero

__all__ = ["is_perturbed", "sparse_jvp"]


def is_perturbed(tangent: Any) -> bool:
    """Say whether the value that has this tangent is being differentiated."""
    return not isinstance(tangent, SymbolicZero)


def sparse_jvp(function: Callable[..., Any], primals: tuple, tangents: tuple) -> tuple[Any, Any]:
    """Compute `jax.jvp`, but treat each leaf whose tangent is a symbolic zero as a constant."""
    leaves, structure = jax.tree.flatten(primals)
    tangent_leaves = jax.tree.leaves(tangents)
    perturbed = {index: tangent for index, tangent in enumerate(tangent_leaves) if is_perturbed(tangent)}

    def of_perturbed(values: dict[int, Any]) -> Any:
        merged = [values.get(index, leaf) for index, leaf in enumerate(leaves)]
        return function(*jax.tree.unflatten(structure, merged))

    values = {index: leaves[index] for index in perturbed}
    return jax.jvp(of_perturbed, (values,), (perturbed,))
