"""A run's files of metrics, samples and predictions, and its TensorBoard curves."""

import contextlib
import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
from tensorboardX import SummaryWriter

__all__ = ["Logs", "counting_compilations"]


class Logs:
    """Appends to a run folder's logs. TensorBoard drops what it has from `first_step` on."""

    FILES = ("metrics.jsonl", "completions.jsonl", "predictions.jsonl")

    def __init__(self, folder: Path, first_step: int) -> None:
        self._metrics, self._samples, self._predictions = (folder / name for name in self.FILES)
        self._curves = SummaryWriter(str(folder / "tensorboard"), purge_step=first_step, flush_secs=10)

    @classmethod
    def rewind(cls, folder: Path, step: int, *, keep_its_metrics: bool = True) -> None:
        """Drop what the logs hold of the steps after `step`."""
        _truncate(folder / cls.FILES[0], step + keep_its_metrics)
        _truncate(folder / cls.FILES[1], step + 1)

    def metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        _write(self._metrics, "a", [{"step": step} | {name: x for name, x in metrics.items() if name != "step"}])
        for name, value in metrics.items():
            if math.isfinite(value):
                self._curves.add_scalar(name, value, step)

    def samples(self, step: int, rows: Iterable[Mapping[str, Any]]) -> None:
        _write(self._samples, "a", ({**row, "step": step} for row in rows))

    def predictions(self, rows: Iterable[Mapping[str, Any]]) -> None:
        _write(self._predictions, "w", rows)

    def close(self) -> None:
        self._curves.close()


@contextlib.contextmanager
def counting_compilations() -> Iterator[Callable[[], int]]:
    """Yield a function that says how many programs XLA has compiled since."""
    seen: list[bool] = []

    def listen(event: str, duration_secs: float, **_: object) -> None:
        if event == "/jax/core/compile/backend_compile_duration":
            seen.append(True)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen.__len__
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def _write(path: Path, mode: str, rows: Iterable[Mapping[str, Any]]) -> None:
    with path.open(mode, encoding="utf-8") as file:
        for row in rows:
            # JSON has no NaN or infinity.
            valid = {key: None if isinstance(x, float) and not math.isfinite(x) else x for key, x in row.items()}
            print(json.dumps(valid, default=str), file=file)


def _truncate(path: Path, first_step: int) -> None:
    """Cut the file at its first line that is from `first_step` or later, or that a kill left unfinished."""
    with path.open("ab+") as file:
        file.seek(0)
        size = 0
        for line in file:
            if not line.endswith(b"\n") or (line.strip() and json.loads(line)["step"] >= first_step):
                break
            size += len(line)
        file.truncate(size)
