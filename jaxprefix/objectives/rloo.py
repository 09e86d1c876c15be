"""The policy loss of RLOO (Ahmadian et al., 2024), as TRL clips it."""

import dataclasses

import chex
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxprefix.objectives.grpo import clipped_objective

__all__ = ["ReinforceLoss"]


@dataclasses.dataclass(frozen=True)
class ReinforceLoss:
    """`-min(r A, clip(r) A)` for each completion, where `r` is the ratio of the whole completion's probabilities.

    On the policy that sampled, its gradient is REINFORCE's.

    Attributes:
        epsilon, epsilon_high: `r` is clipped to between `1 - epsilon` and `1 + epsilon_high`. The second is by default
            the first.

    Example:
        >>> logprobs = jnp.array([[-1.0, -2.0], [-0.5, 0.0]])
        >>> mask = jnp.array([[True, True], [True, False]])
        >>> def loss(x):
        ...     return jp.objectives.ReinforceLoss()(x, logprobs, jnp.array([1.0, -1.0]), mask)[0]
        >>> jax.grad(loss)(logprobs).tolist()
        [[-0.5, -0.5], [0.5, 0.0]]
    """

    epsilon: float = 0.2
    epsilon_high: float | None = None

    def __call__(
        self,
        logprobs: Float[Array, "B R"],
        old_logprobs: Float[Array, "B R"],
        advantages: Float[Array, " B"],
        mask: Bool[Array, "B R"],
    ) -> tuple[Float[Array, ""], dict[str, Float[Array, ""]]]:
        """Average the loss and its metrics over the completions. The arguments are those of `PolicyLoss`."""
        chex.assert_equal_shape([logprobs, old_logprobs, mask])
        chex.assert_shape(advantages, logprobs.shape[:1])
        ratio = jnp.exp(jnp.where(mask, logprobs - lax.stop_gradient(old_logprobs), 0).sum(axis=1))
        losses, clipped = clipped_objective(ratio, advantages, self.epsilon, self.epsilon_high)
        return losses.mean(), {name: where.mean() for name, where in clipped.items()}
