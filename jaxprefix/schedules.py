"""The learning rate's schedule, with the names and the values that it has in transformers' `Trainer`."""

import inspect
import json
import math
from collections.abc import Callable
from typing import Annotated, Any, Literal

import jax.numpy as jnp
import optax
import pydantic
from jaxtyping import Array, ArrayLike, Float
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from jaxprefix.errors import InputError
from jaxprefix.settings import Section, suggest

__all__ = ["ScheduleConfig", "StepsOrShare", "in_steps"]

_Curve = Literal["linear", "cosine", "1-sqrt"]
_NEED_A_METRIC = ("reduce_lr_on_plateau", "greedy")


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


# Each schedule is made from the peak rate, the number of warm-up steps and the length of the run. Its keyword-only
# arguments are the `lr_scheduler_kwargs` that it takes.


def _constant(peak: float, warmup: int, max_steps: int) -> optax.Schedule:
    return optax.constant_schedule(peak)


def _constant_with_warmup(peak: float, warmup: int, max_steps: int) -> optax.Schedule:
    return _after_warmup(optax.constant_schedule(peak), peak, warmup)


def _linear(peak: float, warmup: int, max_steps: int) -> optax.Schedule:
    return _after_warmup(optax.linear_schedule(peak, 0, _decay_steps(warmup, max_steps)), peak, warmup)


def _cosine(peak: float, warmup: int, max_steps: int, *, num_cycles: float = 0.5) -> optax.Schedule:
    if num_cycles != 0.5:
        return _cosine_with_min_lr(peak, warmup, max_steps, num_cycles=num_cycles, min_lr=0.0)
    return _after_warmup(optax.cosine_decay_schedule(peak, _decay_steps(warmup, max_steps)), peak, warmup)


def _cosine_with_restarts(peak: float, warmup: int, max_steps: int, *, num_cycles: float = 1) -> optax.Schedule:
    length = _decay_steps(warmup, max_steps)

    def decay(step: ArrayLike) -> Array:
        # The remainder is taken before dividing, so that rounding cannot move a restart by a step.
        within_cycle = (num_cycles * _as_float(step)) % length / length
        return jnp.where(_as_float(step) < length, peak * _wave(within_cycle, 0.5), 0.0)

    return _after_warmup(decay, peak, warmup)


def _polynomial(
    peak: float, warmup: int, max_steps: int, *, lr_end: float = 1e-7, power: float = 1.0
) -> optax.Schedule:
    if lr_end >= peak:
        raise InputError(f"lr_scheduler_kwargs: lr_end is {lr_end:g}, but must be below learning_rate, {peak:g}.")
    return _after_warmup(optax.polynomial_schedule(peak, lr_end, power, _decay_steps(warmup, max_steps)), peak, warmup)


def _inverse_sqrt(peak: float, warmup: int, max_steps: int, *, timescale: int | None = None) -> optax.Schedule:
    scale = timescale or warmup or 10_000

    def decay(step: ArrayLike) -> Array:
        return peak / jnp.sqrt(1 + jnp.maximum(_as_float(step), 0) / scale)

    return _after_warmup(decay, peak, warmup)


def _cosine_with_min_lr(
    peak: float,
    warmup: int,
    max_steps: int,
    *,
    num_cycles: float = 0.5,
    min_lr: float | None = None,
    min_lr_rate: float | None = None,
) -> optax.Schedule:
    floor = _lowest_rate(peak, min_lr, min_lr_rate)
    length = _decay_steps(warmup, max_steps)

    def decay(step: ArrayLike) -> Array:
        return floor + (peak - floor) * _wave(_as_float(step) / length, num_cycles)

    return _after_warmup(decay, peak, warmup)


def _cosine_warmup_with_min_lr(
    peak: float,
    warmup: int,
    max_steps: int,
    *,
    num_cycles: float = 0.5,
    min_lr: float | None = None,
    min_lr_rate: float | None = None,
    warmup_lr_rate: float | None = None,
) -> optax.Schedule:
    """This is `cosine_with_min_lr` one step ahead, so the first step's rate is above 0 and the last is the lowest."""
    plain = _cosine_with_min_lr(peak, warmup, max_steps, num_cycles=num_cycles, min_lr=min_lr, min_lr_rate=min_lr_rate)

    def ahead(step: ArrayLike) -> Any:
        return plain(_as_float(step) + 1)

    if warmup_lr_rate is None:
        return ahead
    rise = optax.linear_schedule(warmup_lr_rate * peak, peak, max(warmup - 1, 1))
    return lambda step: jnp.where(_as_float(step) < warmup, rise(_as_float(step)), ahead(step))


def _warmup_stable_decay(
    peak: float,
    warmup: int,
    max_steps: int,
    *,
    num_decay_steps: int | None = None,
    num_stable_steps: int | None = None,
    warmup_type: _Curve = "linear",
    decay_type: _Curve = "cosine",
    min_lr_ratio: float = 0.0,
    num_cycles: float = 0.5,
) -> optax.Schedule:
    if num_decay_steps is None:
        raise InputError("lr_scheduler_kwargs: warmup_stable_decay needs num_decay_steps, the length of the decay.")
    decay_start = max_steps - num_decay_steps if num_stable_steps is None else warmup + num_stable_steps
    floor = min_lr_ratio * peak

    def schedule(count: ArrayLike) -> Array:
        step = _as_float(count)
        rising = _fall(warmup_type, (warmup - step) / max(warmup, 1), 0.5)  # A rise is a fall that runs backwards.
        falling = _fall(decay_type, (step - decay_start) / max(num_decay_steps, 1), num_cycles)
        phases = [step < warmup, step < decay_start, step < decay_start + num_decay_steps]
        return floor + (peak - floor) * jnp.select(phases, [rising, 1.0, falling], 0.0)

    return schedule


def _after_warmup(decay: optax.Schedule, peak: float, warmup: int) -> optax.Schedule:
    """Put a linear rise from 0 before `decay`, which then counts its steps from the end of the rise."""
    if not warmup:
        return decay
    return optax.join_schedules([optax.linear_schedule(0, peak, warmup), decay], [warmup])


def _decay_steps(warmup: int, max_steps: int) -> int:
    return max(max_steps - warmup, 1)


def _lowest_rate(peak: float, min_lr: float | None, min_lr_rate: float | None) -> float:
    if min_lr is not None and min_lr_rate is not None:
        raise InputError("lr_scheduler_kwargs: min_lr and min_lr_rate both set the lowest rate. Remove one of them.")
    if min_lr is not None:
        return min_lr
    if min_lr_rate is not None:
        return min_lr_rate * peak
    raise InputError(
        "lr_scheduler_kwargs: this schedule needs min_lr, the lowest rate, or min_lr_rate, its share of learning_rate."
    )


def _as_float(step: ArrayLike) -> Float[Array, ""]:
    return jnp.asarray(step, jnp.float32)


def _wave(progress: Float[Array, ""], cycles: float) -> Float[Array, ""]:
    """A cosine between 1 and 0, which makes `cycles` cycles as `progress` goes from 0 to 1."""
    return (1 + jnp.cos(2 * math.pi * cycles * progress)) / 2


def _fall(curve: _Curve, progress: Float[Array, ""], cycles: float) -> Float[Array, ""]:
    """A curve that falls from 1 as `progress` goes from 0 to 1."""
    progress = jnp.clip(progress, 0, 1)
    if curve == "cosine":
        return _wave(progress, cycles)
    return 1 - (progress if curve == "linear" else jnp.sqrt(progress))


_SCHEDULES: dict[str, Callable[..., optax.Schedule]] = {
    "linear": _linear,
    "cosine": _cosine,
    "constant": _constant,
    "constant_with_warmup": _constant_with_warmup,
    "cosine_with_restarts": _cosine_with_restarts,
    "polynomial": _polynomial,
    "inverse_sqrt": _inverse_sqrt,
    "cosine_with_min_lr": _cosine_with_min_lr,
    "cosine_warmup_with_min_lr": _cosine_warmup_with_min_lr,
    "warmup_stable_decay": _warmup_stable_decay,
}


class _Options(Section):
    """The type of every option of any schedule. An option that is None takes its schedule's default."""

    num_cycles: NonNegativeFloat | None = None
    lr_end: NonNegativeFloat | None = None
    power: PositiveFloat | None = None
    timescale: PositiveInt | None = None
    min_lr: NonNegativeFloat | None = None
    min_lr_rate: NonNegativeFloat | None = None
    min_lr_ratio: NonNegativeFloat | None = None
    warmup_lr_rate: NonNegativeFloat | None = None
    num_decay_steps: NonNegativeInt | None = None
    num_stable_steps: NonNegativeInt | None = None
    warmup_type: _Curve | None = None
    decay_type: _Curve | None = None


def _option_names(kind: str) -> list[str]:
    parameters = inspect.signature(_SCHEDULES[kind]).parameters.values()
    return [parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY]


class ScheduleConfig(Section):
    learning_rate: NonNegativeFloat = 1e-6
    """The peak learning rate."""
    lr_scheduler_type: Literal[
        "linear",
        "cosine",
        "constant",
        "constant_with_warmup",
        "cosine_with_restarts",
        "polynomial",
        "inverse_sqrt",
        "cosine_with_min_lr",
        "cosine_warmup_with_min_lr",
        "warmup_stable_decay",
    ] = "linear"
    """How the learning rate changes after the warm-up, as in transformers. `constant` has no warm-up."""
    lr_scheduler_kwargs: dict[str, Any] = Field(default={})
    """The [schedule's options](from-trl.md#learning-rate-schedules), such as `min_lr`, as a mapping or as JSON text."""
    warmup_steps: StepsOrShare = 0
    """The steps over which the rate rises from 0. A value below 1 is a share of the run."""

    def schedule(self, max_steps: int) -> optax.Schedule:
        """The learning rate as a function of the number of finished steps, in a run of `max_steps` steps.

        Raises:
            InputError: If `lr_scheduler_kwargs` lacks an option that the schedule needs.
        """
        make = _SCHEDULES[self.lr_scheduler_type]
        return make(self.learning_rate, in_steps(self.warmup_steps, max_steps), max_steps, **self.lr_scheduler_kwargs)

    @pydantic.field_validator("lr_scheduler_type", mode="before")
    @classmethod
    def _depends_only_on_the_step(cls, kind: object) -> object:
        if kind in _NEED_A_METRIC:
            raise ValueError(f"{kind} follows a metric, which is not implemented. Use one of {', '.join(_SCHEDULES)}.")
        return kind

    @pydantic.field_validator("lr_scheduler_kwargs", mode="before")
    @classmethod
    def _read_json_text(cls, options: object) -> object:
        if options is None:
            return {}
        if not isinstance(options, str):
            return options
        try:
            return json.loads(options)
        except json.JSONDecodeError:
            raise ValueError(f'expected a mapping, or JSON such as {{"min_lr": 1e-6}}, got {options!r}.') from None

    @pydantic.field_validator("lr_scheduler_kwargs")
    @classmethod
    def _convert_the_options(cls, options: dict[str, Any], info: pydantic.ValidationInfo) -> dict[str, Any]:
        kind = info.data.get("lr_scheduler_type")
        if kind is None:  # The type is invalid, and has an error of its own.
            return options
        known = _option_names(kind)
        unknown = [name for name in options if name not in known]
        if unknown:
            raise ValueError(
                f"lr_scheduler_type={kind} does not take {', '.join(unknown)}. "
                f"It takes {', '.join(known) or 'no options'}.{suggest(unknown[0], known)}"
            )
        return _Options.parse(options, {}).model_dump(exclude_none=True)
