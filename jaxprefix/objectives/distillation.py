"""The losses of on-policy distillation (Agarwal et al., 2024)."""

import math

import chex
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxprefix.errors import InputError

__all__ = ["divergence", "sampled_token_loss"]


def divergence(
    logits: Float[Array, "... V"], teacher_logits: Float[Array, "... V"], beta: float = 1.0
) -> Float[Array, "..."]:
    """The divergence, in nats, between a student's and a teacher's distribution over the whole vocabulary.

    Args:
        logits, teacher_logits: Finite logits, already divided by any temperature.
        beta: 1 gives the reverse KL, `KL(student, teacher)`, and 0 the forward KL. A value between them gives the
            generalised Jensen-Shannon divergence, `beta KL(teacher, m) + (1 - beta) KL(student, m)`, for the mixture
            `m = beta teacher + (1 - beta) student`.

    Example:
        >>> student, teacher = jnp.log(jnp.array([[0.5, 0.5], [0.9, 0.1]]))
        >>> round(float(jp.objectives.divergence(student, teacher)), 3)
        0.511
    """
    chex.assert_equal_shape([logits, teacher_logits])
    if not 0 <= beta <= 1:
        raise InputError(f"beta must be from 0 to 1, got {beta}.")
    student = jax.nn.log_softmax(logits)
    teacher = jax.nn.log_softmax(teacher_logits)
    if beta == 1:
        return _kl(student, teacher)
    if beta == 0:
        return _kl(teacher, student)
    mixture = jnp.logaddexp(teacher + math.log(beta), student + math.log1p(-beta))
    return beta * _kl(teacher, mixture) + (1 - beta) * _kl(student, mixture)


def sampled_token_loss(
    logprobs: Float[Array, "..."], teacher_logprobs: Float[Array, "..."], mask: Bool[Array, "..."]
) -> Float[Array, ""]:
    """Estimate the mean reverse KL, and its gradient, from tokens that the student has sampled.

    The value is the mean of `log student - log teacher`. The gradient is the policy gradient in which the negative of
    that difference is each token's advantage. In expectation it is the gradient of `divergence` at `beta=1`.

    Args:
        logprobs, teacher_logprobs: Each sampled token's log-probability under the student and under the teacher.
        mask: The sampled tokens.

    Example:
        >>> student, teacher = jnp.array([[-1.0, -2.0], [-1.5, -2.0]])
        >>> loss, gradient = jax.value_and_grad(jp.objectives.sampled_token_loss)(student, teacher, jnp.ones(2, bool))
        >>> float(loss), gradient.tolist()
        (0.25, [0.25, 0.0])
    """
    chex.assert_equal_shape([logprobs, teacher_logprobs, mask])
    logprobs = jnp.where(mask, logprobs, 0)
    log_ratio = lax.stop_gradient(jnp.where(mask, logprobs - teacher_logprobs, 0))
    one_with_score = jnp.exp(logprobs - lax.stop_gradient(logprobs))  # It is 1, and has the derivative of `logprobs`.
    return (log_ratio * one_with_score).sum() / jnp.maximum(mask.sum(dtype=jnp.float32), 1)


def _kl(log_p: Float[Array, "... V"], log_q: Float[Array, "... V"]) -> Float[Array, "..."]:
    return (jnp.exp(log_p) * (log_p - log_q)).sum(axis=-1)
