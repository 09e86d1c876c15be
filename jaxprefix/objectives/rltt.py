"""RLTT (arXiv 2602.10520): a policy gradient that credits every depth of a looped model."""

import dataclasses
from typing import Literal

import chex
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxprefix.objectives.options import check_choices

__all__ = ["TrajectoryLoss"]


@dataclasses.dataclass(frozen=True)
class TrajectoryLoss:
    """`-A sum_r w_r log p_r + beta KL - entropy_coef H` for each token, with KL and `H` taken at the last depth.

    Attributes:
        depth_weighting: `w_r` is equal, grows as `r ** progressive_alpha`, or is each token's exit distribution.
        train_exit_gate: Let the gradient reach the exit distribution; otherwise it is a constant.
        beta, entropy_coef: The weights of the KL divergence from the reference, and of the entropy bonus.
        normalization: Average over all the step's tokens, or within each response and then over those with a token.

    Example:
        >>> logprobs = jnp.array([[[-2.0]], [[-1.0]]])  # One token, read after each of two loops.
        >>> mask = jnp.array([[True]])
        >>> loss, metrics = jp.objectives.TrajectoryLoss()(logprobs, 0 * logprobs, None, None, jnp.ones(1), mask)
        >>> float(loss)
        1.5
    """

    depth_weighting: Literal["uniform", "progressive", "exit_distribution"] = "uniform"
    progressive_alpha: float = 1.0
    train_exit_gate: bool = False
    beta: float = 0.0
    entropy_coef: float = 0.0
    normalization: Literal["token", "response"] = "token"

    def __post_init__(self) -> None:
        check_choices(self)

    def _depth_weights(self, depth: int) -> Float[Array, " depth"]:
        alpha = self.progressive_alpha if self.depth_weighting == "progressive" else 0
        weights = (jnp.arange(1.0, depth + 1) / depth) ** alpha
        return weights / weights.sum()

    def __call__(
        self,
        logprobs: Float[Array, "depth B R"],
        entropy: Float[Array, "depth B R"],
        exit_distribution: Float[Array, "depth B R"] | None,
        reference_logprobs: Float[Array, "B R"] | None,
        advantages: Float[Array, " B"] | Float[Array, "B R"],
        mask: Bool[Array, "B R"],
    ) -> tuple[Float[Array, ""], dict[str, Float[Array, ""]]]:
        """Compute the loss of a whole step, and its metrics, among them each depth's own policy loss."""
        chex.assert_equal_shape([logprobs[-1], entropy[-1], mask])
        chex.assert_shape(advantages, mask.shape[: max(advantages.ndim, 1)])
        shares = mask.astype(jnp.float32)
        if self.normalization == "response":
            shares /= jnp.maximum(shares.sum(axis=1, keepdims=True), 1)
        shares /= jnp.maximum(shares.sum(), 1)

        weights = self._depth_weights(len(logprobs))[:, None, None]
        if self.depth_weighting == "exit_distribution":
            assert exit_distribution is not None
            weights = exit_distribution if self.train_exit_gate else lax.stop_gradient(exit_distribution)
        policy = -(shares * advantages.reshape(len(mask), -1))[None] * logprobs
        metrics = {f"loss/depth_{r}": loss for r, loss in enumerate(policy.sum(axis=(1, 2)), start=1)}
        loss = (weights * policy).sum() - self.entropy_coef * (shares * entropy[-1]).sum()
        if reference_logprobs is not None:
            gap = jnp.where(mask, reference_logprobs - logprobs[-1], 0)
            metrics["kl"] = (shares * (jnp.expm1(gap) - gap)).sum()
            loss += self.beta * metrics["kl"]
        return loss, metrics
