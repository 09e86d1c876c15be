"""One optimizer step, as a run takes it and as an estimate rehearses it."""

import optax

from jaxprefix.binding import Gradients, Model, apply_gradients
from jaxprefix.run_config import RunConfig
from jaxprefix.tasks import Report, Task
from jaxprefix.training.optimizer import build_optimizer, step_metrics

__all__ = ["Stepper"]


class Stepper:
    def __init__(self, config: RunConfig, task: Task) -> None:
        self._schedule = config.schedule(task.max_steps)
        self.optimizer = build_optimizer(config, self._schedule)

    def update(
        self, model: Model, opt_state: optax.OptState, grads: Gradients, report: Report
    ) -> tuple[Model, optax.OptState, Report]:
        """Apply what the task's `gradients` gave. The model's parameters and `opt_state` are donated."""
        metrics = report.metrics | step_metrics(self._schedule, grads.params, opt_state)
        model, opt_state, metrics["applied"] = apply_gradients(model, grads, self.optimizer, opt_state, donate=True)
        return model, opt_state, report._replace(metrics=metrics)
