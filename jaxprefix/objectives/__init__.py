"""Losses as pure functions of scores."""

from jaxprefix.objectives.grpo import PolicyLoss, RewardScale, group_advantages, mean_and_std

__all__ = ["PolicyLoss", "RewardScale", "group_advantages", "mean_and_std"]
