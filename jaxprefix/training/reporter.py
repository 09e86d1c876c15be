"""Log and show a run from a thread of its own, so that the next step is planned while the device ends this one."""

import concurrent.futures
import contextlib
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from jaxprefix.run_config import RunConfig
from jaxprefix.schedules import in_steps
from jaxprefix.tasks import Report
from jaxprefix.training.display import Display
from jaxprefix.training.health import Health
from jaxprefix.training.logs import Logs, counting_compilations

__all__ = ["Reporter"]


class Reporter(contextlib.ExitStack):
    """Writes reports in the order in which they are made. A failure to write is raised by a later call.

    Args:
        steps: A range whose start is the last finished step, and whose stop is the run's last step.
        metrics: The metrics of the last finished step.
    """

    def __init__(
        self, config: RunConfig, folder: Path, steps: range, metrics: dict[str, float], health: Health
    ) -> None:
        super().__init__()
        self._config = config
        self._metrics = dict(metrics)
        self._health = health
        self._last_step_ended = 0.0
        self._logging_steps = in_steps(config.logging_steps, steps.stop)
        first_step = steps.start + 1 if steps.start else 0  # A new run logs its evaluation of step 0.
        self._logs = self.enter_context(Logs(folder, first_step, config))
        display = Display(steps.start, steps.stop, self._logging_steps, quiet=jax.process_index() > 0)
        self._display = self.enter_context(contextlib.closing(display))
        self._compilations = self.enter_context(counting_compilations())
        self._worker = self.enter_context(concurrent.futures.ThreadPoolExecutor(1))
        self._jobs: list[concurrent.futures.Future] = []
        self.evaluating = display.evaluating

    def update(self, step: int, started: float, report: Report) -> None:
        """Record a step's report, whose metrics the device may still be computing."""
        self.wait()
        self._submit(self._note_update, step, started, report)

    def finish(self, step: int, evaluation: Report) -> None:
        """Write the step's line, with its evaluation, which may be empty."""
        self._submit(self._write, step, evaluation, self._compilations())

    def wait(self) -> dict[str, float]:
        """Wait until every report is written, and return the latest step's metrics."""
        while self._jobs:
            self._jobs.pop(0).result()
        return self._metrics

    def _submit(self, job: Callable[..., None], *arguments: Any) -> None:
        previous = self._jobs[-1] if self._jobs else None

        def unless_failed() -> None:
            if previous is not None:
                previous.result()  # This raises the previous job's error, so nothing is written after a failure.
            job(*arguments)

        self._jobs.append(self._worker.submit(unless_failed))

    def _note_update(self, step: int, started: float, report: Report) -> None:
        metrics = {name: x.item() if isinstance(x, jax.Array) else x for name, x in report.metrics.items()}
        # A step is planned while the device ends the one before it. That overlap counts for the earlier step only.
        ended = time.perf_counter()
        step_time = ended - max(started, self._last_step_ended)
        self._last_step_ended = ended
        skipped = int(not metrics.pop("applied"))
        self._metrics = metrics | {"skipped": skipped, "step_time": step_time}
        self._health.observe(step, self._metrics)
        if report.trajectories:
            self._logs.trajectories(report.trajectories)
        if report.rows and (step == 1 or step % self._logging_steps == 0):
            self._logs.samples(step, report.rows)
            if self._config.log_completions:
                self._display.samples(report.rows)

    def _write(self, step: int, evaluation: Report, compilations: int) -> None:
        self._metrics |= evaluation.metrics
        if evaluation.rows:
            self._logs.predictions(evaluation.rows)
        self._logs.metrics(step, self._metrics | {"compilations": compilations})
        self._display.step(step, self._metrics)
