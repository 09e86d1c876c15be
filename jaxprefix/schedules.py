"""The learning rate's schedule, as transformers' `Trainer` sets it up."""

import math
from typing import Annotated, Any, Literal

import optax
import pydantic
from pydantic import NonNegativeFloat

from jaxprefix.settings import Section

__all__ = ["ScheduleConfig", "StepsOrShare", "in_steps"]


def _whole_from_one(value: float) -> float:
    if 0 < value < 1:
        return value
    if not value.is_integer():
        raise ValueError(f"expected a whole number of steps, or a share of the run below 1, got {value}.")
    return int(value)


StepsOrShare = Annotated[
    NonNegativeFloat, pydantic.AfterValidator(_whole_from_one), pydantic.PlainSerializer(lambda x: x, return_type=Any)
]
"""A number of steps or, below 1, a share of the run."""


def in_steps(value: float, max_steps: int) -> int:
    """Turn a `StepsOrShare` into steps. A share is rounded up, and so is at least one step."""
    if 0 < value < 1:
        return max(math.ceil(value * max_steps), 1)
    return int(value)


class ScheduleConfig(Section):
    learning_rate: NonNegativeFloat = 1e-6
    """The peak learning rate."""
    lr_scheduler_type: Literal["linear", "cosine", "constant", "constant_with_warmup"] = "linear"
    """How the rate falls to 0 at the last step. `constant` has no warm-up."""
    warmup_steps: StepsOrShare = 0
    """The steps over which the rate rises from 0. A value below 1 is a share of the run."""

    def schedule(self, max_steps: int) -> optax.Schedule:
        rate, kind = self.learning_rate, self.lr_scheduler_type
        warmup = 0 if kind == "constant" else in_steps(self.warmup_steps, max_steps)
        remaining = max(max_steps - warmup, 1)
        decays = {
            "linear": optax.linear_schedule(rate, 0, remaining),
            "cosine": optax.cosine_decay_schedule(rate, remaining),
        }
        decay = decays.get(kind, optax.constant_schedule(rate))
        return optax.join_schedules([optax.linear_schedule(0, rate, warmup), decay], [warmup]) if warmup else decay
