"""The clipped policy loss of GRPO (Shao et al., 2024), with TRL's variants and metrics."""

import dataclasses
from typing import Literal

import chex
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxprefix.objectives.options import check_choices

__all__ = ["PolicyLoss", "clipped_objective"]

_CISPO_LIMIT = 5.0


@dataclasses.dataclass(frozen=True)
class PolicyLoss:
    """`-min(r A, clip(r) A) + beta KL` for each token, where `r` is the ratio to the policy that sampled it.

    Attributes:
        loss_type: How tokens are averaged: "grpo" within each completion and then over them, "dapo" over all tokens,
            "dr_grpo" over all `R` places of every completion, filled or not. "cispo" averages as "dapo" does, but its
            loss is `-min(r, epsilon_high) A log p` with the first factor held constant, so no token loses its gradient.
        epsilon, epsilon_high: `r` is clipped to between `1 - epsilon` and `1 + epsilon_high`. The second is by default
            the first, and 5 for "cispo".
        beta: The weight of the KL divergence from the reference.
        importance_sampling_level: With "sequence", `r` is the geometric mean over the completion (GSPO).
        use_bias_correction_kl: Weight the k3 estimate of KL by each token's ratio.

    Example:
        >>> logprobs = jnp.array([[-1.0, -2.0], [-0.5, 0.0]])
        >>> mask = jnp.array([[True, True], [True, False]])
        >>> loss, metrics = jp.objectives.PolicyLoss()(logprobs, logprobs, None, jnp.array([1.0, -1.0]), mask)
        >>> round(float(loss), 3)
        -0.333
    """

    loss_type: Literal["grpo", "dapo", "dr_grpo", "cispo"] = "dapo"
    epsilon: float = 0.2
    epsilon_high: float | None = None
    beta: float = 0.0
    importance_sampling_level: Literal["token", "sequence"] = "token"
    use_bias_correction_kl: bool = True

    def __post_init__(self) -> None:
        check_choices(self)

    def __call__(
        self,
        logprobs: Float[Array, "B R"],
        old_logprobs: Float[Array, "B R"],
        reference_logprobs: Float[Array, "B R"] | None,
        advantages: Float[Array, " B"] | Float[Array, "B R"],
        mask: Bool[Array, "B R"],
        weights: Float[Array, "B R"] | None = None,
    ) -> tuple[Float[Array, ""], dict[str, Float[Array, ""]]]:
        """Compute the loss of a whole step, and its metrics.

        Args:
            logprobs: Each sampled token's log-probability under the model that is trained.
            old_logprobs: The same under the model that sampled it. No gradient passes through them.
            reference_logprobs: The same under the reference, or None for no KL term.
            advantages: One for each completion, or one for each token.
            mask: The completions' tokens.
            weights: How much each token counts in the averages; by default 1.
        """
        chex.assert_equal_shape([logprobs, old_logprobs, mask])
        chex.assert_shape(advantages, logprobs.shape[: advantages.ndim])
        weights = jnp.where(mask, 1.0 if weights is None else weights, 0.0)
        advantage = advantages.reshape(len(mask), -1)
        lengths = jnp.maximum(mask.sum(axis=1, keepdims=True, dtype=jnp.float32), 1)
        by_token = weights / jnp.where(weights.any(), weights.sum(), 1)
        by_sequence = weights / lengths / len(weights)

        token_log_ratio = jnp.where(mask, logprobs - lax.stop_gradient(old_logprobs), 0)
        if self.importance_sampling_level == "sequence":
            ratio = jnp.exp(token_log_ratio.sum(axis=1, keepdims=True) / lengths)
            shares = by_sequence
        else:
            ratio = jnp.exp(token_log_ratio)
            shares = by_token

        if self.loss_type == "cispo":
            limit = _CISPO_LIMIT if self.epsilon_high is None else self.epsilon_high
            losses = -lax.stop_gradient(jnp.minimum(ratio, limit)) * advantage * jnp.where(mask, logprobs, 0)
            clipped = {"cispo_clip_ratio": (ratio > limit) & (advantage > 0)}
        else:
            losses, clipped = clipped_objective(ratio, advantage, self.epsilon, self.epsilon_high)
        metrics = {name: jnp.where(where, shares, 0).sum() for name, where in clipped.items()}

        if reference_logprobs is not None:
            gap = jnp.where(mask, reference_logprobs - logprobs, 0)
            kl = jnp.expm1(gap) - gap
            if self.use_bias_correction_kl:
                kl *= jnp.exp(token_log_ratio)
            losses += self.beta * kl
            metrics["kl"] = (kl * by_token).sum()

        averaging = {"grpo": by_sequence, "dapo": by_token, "cispo": by_token, "dr_grpo": weights / weights.size}
        return (losses * averaging[self.loss_type]).sum(), metrics


def clipped_objective(
    ratio: Float[Array, "..."], advantage: Float[Array, "..."], epsilon: float, epsilon_high: float | None
) -> tuple[Float[Array, "..."], dict[str, Bool[Array, "..."]]]:
    """PPO's loss `-min(r A, clip(r) A)`, and where it was clipped, under the names of TRL's metrics."""
    low = 1 - epsilon
    high = 1 + (epsilon if epsilon_high is None else epsilon_high)
    too_low = (ratio < low) & (advantage < 0)
    too_high = (ratio > high) & (advantage > 0)
    losses = -advantage * jnp.where(too_low, low, jnp.where(too_high, high, ratio))
    clipped = {"low": too_low, "high": too_high, "region": too_low | too_high}
    return losses, {f"clip_ratio/{name}_mean": where for name, where in clipped.items()}
