"""Soft-capping, with which Gemma 2 bounds its attention scores and its logits."""

import jax.numpy as jnp
from jaxtyping import Array, Float

__all__ = ["soft_cap_slope", "soft_capped"]


def soft_capped(x: Float[Array, "..."], cap: float | None) -> Float[Array, "..."]:
    """Compute `cap * tanh(x / cap)`, or return `x` if there is no cap."""
    if cap is None:
        return x
    return cap * jnp.tanh(x / cap)


def soft_cap_slope(capped: Float[Array, "..."], cap: float | None) -> Float[Array, "..."] | float:
    """Compute the derivative of `soft_capped` from its result. A result that was masked to minus infinity gets 0."""
    if cap is None:
        return 1.0
    return jnp.maximum(1 - (capped / cap) ** 2, 0)
