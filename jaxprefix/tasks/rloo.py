"""REINFORCE with a leave-one-out baseline, under TRL's names and with its defaults."""

from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import pydantic
from jaxtyping import Float
from pydantic import Field, NonNegativeFloat, PositiveInt

from jaxprefix.language.cotangents import differentiate
from jaxprefix.objectives import ReinforceLoss, leave_one_out_advantages
from jaxprefix.objectives.advantages import mean_and_std
from jaxprefix.programs import Replay
from jaxprefix.rollouts.config import RolloutConfig
from jaxprefix.rollouts.policies import ScoreCompletions
from jaxprefix.settings import fields_from
from jaxprefix.tasks.rollouts import Rollout, RolloutTask

__all__ = ["RLOO"]


class RLOOConfig(RolloutConfig):
    task: Literal["rloo"] = "rloo"
    """What to train."""
    num_generations: int = Field(default=2, ge=2)
    """The completions for each prompt."""
    beta: NonNegativeFloat = 0.05
    """A completion's reward is lowered by this times its log-ratio to the frozen starting model."""
    epsilon: NonNegativeFloat = 0.2
    """Clip probability ratios below `1 - epsilon`."""
    epsilon_high: NonNegativeFloat | None = None
    """Clip probability ratios above `1 + epsilon_high`; by default `epsilon`."""
    num_iterations: PositiveInt = 1
    """The optimizer steps on each rollout."""
    normalize_advantages: bool = False
    """Give the advantages of a batch the mean 0 and the standard deviation 1."""
    reward_clip_range: tuple[float, float] | None = None
    """The least and the greatest reward. One outside them is clipped, before the KL penalty."""

    @pydantic.model_validator(mode="after")
    def _range_is_in_order(self) -> Self:
        if self.reward_clip_range and self.reward_clip_range[0] > self.reward_clip_range[1]:
            raise ValueError("reward_clip_range must give the least reward first, and then the greatest.")
        return self


class RLOO(RolloutTask):
    """A whole completion is one action. Its baseline is the mean reward of the others in its group."""

    Config = RLOOConfig

    def __init__(self, config: RLOOConfig, model_files: Path | None) -> None:
        super().__init__(config, model_files, iterations=config.num_iterations, regularized=False)
        self._loss = fields_from(ReinforceLoss, config)

    def _advantages(
        self, rewards: Float[np.ndarray, "groups n"], rollout: Rollout, score: ScoreCompletions
    ) -> tuple[Float[np.ndarray, "groups n"], dict[str, float]]:
        config = self.config
        metrics = {}
        if config.reward_clip_range:
            rewards = np.clip(rewards, *config.reward_clip_range)
        if config.beta:
            log_ratios = (score(rollout.completions)[0].logprobs - rollout.reference_logprobs).sum(axis=1)
            metrics["kl"] = float(log_ratios.sum() / max(sum(map(len, rollout.completions)), 1))
            rewards = rewards - config.beta * log_ratios.reshape(rewards.shape)
        metrics["frac_reward_zero_std"] = float(np.mean(np.isclose(mean_and_std(rewards)[1], 0)))
        return leave_one_out_advantages(rewards, normalize=config.normalize_advantages), metrics

    def _objective(self, replay: Replay, **constants: Any) -> tuple[dict[str, float], dict]:
        del constants["reference_logprobs"]  # The reference has acted on the rewards already.
        return differentiate(self._loss, {"logprobs": replay.logprobs}, **constants)
