"""The update, which accepts only gradients that were taken at the weights it is to move."""

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Bool, PyTree

from jaxprefix.binding.gradients import Gradients
from jaxprefix.binding.model import Model
from jaxprefix.binding.stamp import Stamp
from jaxprefix.compiling import compiled
from jaxprefix.errors import InputError
from jaxprefix.sharding import as_weights

__all__ = ["apply_gradients"]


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
        model: The model that `grads` were taken at.
        grads: What `Replay.backward` gave, or any sum or multiple of such gradients.
        optimizer: Any optax optimizer.
        opt_state: The optimizer's state, which begins as `optimizer.init(model.params)`.
        donate: Reuse the memory of `model.params` and `opt_state`. This deletes their arrays, also for any other
            model that shares them, such as one from `with_role`.

    Returns:
        The model, the optimizer state, and whether the step was applied.

    Raises:
        BindingError: If `grads` were taken at another state of the model. Nothing is donated then.

    Example:
        >>> replay = jp.score(actor, np.array([[1, 9, 4]]), np.array([[False, True, True]]))
        >>> grads = replay.backward(actor, -np.ones((1, 3)))
        >>> optimizer = optax.sgd(0.1)
        >>> updated, opt_state, applied = jp.apply_gradients(actor, grads, optimizer, optimizer.init(actor.params))
        >>> bool(applied)
        True
    """
    if not isinstance(grads, Gradients):
        raise InputError(
            f"apply_gradients takes jp.Gradients, which know the weights that they were taken at, not a "
            f"{type(grads).__name__}. Bind a plain tree, such as jax.grad gives, with jp.Gradients.of(model, tree)."
        )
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
