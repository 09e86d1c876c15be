"""RLTT: GRPO's rollouts and advantages, with credit for every depth of a looped model."""

from pathlib import Path
from typing import Any, Literal

from pydantic import NonNegativeFloat

from jaxprefix.errors import UnsupportedError
from jaxprefix.language.cotangents import differentiate
from jaxprefix.objectives import TrajectoryLoss
from jaxprefix.programs import Replay
from jaxprefix.rollouts.agent_config import AgentConfig
from jaxprefix.settings import fields_from
from jaxprefix.tasks.episodes import EpisodeTask

__all__ = ["RLTT"]


class RLTTConfig(AgentConfig):
    task: Literal["rltt"] = "rltt"
    """What to train."""
    depth_weighting: Literal["uniform", "progressive", "exit_distribution"] = "uniform"
    """Weight the depths equally, by `depth ** progressive_alpha`, or by Ouro's exit distribution for each token."""
    progressive_alpha: NonNegativeFloat = 1.0
    """The exponent of progressive weights."""
    train_exit_gate: bool = False
    """Differentiate through the exit distribution; otherwise it is a constant."""
    entropy_coef: NonNegativeFloat = 0.0
    """The weight of a bonus for the last depth's entropy."""
    normalization: Literal["token", "response"] = "token"
    """Average over all the step's tokens, or within each response first."""


class RLTT(EpisodeTask):
    """Completions are sampled from the last depth."""

    Config = RLTTConfig

    def __init__(self, config: RLTTConfig, model_files: Path | None) -> None:
        super().__init__(config, model_files, all_depths=True, regularized=config.beta + config.entropy_coef > 0)
        if config.depth_weighting == "exit_distribution" and self._arch.exit_threshold is None:
            raise UnsupportedError("depth_weighting=exit_distribution needs a model with an exit gate, such as Ouro.")
        self._loss = fields_from(TrajectoryLoss, config)

    def _objective(self, replay: Replay, **constants: Any) -> tuple[dict[str, float], dict]:
        del constants["old_logprobs"]  # Each rollout serves one step, so there is no older policy.
        readouts = {name: getattr(replay, name) for name in ("logprobs", "entropy", "exit_distribution")}
        return differentiate(self._loss, readouts, **constants)
