"""The softmax over the classes, in the parts that CTC and the transducer need."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxprefix.automata.wide import plain_exp

__all__ = ["Softmax", "softmax_parts", "with_stored_gradient"]


class Softmax(NamedTuple):
    """A softmax that is not yet divided out.

    Attributes:
        peaks: The largest logit of each row.
        exponentials: `exp(logits - peaks)`.
        norms: The sum of each row's exponentials. It is 1 if all logits are `-inf`, and NaN if one is NaN or `+inf`.
    """

    peaks: Float[Array, "*rows"]
    exponentials: Float[Array, "*rows classes"]
    norms: Float[Array, "*rows"]


def softmax_parts(logits: Float[Array, "*rows classes"], is_real: Bool[Array, "*rows"]) -> Softmax:
    """Compute the softmax in float32. Rows that are not real are padding, and the caller must mask their results."""
    # The values need no mask, but a NaN in the padding's derivative would survive multiplication by zero.
    logits = jnp.where(is_real[..., None], logits, jax.lax.stop_gradient(logits)).astype(jnp.float32)
    peaks = jnp.max(jax.lax.stop_gradient(logits), axis=-1)
    peaks = jnp.where(peaks == -jnp.inf, 0, peaks)
    exponentials = plain_exp(logits - peaks[..., None])
    norms = exponentials.sum(-1)
    return Softmax(peaks, exponentials, jnp.where(norms == 0, 1, norms))


def with_stored_gradient(
    tangent: Float[Array, "*rows classes"], at_most_one: Float[Array, "*rows classes"]
) -> Float[Array, "*rows classes"]:
    """Return the logits' tangent as it is, but make XLA compute their gradient once and store it.

    The layer that made the logits reads their gradient twice, once transposed. On a CPU, XLA would compute it again in
    the transposed order, which takes several times as long as the whole loss. `lax.optimization_barrier` is removed
    too early to prevent that, but XLA never repeats a division. So this divides by ones that it cannot see through.
    They are made from `at_most_one`, which should be an array that the gradient reads anyway.
    """
    ones = jnp.where(at_most_one > 2, 2, 1).astype(jnp.float32)
    return tangent.astype(jnp.float32) / ones
