"""One optimizer step, as a run takes it and as an estimate rehearses it."""

import functools
import json

import numpy as np
import optax

from jaxprefix.binding import Gradients, Model, apply_gradients
from jaxprefix.errors import InputError
from jaxprefix.run_config import RunConfig
from jaxprefix.tasks import Report, State, Trainable
from jaxprefix.training.optimizer import build_optimizer, step_metrics

__all__ = ["Stepper", "as_saved"]


class Stepper:
    def __init__(self, config: RunConfig, task: Trainable) -> None:
        self._task = task
        self._optimizer = build_optimizer(config, task.max_steps)
        self.optimizer = self._optimizer.transformation

    def gradients(self, model: Model, state: State, step: int) -> tuple[Gradients, State, Report]:
        """Take the task's step, and refuse one that a resumed run could not repeat."""
        task = self._task
        before = dict(vars(task))
        grads, state, report = task.step(model, state, step)
        for name, value in vars(task).items():
            is_cached = isinstance(getattr(type(task), name, None), functools.cached_property)
            if not is_cached and (name not in before or before[name] is not value):
                raise InputError(
                    f"{type(task).__name__} set self.{name} during a step. No checkpoint holds a task's attributes, so "
                    "a resumed run would differ. Keep the value in `state`, and update it in `next_state`."
                )
        return grads, as_saved(state), report

    def update(
        self, model: Model, opt_state: optax.OptState, grads: Gradients, report: Report
    ) -> tuple[Model, optax.OptState, Report]:
        """Apply what `gradients` gave. The model's parameters and `opt_state` are donated."""
        metrics = report.metrics | step_metrics(self._optimizer, grads.params, opt_state)
        model, opt_state, metrics["applied"] = apply_gradients(model, grads, self.optimizer, opt_state, donate=True)
        return model, opt_state, report._replace(metrics=metrics)


def as_saved(state: State) -> State:
    """The state as a checkpoint would give it back, so that a run and its resumption go on from the same values."""
    return json.loads(json.dumps(state, default=_as_numbers))


def _as_numbers(value: object) -> object:
    if not hasattr(value, "__array__"):
        raise InputError(f"A task's state may hold only numbers and lists of numbers, got {value!r:.80}.")
    return np.asarray(value).tolist()
