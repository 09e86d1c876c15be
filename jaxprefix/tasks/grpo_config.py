"""GRPO's config keys, under TRL's names and with its defaults."""

from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from jaxprefix.data import DataConfig
from jaxprefix.objectives import RewardScale
from jaxprefix.settings import Several
from jaxprefix.tasks.language import ModelConfig
from jaxprefix.tasks.rewards import RewardFunction, function_name
from jaxprefix.tasks.task import RunConfig

__all__ = ["GRPOConfig"]

_BOOLEANS = {"true": True, "false": False}


class GRPOConfig(RunConfig):
    task: Literal["grpo"] = "grpo"
    """What to train."""
    model: ModelConfig
    data: DataConfig
    reward_funcs: Several[str | RewardFunction]
    """`exact_match`, `numeric_answer`, `file.py:function` or, in Python, the function. The first decides accuracy."""
    reward_weights: Several[float] | None = None
    """A weight for each reward function; by default 1."""
    per_device_train_batch_size: PositiveInt = 8
    """Completions, not prompts, in a step."""
    gradient_accumulation_steps: PositiveInt = 1
    """Multiplies that number. The whole step is one tree, and `token_budget` is what bounds its memory."""
    per_device_eval_batch_size: PositiveInt = 64
    """Prompts decoded together in evaluation."""
    token_budget: PositiveInt = 2048
    """The most distinct tokens in a microbatch. A step that fits in one is fastest."""
    shuffle_dataset: bool = True
    """Shuffle the training rows anew for each epoch."""
    num_generations: int = Field(default=8, ge=2)
    """Completions for each prompt."""
    max_completion_length: PositiveInt = 512
    """The most tokens in a completion."""
    stop_strings: Several[Annotated[str, Field(min_length=1)]] = ()
    """Text that ends a completion, as the end token does."""
    chat_template_kwargs: dict[str, Any] = Field(default={})
    """Passed to the chat template."""
    temperature: PositiveFloat = 1.0
    """Divides the logits, in sampling and in scoring alike."""
    top_k: NonNegativeInt = 0
    """Sample from only this many of the likeliest tokens; 0 for all."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    """Sample from the fewest tokens that hold this much probability."""
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    """Sample from tokens at least this many times as likely as the likeliest."""
    loss_type: Literal["grpo", "dapo", "dr_grpo"] = "dapo"
    """Average within completions first, over all tokens, or over `max_completion_length` places each."""
    scale_rewards: RewardScale = "group"
    """Divide advantages by the group's standard deviation, the batch's, or nothing."""
    importance_sampling_level: Literal["token", "sequence"] = "token"
    """Clip each token's probability ratio, or their geometric mean over the completion."""
    epsilon: NonNegativeFloat = 0.2
    """Clip ratios below `1 - epsilon`."""
    epsilon_high: NonNegativeFloat | None = None
    """Clip ratios above `1 + epsilon_high`; by default `epsilon`."""
    beta: NonNegativeFloat = 0.0
    """The weight of the KL divergence from the frozen starting model. At 0 no reference is loaded."""
    use_bias_correction_kl: bool = True
    """Weight each token's KL estimate by its probability ratio."""
    num_iterations: PositiveInt = 1
    """Optimizer steps on each rollout."""
    mask_truncated_completions: bool = False
    """Leave completions that reach the length limit out of the loss, and out of its denominator."""

    @property
    def prompts_per_step(self) -> int:
        return self.per_device_train_batch_size * self.gradient_accumulation_steps // self.num_generations

    @pydantic.field_validator("scale_rewards", mode="before")
    @classmethod
    def _as_trl_reads_booleans(cls, value: object) -> object:
        return {"true": "group", "false": "none"}.get(str(value).lower(), value)

    @pydantic.field_validator("chat_template_kwargs")
    @classmethod
    def _restore_booleans(cls, options: dict[str, Any]) -> dict[str, Any]:
        """These have no schema to convert them, and the text "false" would count as true."""
        return {key: _BOOLEANS.get(str(value).lower(), value) for key, value in options.items()}

    @pydantic.field_serializer("reward_funcs")
    def _name_functions(self, functions: tuple[str | RewardFunction, ...]) -> list[str]:
        return [f if isinstance(f, str) else f"<passed in Python: {function_name(f)}>" for f in functions]

    @pydantic.model_validator(mode="after")
    def _sizes_agree(self) -> Self:
        completions = self.per_device_train_batch_size * self.gradient_accumulation_steps
        if completions % self.num_generations:
            raise ValueError(
                f"per_device_train_batch_size times gradient_accumulation_steps is {completions} completions, "
                f"which must be a multiple of num_generations, {self.num_generations}."
            )
        if not self.reward_funcs:
            raise ValueError("reward_funcs must name at least one function.")
        if self.reward_weights is not None and len(self.reward_weights) != len(self.reward_funcs):
            raise ValueError(f"reward_weights needs one weight for each of the {len(self.reward_funcs)} reward_funcs.")
        return self
