"""Store frozen weights in bfloat16, with exactly the values that a bfloat16 model would round them to."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxprefix.kernels.products import rounded_weights
from jaxprefix.parameters import param_spec
from jaxprefix.sharding import place_weight

__all__ = ["is_unrounded_matrix", "place_in_bf16"]


def is_unrounded_matrix(name: str, x: Array) -> bool:
    """Whether a bfloat16 model has yet to round this weight. Norms and biases stay in float32."""
    return param_spec(name).is_matrix and x.dtype == jnp.float32


def place_in_bf16(name: str, x: Array | np.ndarray) -> Array:
    """Put a weight on its devices, and round it if it is a matrix."""
    placed = place_weight(name, x)
    return rounded_weights(placed) if is_unrounded_matrix(name, placed) else placed
