"""The one place where states become logits, for dense rows, for scoring and for sampling."""

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, ArrayLike, Float

from jaxprefix.kernels.caps import soft_capped
from jaxprefix.kernels.products import Arithmetic, project

__all__ = ["Head", "logits_of"]


class Head(struct.PyTreeNode):
    """What turns states into a model's logits: a matrix, then a factor, and then a soft cap.

    Attributes:
        matrix: It may have the rows of only a part of the vocabulary. For decoding, it may be `Prepared`.
    """

    matrix: Float[Array, "V D"]
    scale: float = struct.field(pytree_node=False, default=1.0)
    soft_cap: float | None = struct.field(pytree_node=False, default=None)


def logits_of(
    states: Float[Array, "*tokens D"], head: Head, temperature: Float[ArrayLike, "*#tokens"], arithmetic: Arithmetic
) -> Float[Array, "*tokens V"]:
    """Compute the model's logits, and only then divide them by the temperature."""
    with jax.named_scope("readout"):
        products = project(states, head.matrix, arithmetic, transpose_b=True)
        logits = soft_capped(products * head.scale, head.soft_cap)
        return logits / jnp.broadcast_to(temperature, states.shape[:-1])[..., None]
