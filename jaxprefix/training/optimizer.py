"""AdamW and its schedule, as transformers' `Trainer` sets them up."""

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PyTree

from jaxprefix.binding import leaf_names
from jaxprefix.compiling import compiled
from jaxprefix.numerics import reduce_sum_square
from jaxprefix.run_config import RunConfig
from jaxprefix.sharding import as_weights

__all__ = ["build_optimizer", "initial_state", "step_metrics"]


def _global_norm(tree: PyTree) -> Float[Array, ""]:
    return jnp.sqrt(sum(reduce_sum_square(leaf) for leaf in jax.tree.leaves(tree)))


def build_optimizer(config: RunConfig, schedule: optax.Schedule) -> optax.GradientTransformation:
    """The chain is the same for every config, since checkpoints store its state."""

    def clipped(grads: PyTree, _: PyTree) -> PyTree:
        # optax.clip_by_global_norm divides each leaf, and XLA then keeps a second copy of the gradient.
        scale = jnp.minimum(1, config.max_grad_norm / (_global_norm(grads) + 1e-6))
        return optax.tree.scale(scale, grads) if config.max_grad_norm else grads

    def decayed(params: PyTree) -> PyTree:
        return jax.tree.unflatten(jax.tree.structure(params), map(config.decays, leaf_names(params)))

    return optax.chain(
        optax.stateless(clipped),
        optax.adamw(
            schedule,
            config.adam_beta1,
            config.adam_beta2,
            config.adam_epsilon,
            weight_decay=config.weight_decay,
            mask=decayed,
        ),
    )


@compiled(static=["optimizer"], gives="optimizer state")
def initial_state(optimizer: optax.GradientTransformation, params: PyTree) -> optax.OptState:
    return as_weights(optimizer.init(params))


@compiled(static=["schedule"])
def step_metrics(schedule: optax.Schedule, grads: PyTree, opt_state: PyTree) -> dict[str, Array]:
    """The gradient's norm, and the rate that the next update from `opt_state` takes."""
    with jax.numpy_dtype_promotion("standard"):  # optax's schedules divide an integer by a float.
        return {"grad_norm": _global_norm(grads), "learning_rate": jnp.asarray(schedule(opt_state[1][0].count))}
