"""Gradients that remember their weights, and the update that accepts no others."""

from typing import Self

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import lax
from jaxtyping import Array, Bool, Float, PyTree

from jaxprefix.binding.model import Model
from jaxprefix.binding.stamp import Stamp
from jaxprefix.compiling import compiled
from jaxprefix.sharding import as_weights

__all__ = ["Gradients", "apply_gradients"]


class Gradients(struct.PyTreeNode):
    """A gradient, bound to the model state it was taken at. Accumulate with `+`, which checks both sides."""

    params: PyTree[Float[Array, "..."]]
    _stamp: Stamp

    def __add__(self, other: Self) -> Self:
        stamp = self._stamp.check(other._stamp, "gradient")
        return self.replace(params=stamp.poison(jax.tree.map(jnp.add, self.params, other.params)), _stamp=stamp)


def apply_gradients(
    model: Model,
    grads: Gradients,
    optimizer: optax.GradientTransformation,
    opt_state: optax.OptState,
    *,
    donate: bool = False,
) -> tuple[Model, optax.OptState, Bool[Array, ""]]:
    """Take one optimizer step, and move every version on.

    A non-finite gradient, or a stale one under `jax.jit`, leaves parameters, versions and optimizer state as they were.

    Args:
        donate: Reuse the memory of `model.params` and `opt_state`. This deletes their arrays, also for any other
            model that shares them, such as one from `with_role`.

    Returns:
        The model, the optimizer state, and whether the step was applied.

    Raises:
        BindingError: If `grads` were taken at another state of the model. Nothing is donated then.
    """
    stamp = grads._stamp.check(Stamp.of(model), "gradient")
    update = _update_in_place if donate else _update_into_copy
    params, opt_state, versions, applied = update(
        optimizer, model.params, opt_state, model.versions, grads.params, stamp.valid
    )
    return model.replace(params=params, versions=versions), opt_state, applied


def _update(
    optimizer: optax.GradientTransformation,
    params: PyTree,
    opt_state: optax.OptState,
    versions: PyTree,
    grads: PyTree,
    valid: Bool[Array, ""],
) -> tuple[PyTree, optax.OptState, PyTree, Bool[Array, ""]]:
    def step(params: PyTree, opt_state: optax.OptState, versions: PyTree) -> tuple[PyTree, optax.OptState, PyTree]:
        with jax.numpy_dtype_promotion("standard"):  # optax's Adam raises a float to an integer power.
            updates, opt_state = optimizer.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), opt_state, jax.tree.map(lambda version: version + 1, versions)

    # 0 * x is 0 for finite x and NaN otherwise; unlike `isfinite(x).all()`, its sum needs no array of flags.
    applied = valid & (sum((0 * g).sum(dtype=jnp.float32) for g in jax.tree.leaves(grads)) == 0)
    # Zeroing a bad gradient would not do: momentum and weight decay would still move the weights.
    # A CPU would copy the whole state for a selection, and a GPU for a condition.
    params, opt_state, versions = lax.platform_dependent(
        (params, opt_state, versions),
        cpu=lambda old: lax.cond(applied, step, lambda *state: state, *old),
        default=lambda old: optax.tree.where(applied, step(*old), old),
    )
    return as_weights(params), as_weights(opt_state), versions, applied


_RESULTS = "weights", "optimizer state", "other", "other"
_update_into_copy = compiled(static=["optimizer"], gives=_RESULTS)(_update)
_update_in_place = compiled(static=["optimizer"], donated=["params", "opt_state"], gives=_RESULTS)(_update)
