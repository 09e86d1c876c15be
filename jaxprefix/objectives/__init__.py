"""Losses as pure functions of scores."""

from jaxprefix.objectives.choice import choice_loss, constrained_logprobs
from jaxprefix.objectives.dpo import PreferenceLoss
from jaxprefix.objectives.grpo import PolicyLoss, RewardScale, group_advantages, mean_and_std
from jaxprefix.objectives.rltt import TrajectoryLoss

__all__ = [
    "PolicyLoss",
    "PreferenceLoss",
    "RewardScale",
    "TrajectoryLoss",
    "choice_loss",
    "constrained_logprobs",
    "group_advantages",
    "mean_and_std",
]
