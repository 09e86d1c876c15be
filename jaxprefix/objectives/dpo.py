"""Direct preference optimisation (Rafailov et al., 2023), with TRL's variants and metrics."""

import dataclasses
from typing import Literal

import chex
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxprefix.objectives.options import check_choices

__all__ = ["PreferenceLoss"]


@dataclasses.dataclass(frozen=True)
class PreferenceLoss:
    """A loss on `z`, by how much more the chosen answer has gained on the reference than the rejected one.

    Attributes:
        loss_type: "sigmoid" is `-log sigmoid(beta z)`. "ipo" is `(z - 1 / (2 beta)) ** 2`, with gains per token.
        beta: The higher it is, the closer the model stays to the reference.
        label_smoothing: The chance that a label is wrong. "sigmoid" mixes in the loss of the flipped label
            (conservative DPO); "robust" takes it away, which makes the loss unbiased.

    Example:
        >>> logprobs = jnp.array([[-1.0, -3.0]])  # The chosen answer's, then the rejected one's.
        >>> loss, metrics = jp.objectives.PreferenceLoss()(logprobs, logprobs, jnp.array([[2, 2]]))
        >>> round(float(loss), 3)  # At the reference it is log 2.
        0.693
    """

    loss_type: Literal["sigmoid", "ipo", "robust"] = "sigmoid"
    beta: float = 0.1
    label_smoothing: float = 0.0

    def __post_init__(self) -> None:
        check_choices(self)

    def __call__(
        self, logprobs: Float[Array, "B 2"], reference_logprobs: Float[Array, "B 2"], lengths: Int[Array, "B 2"]
    ) -> tuple[Float[Array, ""], dict[str, Float[Array, ""]]]:
        """Average the loss and its metrics over pairs, given the chosen and the rejected answer's log-probability."""
        chex.assert_equal_shape([logprobs, reference_logprobs, lengths])
        gains = logprobs - reference_logprobs
        wrong = self.label_smoothing
        chosen, rejected = self.beta * gains.T
        kept = jax.nn.softplus(rejected - chosen)
        flipped = jax.nn.softplus(chosen - rejected)
        if self.loss_type == "ipo":
            per_token = gains / lengths.astype(jnp.float32)
            losses = (per_token[:, 0] - per_token[:, 1] - 0.5 / self.beta) ** 2
        elif self.loss_type == "robust":
            losses = ((1 - wrong) * kept - wrong * flipped) / (1 - 2 * wrong)
        else:
            losses = (1 - wrong) * kept + wrong * flipped
        metrics = {
            "rewards/chosen": chosen,
            "rewards/rejected": rejected,
            "rewards/margins": chosen - rejected,
            "rewards/accuracies": chosen > rejected,
            "logps/chosen": logprobs[:, 0],
            "logps/rejected": logprobs[:, 1],
        }
        return losses.mean(), {name: values.mean() for name, values in metrics.items()}
