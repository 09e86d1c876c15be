"""The config keys for sampling and rewarding completions, under TRL's names and with its defaults."""

from typing import Annotated, Literal, Self

import pydantic
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from jaxprefix.language.completer import StopConfig
from jaxprefix.language.config import LanguageConfig
from jaxprefix.objectives.advantages import RewardScale
from jaxprefix.plugins import passed_in_python
from jaxprefix.rollouts.reward_files import RewardFunction, rewards_fingerprint
from jaxprefix.settings import Several

__all__ = ["GroupConfig", "RolloutConfig", "SamplingConfig"]


def _all_different(completions: list, **_: object) -> list[float]:
    return [number**0.5 for number in range(len(completions))]


class SamplingConfig(LanguageConfig, StopConfig):
    num_generations: PositiveInt = 1
    """The completions for each prompt."""
    max_completion_length: PositiveInt = 512
    """The most tokens in a completion."""
    kv_budget: PositiveInt | None = None
    """The most tokens cached at once in sampling, on each data shard; rows past it wait. By default, set by memory."""
    temperature: PositiveFloat = 1.0
    """The logits are divided by this, in sampling and in scoring alike."""
    top_k: NonNegativeInt = 0
    """Sample from only this many of the likeliest tokens; 0 for all. A policy loss scores under the filters too."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    """Sample from the fewest tokens that hold this much probability."""
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    """Sample from tokens at least this many times as likely as the likeliest."""

    @property
    def filters(self) -> dict[str, float]:
        """The sampling filters that are switched on."""
        values = {"top_k": self.top_k, "top_p": self.top_p, "min_p": self.min_p or 0}
        off = {"top_k": 0, "top_p": 1, "min_p": 0}
        return {name: value for name, value in values.items() if value != off[name]}

    @property
    def prompts_per_step(self) -> int:
        return self.rows_per_step // self.num_generations

    def memory_keys(self) -> list[str]:
        return ["kv_budget", *super().memory_keys()]

    @pydantic.model_validator(mode="after")
    def _groups_fill_the_batch(self) -> Self:
        if self.rows_per_step % self.num_generations:
            raise ValueError(
                f"per_device_train_batch_size times gradient_accumulation_steps is {self.rows_per_step} completions, "
                f"which must be a multiple of num_generations, {self.num_generations}."
            )
        return self


class RolloutConfig(SamplingConfig):
    reward_funcs: Several[str | RewardFunction]
    """Each is `exact_match`, `numeric_answer`, `file.py:function`, an import path, a reward model or, in Python, a
    function. The first decides the accuracy."""
    reward_weights: Several[float] | None = None
    """A weight for each reward function; by default 1."""
    reward_timeout: PositiveFloat | None = None
    """The most seconds for one call of a reward function. Past it the run saves and stops. By default, no limit."""
    num_generations: int = Field(default=8, ge=2)
    """The completions for each prompt."""
    share_latent: Literal["batch", "group", "none"] = "batch"
    """Which of Huginn's samples start from one latent, and so can share their prefixes."""
    beta: NonNegativeFloat = 0.0
    """The weight of the KL divergence from the frozen starting model. At 0 no reference is loaded."""
    mask_truncated_completions: bool = False
    """Leave completions that reach the length limit out of the loss, and out of its denominator."""

    @property
    def has_environment(self) -> bool:
        return False

    def fingerprints(self) -> dict[str, str | None]:
        return super().fingerprints() | {"reward_funcs": rewards_fingerprint(self.reward_funcs)}

    def at_its_heaviest(self) -> Self:
        """Every completion has a gradient, and no reward of the user's is called."""
        keys = {"reward_funcs": (_all_different,), "reward_weights": None, "mask_truncated_completions": False}
        return self.model_copy(update=keys)

    @pydantic.field_serializer("reward_funcs")
    def _name_functions(self, functions: tuple[str | RewardFunction, ...]) -> list[str]:
        return [each if isinstance(each, str) else passed_in_python(each) for each in functions]

    @pydantic.model_validator(mode="after")
    def _rewards_have_weights(self) -> Self:
        if not self.reward_funcs and not self.has_environment:
            raise ValueError("reward_funcs must name at least one function.")
        if self.reward_weights is not None and len(self.reward_weights) != len(self.reward_funcs):
            raise ValueError(f"reward_weights needs one weight for each of the {len(self.reward_funcs)} reward_funcs.")
        return self


class GroupConfig(RolloutConfig):
    scale_rewards: RewardScale = "group"
    """Divide advantages by the group's standard deviation, the batch's, or nothing."""

    @pydantic.field_validator("scale_rewards", mode="before")
    @classmethod
    def _as_trl_reads_booleans(cls, value: object) -> object:
        return {"true": "group", "false": "none"}.get(str(value).lower(), value)
