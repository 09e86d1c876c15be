"""The lattice-free maximum mutual information loss."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxprefix.automata.automaton import Automaton
from jaxprefix.automata.full_sum import forward_backward

__all__ = ["lfmmi_loss"]

# The relative error that two float32 totals of the same paths can differ by.
_ROUNDING = 1e-5


def lfmmi_loss(
    scores: Float[Array, "batch frames columns"],
    lengths: Int[Array, " batch"],
    numerators: Automaton,
    denominator: Automaton,
    zero_infinity: bool = False,
    *,
    leak: float = 0.0,
    low_memory: bool = False,
) -> Float[Array, " batch"]:
    """Each sequence's log total over the denominator, minus that over its numerator.

    The loss is never negative if each numerator holds a subset of the denominator's paths with their weights, as
    `restrict` makes it. Where either graph has no path, it is `+inf`, or 0 with `zero_infinity`, and has no gradient.
    `leak` applies to the denominator; it and `low_memory` are explained at `forward_backward`.
    """
    accepted = forward_backward(numerators, scores, lengths, low_memory=low_memory).log_total
    everything = forward_backward(denominator, scores, lengths, leak=leak, low_memory=low_memory).log_total
    loss = everything - accepted
    # Only rounding is lifted to zero: a loss well below it tells of graphs that do not match.
    is_rounding = (loss < 0) & (-loss < _ROUNDING * (1 + jnp.abs(accepted)))
    loss -= jax.lax.stop_gradient(jnp.where(is_rounding, loss, 0))
    return jnp.where(jnp.minimum(accepted, everything) == -jnp.inf, jnp.where(zero_infinity, 0, jnp.inf), loss)
