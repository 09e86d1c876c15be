"""Write a run's checkpoints in the background, and prune them."""

import contextlib
import logging
import shutil
from collections.abc import Callable, Iterator
from types import TracebackType
from typing import Any, Self

import jax
import optax
import orbax.checkpoint as ocp

from jaxprefix.binding import Model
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
    """Keeps the last `keep` steps and the best evaluated one. A step is deleted only once a newer one is whole."""

    def __init__(self, run: RunFolder, keep: int | None, model: Model, opt_state: optax.OptState) -> None:
        self._run, self._keep, self._pending = run, keep, 0
        self._is_first = jax.process_index() == 0  # Every process writes its own shards, and this one all else.
        for unfinished in run.checkpoints.glob("*-tmp*") if self._is_first else ():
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
        # Compressing float32 weights would save 8%, at several times the processor time.
        arrays = {item: ocp.PyTreeCheckpointHandler(use_compression=False) for item in ("params", "optimizer")}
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

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        try:
            self._finish()
        finally:
            with contextlib.suppress(Exception):  # It would raise a failed save's error again.
                self._manager.close()

    def _finish(self) -> None:
        with self._reporting():
            self._manager.wait_until_finished()
        if self._is_first and self._keep and (old := self._run.steps()[: -self._keep]):
            for step in set(old) - {self._best()}:
                folder = self._run.checkpoints / str(step)
                shutil.rmtree(folder.rename(folder.with_suffix(".pruned-tmp")))

    def _best(self) -> int | None:
        metrics = {}
        for step in self._run.steps():
            with contextlib.suppress(DamageError):
                metrics[step] = self._run.record(step)["trainer"]["metrics"]
        for name, better in _BETTER.items():
            if values := {step: logged[name] for step, logged in metrics.items() if name in logged}:
                return better(reversed(values), key=values.get)
        return None

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Orbax and TensorStore raise several kinds for a full disk.
            cause = f"{' '.join(str(error).split()):.200}"
            raise InputError(
                f"Step {self._pending} was not saved in {self._run.path}: {cause}. The earlier steps are kept."
            ) from None
