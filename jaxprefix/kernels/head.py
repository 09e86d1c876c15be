"""The one place where states become logits, for dense rows, for scoring and for sampling."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from jaxprefix.kernels.products import Arithmetic, Prepared, project

__all__ = ["logits_of"]


def logits_of(
    states: Float[Array, "*tokens D"],
    head: Float[Array, "V D"] | Prepared,
    temperature: Float[ArrayLike, "*#tokens"],
    arithmetic: Arithmetic,
) -> Float[Array, "*tokens V"]:
    """Compute logits and divide them by the temperature. `head` may have the rows of only a part of the vocabulary."""
    with jax.named_scope("readout"):
        logits = project(states, head, arithmetic, transpose_b=True)
        return logits / jnp.broadcast_to(temperature, states.shape[:-1])[..., None]
