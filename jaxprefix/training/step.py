"""One optimizer step, as a run takes it and as an estimate rehearses it."""

import optax

from jaxprefix.binding import Model, apply_gradients
from jaxprefix.tasks import Report, RunConfig, Task
from jaxprefix.training.optimizer import build_optimizer, build_schedule, step_metrics

__all__ = ["Stepper"]


class Stepper:
    def __init__(self, config: RunConfig, task: Task) -> None:
        self._task = task
        self._schedule = build_schedule(config, task.max_steps)
        self.optimizer = build_optimizer(config, self._schedule)

    def __call__(self, model: Model, opt_state: optax.OptState, step: int) -> tuple[Model, optax.OptState, Report]:
        """Take the update that follows `step` earlier ones. The model's parameters and `opt_state` are donated."""
        grads, (metrics, samples) = self._task.gradients(model, step)
        metrics = metrics | step_metrics(self._schedule, grads.params, opt_state)
        model, opt_state, metrics["applied"] = apply_gradients(model, grads, self.optimizer, opt_state, donate=True)
        return model, opt_state, Report(metrics, samples)
