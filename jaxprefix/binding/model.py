"""A model as an immutable value: parameters, their write counters and the code that runs them."""

import secrets
from typing import Any, Self

import chex
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct, traverse_util
from jaxtyping import Array, ArrayLike, Float, Int, PyTree, UInt32

from jaxprefix.errors import InputError
from jaxprefix.sharding import as_weights, broadcast_from_first

__all__ = ["Model", "leaf_names", "merge_weights"]


def leaf_names(tree: PyTree) -> list[str]:
    """Name the leaves of `tree` by their paths, in the order of `jax.tree.leaves`."""
    return [jax.tree_util.keystr(path, simple=True, separator="/") for path, _ in jax.tree.leaves_with_path(tree)]


def merge_weights(params: PyTree, frozen: PyTree | None) -> PyTree:
    """Lay the trained leaves beside the frozen ones, as a module reads them."""
    if frozen is None:
        return params
    return traverse_util.unflatten_dict(traverse_util.flatten_dict(frozen) | traverse_util.flatten_dict(params))


class Model(struct.PyTreeNode):
    """Parameters and the code that runs them. Get one from `load_pretrained` or `train`.

    Attributes:
        params: The weights that are trained.
        module: The architecture, which is static.
        versions: One write counter for each parameter. It sits beside `params`, where `jax.grad` and optimizers
            never see it.
        lineage: A random id, drawn at each load or initialisation.
        role: What the model is used as. Work saved under one role is refused under another.
        frozen: Weights that are not trained, such as the base under a LoRA adapter. They are bound like `params`.

    Example:
        >>> actor.logits(np.array([[1, 9, 4]])).shape
        (1, 3, 23)
        >>> actor.with_role("reference").role
        'reference'
    """

    params: PyTree[Float[Array, "..."]]
    versions: PyTree[UInt32[Array, ""]]
    lineage: UInt32[Array, "2"]
    module: Any = struct.field(pytree_node=False)
    role: str = struct.field(pytree_node=False, default="actor")
    frozen: PyTree[Float[Array, "..."]] = None

    @classmethod
    def create(cls, module: Any, params: PyTree, versions: PyTree | None = None, frozen: PyTree | None = None) -> Self:
        """Start a new lineage from `params`, at version 0 unless `versions` are given."""
        versions = jax.tree.map(lambda _: 0, params) if versions is None else versions
        return cls(
            params=as_weights(params),
            versions=jax.tree.map(lambda version: jnp.asarray(np.uint32(version)), versions),
            lineage=jnp.asarray(broadcast_from_first(np.frombuffer(secrets.token_bytes(8), np.uint32))),
            module=module,
            frozen=frozen,
        )

    def with_role(self, role: str) -> Self:
        """Give the same arrays another role, such as "reference"."""
        return self.replace(role=role)

    def with_params(self, params: PyTree) -> Self:
        """Write `params` into the model. Every version moves on, even where the values are the same."""
        try:
            chex.assert_trees_all_equal_shapes(self.params, params)
        except AssertionError as error:
            raise InputError(f"The new parameters are not shaped like the model's. {error}") from None
        return self.replace(
            params=as_weights(params), versions=jax.tree.map(lambda version: version + 1, self.versions)
        )

    def logits(self, tokens: Int[ArrayLike, "B S"], **options: Any) -> Float[Array, "*depth B S V"]:
        """Run the plain forward pass, with nothing shared or bound. It takes `score`'s `latent` and depth options."""
        return self.module.logits(merge_weights(self.params, self.frozen), tokens, **options)
