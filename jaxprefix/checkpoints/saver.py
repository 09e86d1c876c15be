"""Write a run's checkpoints in the background, and prune them."""

import contextlib
import logging
import math
import shutil
from collections.abc import Callable, Iterator
from types import TracebackType
from typing import Any, Self

import jax
import optax
import orbax.checkpoint as ocp

from jaxprefix.binding import Model
from jaxprefix.checkpoints.ownership import is_unfinished_step
from jaxprefix.checkpoints.run import (
    FORMAT,
    DamageError,
    RunFolder,
    by_name,
    checksum,
    describe,
    file_checksum,
    write_checksums,
)
from jaxprefix.errors import InputError

__all__ = ["Saver"]

logger = logging.getLogger(__name__)

# The first of these that a run logs decides its best step.
_BETTER: dict[str, Callable[..., int]] = {"eval/accuracy": max, "eval/wer": min, "eval/loss": min}


class Saver:
    """Keeps the last `keep` steps and the best evaluated one. A step is deleted only once a newer one is whole.

    A step whose update was skipped does not count towards `keep`. The first save is read back before the run goes on.
    """

    def __init__(self, run: RunFolder, keep: int | None, model: Model, opt_state: optax.OptState) -> None:
        self._run = run
        self._keep = keep
        self._pending = 0
        self._has_read_back = False
        self._is_first = jax.process_index() == 0  # Every process writes its own shards, and this one all else.
        for unfinished in filter(is_unfinished_step, run.checkpoints.glob("*")) if self._is_first else ():
            logger.warning("Discarding %s, whose save or removal did not finish.", unfinished)
            shutil.rmtree(unfinished)
        # Hashing the first state compiles now what every save needs.
        *_, self._frozen = map(describe, (model.params, opt_state, model.frozen))
        self._files = {
            file.relative_to(run.model_files).as_posix(): file_checksum(file)
            for file in sorted(run.model_files.rglob("*"))
            if self._is_first and file.is_file()
        }
        # Orbax calls this in the background, when the files are written and before it gives the step its bare number.
        sealing = ocp.AsyncOptions(
            post_finalization_callback=lambda: write_checksums(*run.checkpoints.glob(f"{self._pending}.*-tmp*"))
        )
        # Orbax's default layout ends with a search that takes the whole path for a pattern, and so finds nothing.
        is_pattern = any(character in str(run.path.resolve()) for character in "[]*?")
        if is_pattern:
            logging.getLogger("absl").addFilter(_is_not_of_the_other_layout)
        # Compressing float32 weights would save 8%, at several times the processor time.
        options = {"use_compression": False, "use_ocdbt": not is_pattern}
        arrays = {item: ocp.PyTreeCheckpointHandler(**options) for item in ("params", "optimizer")}
        handlers = ocp.handlers.create_default_handler_registry(record=ocp.JsonCheckpointHandler(), **arrays)
        self._manager = ocp.CheckpointManager(
            run.checkpoints.resolve(),
            options=ocp.CheckpointManagerOptions(async_options=sealing),
            handler_registry=handlers,
        )

    def save(self, step: int, model: Model, opt_state: optax.OptState, **trainer: Any) -> None:
        """Start to save a step. `trainer` is the step's `metrics` and whatever else a resume needs, as JSON."""
        self._finish()
        arrays = {"params": model.params, "optimizer": opt_state}
        record = {
            "format": FORMAT,
            "versions": {name: int(version) for name, version in by_name(model.versions).items()},
            "leaves": {item: describe(tree) for item, tree in arrays.items()} | {"frozen": self._frozen},
            "files": self._files,
            "trainer": trainer,
        }
        items = {item: ocp.args.PyTreeSave(by_name(tree)) for item, tree in arrays.items()}
        whole = ocp.args.Composite(record=ocp.args.JsonSave(record | {"checksum": checksum(record)}), **items)
        self._pending = step
        with self._reporting():
            if not self._manager.save(step, args=whole):
                raise FileExistsError("the run already has it or a later one")
            if not self._has_read_back:
                self._wait()
                self._run.check(step)
                self._has_read_back = True

    def add_evaluation(self, step: int, metrics: dict[str, float]) -> None:
        with self._reporting():
            self._wait()
        if self._is_first:
            self._run.write_evaluation(step, metrics)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        try:
            self._finish()
        finally:
            with contextlib.suppress(Exception):  # It would raise a failed save's error again.
                self._manager.close()

    def _wait(self) -> None:
        self._manager.wait_until_finished()
        if not self._is_first:
            return
        # Orbax writes the folder's absolute path into its markers, and never reads it.
        for marker in (self._run.checkpoints / str(self._pending)).rglob("commit_success.txt"):
            marker.write_bytes(b"")

    def _finish(self) -> None:
        with self._reporting():
            self._wait()
        if self._is_first and self._keep and self._has_read_back:
            self._prune(self._keep)

    def _prune(self, keep: int) -> None:
        steps = self._run.steps()
        metrics = {}
        for step in steps:
            with contextlib.suppress(DamageError):
                metrics[step] = self._run.metrics(step)
        good = [step for step in metrics if not metrics[step].get("skipped")]
        for step in set(steps) - {*good[-keep:], *steps[-1:], _best(metrics)}:
            folder = self._run.checkpoints / str(step)
            shutil.rmtree(folder.rename(folder.with_suffix(".pruned-tmp")))

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Orbax and TensorStore raise several kinds for a full disk.
            cause = f"{' '.join(str(error).split()):.200}"
            raise InputError(
                f"Step {self._pending} was not saved in {self._run.path}: {cause}. The earlier steps are kept."
            ) from None


def _is_not_of_the_other_layout(record: logging.LogRecord) -> bool:
    """Orbax warns that it found nothing of its default layout, even where that was switched off."""
    return "Skipping merge of OCDBT" not in str(record.msg)


def _best(metrics: dict[int, dict[str, float]]) -> int | None:
    for name, better in _BETTER.items():
        values = {step: logged[name] for step, logged in metrics.items() if math.isfinite(logged.get(name, math.nan))}
        if values:
            return better(reversed(values), key=values.get)
    return None
