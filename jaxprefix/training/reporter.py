"""Log and show a run from a thread of its own, so that the next step is planned while the device ends this one."""

import concurrent.futures
import contextlib
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from jaxprefix.run_config import RunConfig
from jaxprefix.tasks import Report
from jaxprefix.training.display import Display
from jaxprefix.training.health import Health
from jaxprefix.training.logs import Logs, counting_compilations

__all__ = ["Reporter"]


class Reporter(contextlib.ExitStack):
    """Reports are written in the order that they are made. A failure to write is raised by a later call."""

    def __init__(
        self, config: RunConfig, folder: Path, steps: range, metrics: dict[str, float], health: Health
    ) -> None:
        """`steps` goes from the last finished step, which had these `metrics`, to the run's last."""
        super().__init__()
        self._config = config
        self._metrics = dict(metrics)
        self._health = health
        self._ended = 0.0
        self._logs = self.enter_context(contextlib.closing(Logs(folder, steps.start + bool(steps.start))))
        display = Display(steps.start, steps.stop, config.logging_steps, quiet=jax.process_index() > 0)
        self._display = self.enter_context(contextlib.closing(display))
        self._compilations = self.enter_context(counting_compilations())
        self._worker = self.enter_context(concurrent.futures.ThreadPoolExecutor(1))
        self._jobs: list[concurrent.futures.Future] = []
        self.evaluating = display.evaluating

    def update(self, step: int, started: float, report: Report) -> None:
        """Take up a step's report, whose metrics the device may still be computing."""
        self.wait()
        self._submit(self._note_update, step, started, report)

    def finish(self, step: int, evaluation: Report) -> None:
        """Write the step's line, with its evaluation, which may be empty."""
        self._submit(self._write, step, evaluation, self._compilations())

    def wait(self) -> dict[str, float]:
        """Let all that was reported be written, and give the latest step's metrics."""
        while self._jobs:
            self._jobs.pop(0).result()
        return self._metrics

    def _submit(self, job: Callable[..., None], *arguments: Any) -> None:
        earlier = self._jobs[-1:]

        def unless_failed() -> None:
            for previous in earlier:
                previous.result()
            job(*arguments)

        self._jobs.append(self._worker.submit(unless_failed))

    def _note_update(self, step: int, started: float, report: Report) -> None:
        metrics = {name: x.item() if isinstance(x, jax.Array) else x for name, x in report.metrics.items()}
        started, self._ended = max(started, self._ended), time.perf_counter()
        skipped = int(not metrics.pop("applied"))
        self._metrics = metrics | {"skipped": skipped, "step_time": self._ended - started}
        self._health.observe(step, self._metrics)
        if report.rows and (step == 1 or step % self._config.logging_steps == 0):
            self._logs.samples(step, report.rows)
            if self._config.log_completions:
                self._display.samples(report.rows)

    def _write(self, step: int, evaluation: Report, compilations: int) -> None:
        self._metrics |= evaluation.metrics
        if evaluation.rows:
            self._logs.predictions(evaluation.rows)
        self._logs.metrics(step, self._metrics | {"compilations": compilations})
        self._display.step(step, self._metrics)
