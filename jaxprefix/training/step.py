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

_MOST_ITEMS_COMPARED = 1000


class Stepper:
    def __init__(self, config: RunConfig, task: Trainable) -> None:
        self._task = task
        self._attributes = _attributes_of(task)
        self._optimizer = build_optimizer(config, task.max_steps)
        self.optimizer = self._optimizer.transformation

    def gradients(self, model: Model, state: State, step: int) -> tuple[Gradients, State, Report]:
        """Take the task's step, and refuse one that a resumed run could not repeat."""
        grads, state, report = self._task.step(model, state, step)
        attributes = _attributes_of(self._task)
        changed = [name for name, value in attributes.items() if self._attributes.get(name) != value]
        if changed:
            raise InputError(
                f"{type(self._task).__name__}.{changed[0]} has changed during the run. A compiled loss does not see "
                "that, and no checkpoint holds it. Keep the value in `batch.state` with `first_state` and "
                "`next_state`, or compute it from `batch.step`."
            )
        return grads, as_saved(state), report

    def update(
        self, model: Model, opt_state: optax.OptState, grads: Gradients, report: Report
    ) -> tuple[Model, optax.OptState, Report]:
        """Apply what `gradients` gave. The model's parameters and `opt_state` are donated."""
        metrics = report.metrics | step_metrics(self._optimizer, grads.params, opt_state)
        model, opt_state, metrics["applied"] = apply_gradients(model, grads, self.optimizer, opt_state, donate=True)
        return model, opt_state, report._replace(metrics=metrics)


def _attributes_of(task: Trainable) -> dict[str, object]:
    """Something to compare for each attribute of the task and of its classes: a public one's value, or its identity."""
    values: dict[str, object] = {}
    for owner in (*reversed(type(task).__mro__), task):
        values |= vars(owner)
    marks: dict[str, object] = {}
    for name, value in values.items():
        if name.startswith("__") or isinstance(getattr(type(task), name, None), functools.cached_property):
            continue
        is_small = isinstance(value, list | dict | set) and len(value) <= _MOST_ITEMS_COMPARED
        is_plain = isinstance(value, int | float | str) or (is_small and not name.startswith("_"))
        marks[name] = repr(value) if is_plain else id(value)
    return marks


def as_saved(state: State) -> State:
    """The state as a checkpoint would give it back, so that a run and its resumption go on from the same values."""
    return json.loads(json.dumps(state, default=_as_numbers))


def _as_numbers(value: object) -> object:
    if not hasattr(value, "__array__"):
        raise InputError(f"A task's state may hold only numbers and lists of numbers, got {value!r:.80}.")
    return np.asarray(value).tolist()
