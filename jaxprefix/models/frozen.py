"""Hold weights that are never trained in bfloat16, with the very values that a bfloat16 model multiplies by."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxprefix.kernels.products import rounded_weights
from jaxprefix.sharding import place_weight

__all__ = ["is_unrounded_matrix", "place_in_bf16"]


def is_unrounded_matrix(name: str, x: Array) -> bool:
    """Whether `bf16` has yet to round this weight. Norms and biases stay in float32."""
    return name.endswith(("kernel", "embedding", "head", "lora_A", "lora_B")) and x.dtype == jnp.float32


def place_in_bf16(name: str, x: Array | np.ndarray) -> Array:
    placed = place_weight(name, x)
    return rounded_weights(placed) if is_unrounded_matrix(name, placed) else placed
