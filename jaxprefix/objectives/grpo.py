"""Group-relative advantages and the clipped policy loss (Shao et al., 2024), with TRL's variants and metrics."""

import dataclasses
from typing import Literal

import chex
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

__all__ = ["PolicyLoss", "RewardScale", "group_advantages", "mean_and_std"]

RewardScale = Literal["group", "batch", "none"]


def mean_and_std(rewards: Float[np.ndarray, "... n"]) -> tuple[Float[np.ndarray, "..."], Float[np.ndarray, "..."]]:
    """The mean and sample deviation of the rewards that are not NaN; 0 where there are too few.

    Equal rewards give exactly their value and exactly 0, since the sums are taken of differences from one of them.
    """
    scored = ~np.isnan(rewards)
    count = scored.sum(axis=-1)
    pivot = np.nan_to_num(np.fmax.reduce(rewards, axis=-1))
    mean = pivot + np.nansum(rewards - pivot[..., None], axis=-1) / np.maximum(count, 1)
    return mean, np.sqrt(np.nansum((rewards - mean[..., None]) ** 2, axis=-1) / np.maximum(count - 1, 1))


def group_advantages(rewards: Float[np.ndarray, "groups n"], scale: RewardScale) -> Float[np.ndarray, "groups n"]:
    """Centre each group's rewards and divide by `std + 1e-4`. A NaN is an unscored completion, whose advantage is 0."""
    mean, std = mean_and_std(rewards)
    divisor = {"group": std[:, None] + 1e-4, "batch": mean_and_std(rewards.ravel())[1] + 1e-4, "none": 1}[scale]
    return np.nan_to_num((rewards - mean[:, None]) / divisor).astype(np.float32)


@dataclasses.dataclass(frozen=True)
class PolicyLoss:
    """`-min(r A, clip(r) A) + beta KL` for each token, where `r` is the ratio to the policy that sampled it.

    Attributes:
        loss_type: How tokens are averaged: "grpo" within each completion and then over them, "dapo" over all tokens,
            "dr_grpo" over all `R` places of every completion, filled or not.
        importance_sampling_level: With "sequence", `r` is the geometric mean over the completion (GSPO).
        use_bias_correction_kl: Weight the k3 estimate of KL by each token's ratio.
    """

    loss_type: Literal["grpo", "dapo", "dr_grpo"] = "dapo"
    epsilon: float = 0.2
    epsilon_high: float | None = None
    beta: float = 0.0
    importance_sampling_level: Literal["token", "sequence"] = "token"
    use_bias_correction_kl: bool = True

    def __call__(
        self,
        logprobs: Float[Array, "B R"],
        old_logprobs: Float[Array, "B R"],
        reference_logprobs: Float[Array, "B R"] | None,
        advantages: Float[Array, " B"],
        mask: Bool[Array, "B R"],
    ) -> tuple[Float[Array, ""], dict[str, Float[Array, ""]]]:
        """Compute the loss of a whole step, and its metrics."""
        chex.assert_equal_shape([logprobs, old_logprobs, mask])
        chex.assert_shape(advantages, logprobs.shape[:1])
        weights, advantage = mask.astype(jnp.float32), advantages[:, None]
        lengths = jnp.maximum(weights.sum(axis=1, keepdims=True), 1)
        by_token = weights / jnp.maximum(weights.sum(), 1)
        by_sequence = weights / lengths / len(weights)

        token_log_ratio = log_ratio = jnp.where(mask, logprobs - old_logprobs, 0)
        if self.importance_sampling_level == "sequence":
            log_ratio = log_ratio.sum(axis=1, keepdims=True) / lengths
        ratio = jnp.exp(log_ratio)
        too_low = (ratio < 1 - self.epsilon) & (advantage < 0)
        high = 1 + (self.epsilon if self.epsilon_high is None else self.epsilon_high)
        too_high = (ratio > high) & (advantage > 0)
        losses = -advantage * jnp.where(too_low, 1 - self.epsilon, jnp.where(too_high, high, ratio))

        shares = by_sequence if self.importance_sampling_level == "sequence" else by_token
        clipped = {"low": too_low, "high": too_high, "region": too_low | too_high}
        metrics = {f"clip_ratio/{name}_mean": jnp.where(where, shares, 0).sum() for name, where in clipped.items()}
        if reference_logprobs is not None:
            gap = jnp.where(mask, reference_logprobs - logprobs, 0)
            kl = (jnp.expm1(gap) - gap) * (jnp.exp(token_log_ratio) if self.use_bias_correction_kl else 1)
            losses, metrics["kl"] = losses + self.beta * kl, (kl * by_token).sum()
        averaging = {"grpo": by_sequence, "dapo": by_token, "dr_grpo": weights / weights.size}[self.loss_type]
        return (losses * averaging).sum(), metrics
