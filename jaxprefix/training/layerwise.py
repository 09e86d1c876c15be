"""Show an optimizer that looks at shapes, such as Muon or LAMB, one matrix for each layer.

A model stores each kind of weight as one stack over its layers. An elementwise optimizer cannot tell the difference,
and is faster on stacks. But Muon would take a stack of matrices for no matrix at all, and LAMB would measure all
layers together.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, PyTree

from jaxprefix.parameters import param_spec
from jaxprefix.sharding import as_weights

__all__ = ["by_layer_if_it_matters"]

_PROBE_STEPS = 3  # The first update of a warm-up is 0.


def by_layer_if_it_matters(optimizer: optax.GradientTransformation) -> optax.GradientTransformation:
    """`optimizer` on unstacked layers, unless a trial on a tiny model shows that it does the same on stacks."""
    by_layer = _by_layer(optimizer)
    try:
        with jax.set_mesh(None), jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            stacked, unstacked = jax.jit(lambda: (_trial(optimizer), _trial(by_layer)))()
    except Exception:  # It was written for this model's own tree, stacks and all, and fits no other.
        return optimizer
    tolerance = 1e-3 * np.abs(stacked).max()
    return optimizer if np.allclose(stacked, unstacked, rtol=0, atol=tolerance) else by_layer


def _by_layer(optimizer: optax.GradientTransformation) -> optax.GradientTransformation:
    def update(grads: PyTree, state: optax.OptState, params: PyTree = None) -> tuple[PyTree, optax.OptState]:
        updates, state = optimizer.update(_unstacked(grads), state, _unstacked(params))
        return jax.tree.map(lambda _, layers: jnp.asarray(layers), grads, updates), state

    return optax.GradientTransformation(lambda params: optimizer.init(_unstacked(params)), update)


def _unstacked(tree: PyTree) -> PyTree:
    return as_weights(tree, lambda name, x: list(x) if x.ndim > param_spec(name).own_axes else x)


def _trial(optimizer: optax.GradientTransformation) -> Array:
    """The updates of two layers whose weights and gradients differ in size."""
    random = np.random.RandomState(0)

    def drawn() -> PyTree:
        kernel = random.normal(size=(2, 4, 4)) * [[[0.1]], [[1.0]]]
        return {"layers": {"after": {"o_proj": {"kernel": jnp.asarray(kernel, jnp.float32)}}}}

    params = drawn()
    state = optimizer.init(params)
    for _ in range(_PROBE_STEPS):
        updates, state = optimizer.update(drawn(), state, params)
    return jax.tree.leaves(updates)[0]
