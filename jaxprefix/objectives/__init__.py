"""Losses as pure functions of scores. They need no model, so a task of your own can call them."""

from jaxprefix.objectives.advantages import branching_advantages, group_advantages, leave_one_out_advantages
from jaxprefix.objectives.distillation import divergence, sampled_token_loss
from jaxprefix.objectives.dpo import PreferenceLoss
from jaxprefix.objectives.grpo import PolicyLoss
from jaxprefix.objectives.rloo import ReinforceLoss
from jaxprefix.objectives.rltt import TrajectoryLoss

__all__ = [
    "PolicyLoss",
    "PreferenceLoss",
    "ReinforceLoss",
    "TrajectoryLoss",
    "branching_advantages",
    "divergence",
    "group_advantages",
    "leave_one_out_advantages",
    "sampled_token_loss",
]
