"""Write a run's checkpoints in the background, and prune the old ones."""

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
from jaxprefix.checkpoints.integrity import CorruptCheckpointError, by_name, checksum, describe, file_checksum
from jaxprefix.checkpoints.ownership import is_unfinished_step
from jaxprefix.checkpoints.run import COMMIT_MARKER, FORMAT, RunFolder, brief, write_checksums
from jaxprefix.errors import InputError
from jaxprefix.sharding import check_contact

__all__ = ["Saver"]

logger = logging.getLogger(__name__)

# The first of these metrics that a run logs decides which step is its best.
_PICK_BEST: dict[str, Callable[..., int]] = {"eval/accuracy": max, "eval/wer": min, "eval/loss": min}


class Saver:
    """Saves checkpoints, and keeps the last `keep` of them and the one with the best evaluation.

    A step is deleted only after a newer one has been saved completely. A step whose update was skipped does not count
    towards `keep`. The first save is read back before the run continues, so a run that cannot save fails early.

    Every process writes its own shards of the arrays. The first process does everything else.
    """

    def __init__(self, run: RunFolder, keep: int | None, model: Model, opt_state: optax.OptState) -> None:
        self._run = run
        self._keep = keep
        self._pending_step = 0
        self._has_read_back = False
        self._is_first_process = jax.process_index() == 0
        if self._is_first_process:
            _discard_unfinished_steps(run)

        # Hashing the initial state compiles now the programs that every save needs.
        describe(model.params)
        describe(opt_state)
        self._frozen_leaves = describe(model.frozen)
        self._file_checksums = _model_file_checksums(run) if self._is_first_process else {}
        self._manager = _checkpoint_manager(run, before_commit=self._write_checksums)

    def save(self, step: int, model: Model, opt_state: optax.OptState, **trainer: Any) -> None:
        """Start to save a step. `trainer` holds the step's `metrics` and whatever else a resume needs, as JSON."""
        self._wait_and_prune()
        record = {
            "format": FORMAT,
            "versions": {name: int(version) for name, version in by_name(model.versions).items()},
            "leaves": {
                "params": describe(model.params),
                "optimizer": describe(opt_state),
                "frozen": self._frozen_leaves,
            },
            "files": self._file_checksums,
            "trainer": trainer,
        }
        record["checksum"] = checksum(record)
        items = ocp.args.Composite(
            record=ocp.args.JsonSave(record),
            params=ocp.args.PyTreeSave(by_name(model.params)),
            optimizer=ocp.args.PyTreeSave(by_name(opt_state)),
        )
        self._pending_step = step
        with self._explaining_failure():
            has_started = self._manager.save(step, args=items)
            if not has_started:
                raise FileExistsError("the run already has this step or a later one")
            if not self._has_read_back:
                self._wait()
                self._run.check(step)
                self._has_read_back = True

    def add_evaluation(self, step: int, metrics: dict[str, float]) -> None:
        """Store the evaluation of the latest step, once that step's save has finished."""
        with self._explaining_failure():
            self._wait()
        if self._is_first_process:
            self._run.write_evaluation(step, metrics)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        try:
            self._wait_and_prune()
        finally:
            with contextlib.suppress(Exception):  # Closing would raise the error of a failed save a second time.
                self._manager.close()

    def _write_checksums(self) -> None:
        (temporary_folder,) = self._run.checkpoints.glob(f"{self._pending_step}.*-tmp*")
        write_checksums(temporary_folder)

    def _wait(self) -> None:
        self._manager.wait_until_finished()
        if not self._is_first_process:
            return
        # Orbax writes the folder's absolute path into its markers and never reads it. A run should not give that away.
        for marker in self._run.step_folder(self._pending_step).rglob(COMMIT_MARKER):
            marker.write_bytes(b"")

    def _wait_and_prune(self) -> None:
        with self._explaining_failure():
            self._wait()
        if self._is_first_process and self._keep and self._has_read_back:
            self._prune(self._keep)

    def _prune(self, keep: int) -> None:
        steps = self._run.steps()
        metrics = {}
        for step in steps:
            with contextlib.suppress(CorruptCheckpointError):
                metrics[step] = self._run.metrics(step)
        updated = [step for step in metrics if not metrics[step].get("skipped")]
        kept = {*updated[-keep:], _best_step(metrics)}
        # The latest step always stays, even if its update was skipped.
        for step in steps[:-1]:
            if step not in kept:
                # The folder is renamed first, so that a kill cannot leave a part of it under a step's name.
                folder = self._run.step_folder(step)
                renamed = folder.rename(folder.with_suffix(".pruned-tmp"))
                shutil.rmtree(renamed)

    @contextlib.contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Orbax and TensorStore raise several kinds of error for a full disk.
            check_contact(error)
            raise InputError(
                f"Step {self._pending_step} was not saved in {self._run.path}: {brief(error)}. "
                "The earlier steps are kept."
            ) from None


def _discard_unfinished_steps(run: RunFolder) -> None:
    for entry in run.checkpoints.glob("*"):
        if is_unfinished_step(entry):
            logger.warning("Discarding %s, whose save or removal did not finish.", entry)
            shutil.rmtree(entry)


def _model_file_checksums(run: RunFolder) -> dict[str, str | None]:
    files = [file for file in sorted(run.model_files.rglob("*")) if file.is_file()]
    return {file.relative_to(run.model_files).as_posix(): file_checksum(file) for file in files}


def _checkpoint_manager(run: RunFolder, before_commit: Callable[[], None]) -> ocp.CheckpointManager:
    """Set up Orbax to call `before_commit` after it has written a step's files and before it renames their folder."""
    # OCDBT, Orbax's default layout, ends a save with a search that treats the folder's path as a glob pattern. The
    # search finds nothing if the path contains a wildcard, so such a run uses the other layout.
    use_ocdbt = not any(character in str(run.path.resolve()) for character in "[]*?")
    if not use_ocdbt:
        logging.getLogger("absl").addFilter(_is_not_an_ocdbt_warning)
    # Compressing float32 weights would save only 8% of the space, and take several times the processor time.
    handlers = ocp.handlers.create_default_handler_registry(
        record=ocp.JsonCheckpointHandler(),
        params=ocp.PyTreeCheckpointHandler(use_compression=False, use_ocdbt=use_ocdbt),
        optimizer=ocp.PyTreeCheckpointHandler(use_compression=False, use_ocdbt=use_ocdbt),
    )
    options = ocp.CheckpointManagerOptions(async_options=ocp.AsyncOptions(post_finalization_callback=before_commit))
    return ocp.CheckpointManager(run.checkpoints.resolve(), options=options, handler_registry=handlers)


def _is_not_an_ocdbt_warning(record: logging.LogRecord) -> bool:
    """Orbax warns that it found no OCDBT files even when that layout is switched off."""
    return "Skipping merge of OCDBT" not in str(record.msg)


def _best_step(metrics: dict[int, dict[str, float]]) -> int | None:
    """Return the step with the best evaluation, or the latest such step if there is a tie."""
    for name, pick_best in _PICK_BEST.items():
        values = {step: logged[name] for step, logged in metrics.items() if math.isfinite(logged.get(name, math.nan))}
        if values:
            return pick_best(reversed(values), key=values.get)
    return None
