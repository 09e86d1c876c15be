"""A run's files of metrics, samples, trajectories and predictions."""

import contextlib
import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax

from jaxprefix.rollouts.trajectories import TRAJECTORIES
from jaxprefix.run_config import RunConfig
from jaxprefix.training.trackers import open_trackers

__all__ = ["Logs", "counting_compilations"]

_METRICS = "metrics.jsonl"
_SAMPLES = "completions.jsonl"
_PREDICTIONS = "predictions.jsonl"


class Logs(contextlib.ExitStack):
    """Appends to the logs in a run folder, and passes the metrics on to the run's trackers.

    Args:
        first_step: The first step that will be logged. TensorBoard drops what it holds from this step on.
        config: The config whose `report_to` chooses the trackers. Without one, the only tracker is TensorBoard.
    """

    FILES = (_METRICS, _SAMPLES, _PREDICTIONS, TRAJECTORIES)

    def __init__(self, folder: Path, first_step: int, config: RunConfig | None = None) -> None:
        super().__init__()
        self._folder = folder
        self._trackers = self.enter_context(open_trackers(folder, first_step, config))

    @classmethod
    def rewind(cls, folder: Path, step: int, *, keep_its_metrics: bool = True) -> None:
        """Drop the lines of the steps after `step`. Unless `keep_its_metrics`, drop the metrics of `step` too."""
        _truncate(folder / _METRICS, step + 1 if keep_its_metrics else step)
        _truncate(folder / _SAMPLES, step + 1)
        if (folder / TRAJECTORIES).exists():
            _truncate(folder / TRAJECTORIES, step + 1)

    def metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        line = {"step": step, **metrics}
        line["step"] = step  # A reward function may have logged a metric of this name.
        _write(self._folder / _METRICS, "a", [line])
        for track in self._trackers:
            track(step, metrics)

    def samples(self, step: int, rows: Iterable[Mapping[str, Any]]) -> None:
        _write(self._folder / _SAMPLES, "a", ({**row, "step": step} for row in rows))

    def trajectories(self, lines: Iterable[Mapping[str, Any]]) -> None:
        _write(self._folder / TRAJECTORIES, "a", lines)

    def predictions(self, rows: Iterable[Mapping[str, Any]]) -> None:
        """Replace the predictions of the previous evaluation."""
        _write(self._folder / _PREDICTIONS, "w", rows)


@contextlib.contextmanager
def counting_compilations() -> Iterator[Callable[[], int]]:
    """Yield a function that says how many programs XLA has compiled since the block began."""
    durations: list[float] = []

    def listen(event: str, duration_secs: float, **_: object) -> None:
        if event == "/jax/core/compile/backend_compile_duration":
            durations.append(duration_secs)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield lambda: len(durations)
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def _write(path: Path, mode: str, rows: Iterable[Mapping[str, Any]]) -> None:
    with path.open(mode, encoding="utf-8") as file:
        for row in rows:
            line = {key: _valid_in_json(value) for key, value in row.items()}
            print(json.dumps(line, default=str), file=file)


def _valid_in_json(value: Any) -> Any:
    """JSON has no NaN or infinity, so they are written as null."""
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


def _truncate(path: Path, first_step: int) -> None:
    """Cut the file at its first line that is from `first_step` or later, or that a kill left unfinished."""
    with path.open("ab+") as file:
        file.seek(0)
        size = 0
        for line in file:
            if not line.endswith(b"\n"):
                break
            if line.strip() and json.loads(line)["step"] >= first_step:
                break
            size += len(line)
        file.truncate(size)
