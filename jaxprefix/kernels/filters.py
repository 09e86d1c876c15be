"""The filters that keep only a distribution's likeliest tokens, which sampling and scoring share."""

import dataclasses
from typing import Self

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxprefix.errors import InputError

__all__ = ["Filters", "floor_of"]


@dataclasses.dataclass(frozen=True)
class Filters:
    """`top_k`, `top_p` and `min_p`, applied in that order as in transformers. The value is false if all are off."""

    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0

    @classmethod
    def of(cls, top_k: int = 0, top_p: float = 1.0, min_p: float = 0.0) -> Self:
        """Check a caller's values, which may be scalar arrays."""
        if not top_k >= 0:
            raise InputError(f"top_k must be at least 0, got {top_k}.")
        if not 0 < top_p <= 1:
            raise InputError(f"top_p must be above 0 and at most 1, got {top_p}.")
        if not 0 <= min_p <= 1:
            raise InputError(f"min_p must be from 0 to 1, got {min_p}.")
        return cls(int(top_k), float(top_p), float(min_p))

    def __bool__(self) -> bool:
        return self != Filters()

    def kept(self, logits: Float[Array, "... V"]) -> Bool[Array, "... V"]:
        """Tell which tokens pass, given logits that have been divided by the temperature."""
        weights = jnp.exp(logits - logits.max(axis=-1, keepdims=True))
        kept = weights >= self.min_p
        if 0 < self.top_k < logits.shape[-1]:
            top_logits, _ = lax.top_k(logits, self.top_k)
            among_top = logits >= top_logits[..., -1:]
            weights = jnp.where(among_top, weights, 0)
            kept &= among_top
        if self.top_p < 1:
            kept &= weights >= _least_in_nucleus(weights, self.top_p)
        return kept


def floor_of(logits: Float[Array, "... V"], kept: Bool[Array, "... V"]) -> Float[Array, "..."]:
    """Summarise `kept` as one number, the floor: a token passes if its logit is at least the floor.

    The floor lies halfway between the lowest logit that is kept and the highest that is dropped. Logits that are
    computed again, and differ in their last bits, then still fall on the same side of it.
    """
    least_kept = jnp.where(kept, logits, jnp.inf).min(axis=-1)
    greatest_dropped = jnp.where(kept, -jnp.inf, logits).max(axis=-1)
    return (least_kept + greatest_dropped) / 2


def _least_in_nucleus(weights: Float[Array, "... V"], share: float) -> Float[Array, "... 1"]:
    """Find the largest weight such that the weights that are at least as large hold `share` of the total.

    Positive floats have the same order as their bit patterns, so a binary search can find the answer one bit at a time.
    That is far cheaper than a sort.
    """
    wanted = share * weights.sum(axis=-1, keepdims=True)

    def try_bit(least: Array, bit: Array) -> tuple[Array, None]:
        candidate = least | bit
        held = jnp.where(weights >= candidate.view(jnp.float32), weights, 0).sum(axis=-1, keepdims=True)
        return jnp.where(held >= wanted, candidate, least), None

    bits = 1 << jnp.arange(29, -1, -1, dtype=jnp.int32)  # No weight exceeds 1, whose top two bits are 0.
    least, _ = lax.scan(try_bit, jnp.zeros(wanted.shape, jnp.int32), bits)
    return least.view(jnp.float32)
