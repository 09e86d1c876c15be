"""A run's optimizer: AdamW as transformers' `Trainer` sets it up, or the user's own."""

import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int, PyTree

from jaxprefix.binding import leaf_names
from jaxprefix.compiling import compiled
from jaxprefix.errors import InputError
from jaxprefix.numerics import reduce_sum_square
from jaxprefix.run_config import RunConfig
from jaxprefix.schedules import ScheduleConfig
from jaxprefix.sharding import as_weights
from jaxprefix.training.layerwise import by_layer_if_it_matters

__all__ = ["Optimizer", "build_optimizer", "initial_state", "step_metrics"]

logger = logging.getLogger(__name__)

_ADAMW_KEYS = ("weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon", "max_grad_norm")


class Optimizer(NamedTuple):
    """`next_rate` gives the learning rate of the next update from the state. It is None if the rate is not known."""

    transformation: optax.GradientTransformation
    next_rate: Callable[[optax.OptState], Any] | None


def build_optimizer(config: RunConfig, max_steps: int) -> Optimizer:
    given = config.code("optimizer")
    if given is None:
        schedule = config.schedule(max_steps)
        return Optimizer(_clipped_adamw(config, schedule), lambda state: schedule(state[1][0].count))
    if not callable(given):
        _warn_of_unused(config, [*ScheduleConfig.model_fields, *_ADAMW_KEYS])
        return Optimizer(_storable(given), None)
    _warn_of_unused(config, list(_ADAMW_KEYS))
    schedule = config.schedule(max_steps)
    return Optimizer(_storable(given(schedule)), lambda state: schedule(state.updates))


@compiled(static=["optimizer"], gives="optimizer state")
def initial_state(optimizer: optax.GradientTransformation, params: PyTree) -> optax.OptState:
    return as_weights(optimizer.init(params))


@compiled(static=["optimizer"])
def step_metrics(optimizer: Optimizer, grads: PyTree, opt_state: PyTree) -> dict[str, Array]:
    """The gradient's norm, and the rate that the next update from `opt_state` takes."""
    metrics = {"grad_norm": _global_norm(grads)}
    if optimizer.next_rate:
        with jax.numpy_dtype_promotion("standard"):  # optax's schedules divide an integer by a float.
            metrics["learning_rate"] = jnp.asarray(optimizer.next_rate(opt_state))
    return metrics


def _global_norm(tree: PyTree) -> Float[Array, ""]:
    return jnp.sqrt(sum(reduce_sum_square(leaf) for leaf in jax.tree.leaves(tree)))


def _clipped_adamw(config: RunConfig, schedule: optax.Schedule) -> optax.GradientTransformation:
    """The chain is the same for every config, since checkpoints store its state."""

    def clipped(grads: PyTree, _: PyTree) -> PyTree:
        # optax.clip_by_global_norm divides each leaf, and XLA then keeps a second copy of the gradient.
        scale = jnp.minimum(1, config.max_grad_norm / (_global_norm(grads) + 1e-6))
        return optax.tree.scale(scale, grads) if config.max_grad_norm else grads

    def decayed(params: PyTree) -> PyTree:
        return jax.tree.unflatten(jax.tree.structure(params), map(config.decays, leaf_names(params)))

    adamw = optax.adamw(
        schedule,
        config.adam_beta1,
        config.adam_beta2,
        config.adam_epsilon,
        weight_decay=config.weight_decay,
        mask=decayed,
    )
    return optax.chain(optax.stateless(clipped), adamw)


class _OwnState(NamedTuple):
    updates: Int[Array, ""]
    inner: optax.OptState


def _storable(optimizer: Any) -> optax.GradientTransformation:
    """Give a user's optimizer a state that can be saved: it is never empty, and holds random keys as plain numbers."""
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise InputError(
            f"optimizer: expected an optax optimizer, or a function from a schedule to one, got {optimizer!r:.80}."
        )

    optimizer = by_layer_if_it_matters(optimizer)

    def plain(x: Array) -> Array:
        return jax.random.key_data(x) if _is_key(x) else x

    def like(shape: Any, x: Array) -> Array:
        return jax.random.wrap_key_data(x) if _is_key(shape) else x

    def init(params: PyTree) -> _OwnState:
        # A state may hold the parameters themselves, and an update donates both.
        inner = jax.tree.map(lambda x: jnp.copy(plain(x)), optimizer.init(params))
        return _OwnState(jnp.zeros((), jnp.int32), inner)

    def update(grads: PyTree, state: Any, params: PyTree = None) -> tuple[PyTree, _OwnState]:
        inner = jax.tree.map(like, jax.eval_shape(optimizer.init, params), state.inner)
        try:
            updates, inner = optimizer.update(grads, inner, params)
        except TypeError as error:
            raise InputError(f"optimizer: its update gets only the gradients, state and weights: {error}") from error
        return updates, _OwnState(state.updates + 1, jax.tree.map(plain, inner))

    return optax.GradientTransformation(init, update)


def _is_key(x: Any) -> bool:
    return hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def _warn_of_unused(config: RunConfig, keys: list[str]) -> None:
    changed = [key for key in keys if getattr(config, key) != type(config).model_fields[key].default]
    if changed:
        logger.warning("The run has an optimizer of its own, so these keys have no effect: %s.", ", ".join(changed))
