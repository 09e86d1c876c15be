"""The one place where states become logits, for dense rows, for scoring and for sampling."""

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from jaxprefix.kernels.products import Arithmetic, Prepared, project

__all__ = ["logits_of"]


def logits_of(
    states: Float[Array, "*tokens D"],
    head: Float[Array, "words D"] | Prepared,
    temperature: Float[ArrayLike, "*#tokens"],
    arithmetic: Arithmetic,
) -> Float[Array, "*tokens words"]:
    """The logits of the words in `head`, which may be a part of the vocabulary, divided by the temperature."""
    logits = project(states, head, arithmetic, transpose_b=True)
    return logits / jnp.broadcast_to(temperature, states.shape[:-1])[..., None]
