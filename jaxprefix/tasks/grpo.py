"""Group-relative policy optimisation, under TRL's names and with its defaults."""

from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import pydantic
from pydantic import NonNegativeFloat, PositiveInt

from jaxprefix.language.candidates import CandidateConfig
from jaxprefix.objectives import PolicyLoss
from jaxprefix.rollouts.config import RolloutConfig
from jaxprefix.rollouts.policies import Scores
from jaxprefix.run_config import RunConfig
from jaxprefix.settings import fields_from
from jaxprefix.tasks.language import differentiate
from jaxprefix.tasks.rollouts import Rollout, RolloutTask

__all__ = ["GRPO"]


class GRPOConfig(RolloutConfig, CandidateConfig):
    task: Literal["grpo"] = "grpo"
    """What to train."""
    loss_type: Literal["grpo", "dapo", "dr_grpo"] = "dapo"
    """Average within completions first, over all tokens, or over `max_completion_length` places each."""
    importance_sampling_level: Literal["token", "sequence"] = "token"
    """Clip each token's probability ratio, or their geometric mean over the completion."""
    epsilon: NonNegativeFloat = 0.2
    """Clip ratios below `1 - epsilon`."""
    epsilon_high: NonNegativeFloat | None = None
    """Clip ratios above `1 + epsilon_high`; by default `epsilon`."""
    use_bias_correction_kl: bool = True
    """Weight each token's KL estimate by its probability ratio."""
    num_iterations: PositiveInt = 1
    """Optimizer steps on each rollout."""

    @pydantic.model_validator(mode="after")
    def _candidates_are_sampled_whole(self) -> Self:
        unsupported = [*self.filters, *(["share_latent=none"] if self.share_latent == "none" else [])]
        if unsupported and (self.choices or self.choices_file or self.choices_column):
            raise ValueError(f"{unsupported[0]} is not implemented for rollouts within a set of choices.")
        return self


class GRPO(RolloutTask):
    """The clipped policy gradient on group-relative advantages; see `Task`."""

    Config: type[RunConfig] = GRPOConfig

    def __init__(self, config: GRPOConfig, model_files: Path | None) -> None:
        super().__init__(
            config, model_files, iterations=config.num_iterations, choices=config, regularized=config.beta > 0
        )
        self._loss = fields_from(PolicyLoss, config)

    def _objective(self, scores: Scores, rollout: Rollout, **constants: Any) -> tuple[dict[str, float], dict]:
        logprobs = scores.read("logprobs")
        rollout.old_logprobs = rollout.old_logprobs or logprobs.tolist()
        old = np.array(rollout.old_logprobs, np.float32)
        return differentiate(self._loss, {"logprobs": logprobs}, old_logprobs=old, **constants)
