"""Group-relative policy optimisation, under TRL's names and with its defaults."""

from pathlib import Path
from typing import Any, Literal, Self

import pydantic
from pydantic import NonNegativeFloat, PositiveInt

from jaxprefix.language.candidates import CandidateConfig
from jaxprefix.language.cotangents import differentiate
from jaxprefix.objectives import PolicyLoss
from jaxprefix.programs import Replay
from jaxprefix.rollouts.agent_config import AgentConfig
from jaxprefix.settings import fields_from
from jaxprefix.tasks.episodes import EpisodeTask

__all__ = ["GRPO"]


class GRPOConfig(AgentConfig, CandidateConfig):
    task: Literal["grpo"] = "grpo"
    """What to train."""
    loss_type: Literal["grpo", "dapo", "dr_grpo", "cispo"] = "dapo"
    """Average within completions first, over all tokens, or over `max_completion_length` places each. `cispo`
    averages over all tokens, and caps each one's weight in place of clipping its gradient away."""
    importance_sampling_level: Literal["token", "sequence"] = "token"
    """Clip each token's probability ratio, or their geometric mean over the completion."""
    epsilon: NonNegativeFloat = 0.2
    """Clip probability ratios below `1 - epsilon`."""
    epsilon_high: NonNegativeFloat | None = None
    """Clip probability ratios above `1 + epsilon_high`; by default `epsilon`. `cispo` caps them at this, or at 5."""
    use_bias_correction_kl: bool = True
    """Weight each token's KL estimate by its probability ratio."""
    entropy_coef: NonNegativeFloat = 0.0
    """The weight of a bonus for the mean entropy at the sampled tokens."""
    num_iterations: PositiveInt = 1
    """The optimizer steps on each rollout."""

    @pydantic.model_validator(mode="after")
    def _candidates_are_sampled_whole(self) -> Self:
        unsupported = list(self.filters)
        if self.share_latent == "none":
            unsupported.append("share_latent=none")
        if self.entropy_coef:
            unsupported.append("entropy_coef")
        if self.plays_episodes:
            unsupported.append("An episode with tools or an environment")
        if unsupported and (self.choices or self.choices_file or self.choices_column):
            raise ValueError(f"{unsupported[0]} is not implemented for rollouts within a set of choices.")
        return self


class GRPO(EpisodeTask):
    """The clipped policy gradient on group-relative advantages."""

    Config = GRPOConfig
    config: GRPOConfig

    def __init__(self, config: GRPOConfig, model_files: Path | None) -> None:
        regularized = config.beta + config.entropy_coef > 0
        super().__init__(config, model_files, iterations=config.num_iterations, choices=config, regularized=regularized)
        self._loss = fields_from(PolicyLoss, config)

    def _objective(self, replay: Replay, **constants: Any) -> tuple[dict[str, float], dict]:
        metrics, cotangents = differentiate(self._loss, {"logprobs": replay.logprobs}, **constants)
        if self.config.entropy_coef:
            mask = constants["mask"]
            cotangents["entropy"] = -self.config.entropy_coef * mask / max(mask.sum(), 1)
            metrics["policy_loss"] = metrics["loss"]
            metrics["loss"] += float((cotangents["entropy"] * replay.entropy).sum())
        return metrics, cotangents
