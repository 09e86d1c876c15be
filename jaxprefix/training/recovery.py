"""Keep a run safe: lock its folder, let it save on a signal, and go back to an earlier step without losing any."""

import contextlib
import logging
import shutil
import signal
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import filelock
import jax
import yaml

from jaxprefix.checkpoints import CorruptCheckpointError, RunFolder, unused_folder
from jaxprefix.checkpoints.amendments import reinstate_model_files
from jaxprefix.checkpoints.ownership import LOCK
from jaxprefix.errors import InputError
from jaxprefix.interrupts import Alarm, is_main_thread
from jaxprefix.sharding import any_process
from jaxprefix.training.logs import Logs

__all__ = ["deferring_signals", "latest_intact_step", "locked", "restore", "set_aside", "write_config"]

logger = logging.getLogger(__name__)

# The time that the current step gets to finish after a signal. Docker kills a container 10 s after its SIGTERM.
_GRACE_SECONDS = 5


@contextlib.contextmanager
def locked(run: RunFolder) -> Iterator[None]:
    """Lock the run folder against other processes. The operating system releases the lock of a killed process."""
    lock_file = run.path / LOCK
    had_folder = run.path.exists()
    had_lock_file = lock_file.exists()
    run.path.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(lock_file)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise InputError(f"Another process is using {run.path}. Stop it, or set another output_dir.") from None
    try:
        yield
    finally:
        # A run that failed before it claimed the folder leaves nothing behind.
        if not had_lock_file and not run.is_ours():
            lock_file.unlink(missing_ok=True)
        lock.release()
        if not had_folder and not any(run.path.iterdir()):
            run.path.rmdir()


@contextlib.contextmanager
def deferring_signals() -> Iterator[Callable[[], bool]]:
    """Defer the first SIGINT or SIGTERM until the block ends. A second signal acts at once.

    If the block is still running after a grace period, `Overdue` is raised inside it.

    Yields:
        A function that says whether any of the run's processes has had a signal. All of them must call it together.
    """
    caught: list[int] = []
    previous_handlers: dict[int, Any] = {}
    alarms = contextlib.ExitStack()

    def restore_handlers() -> None:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)

    def defer(number: int, _: object) -> None:
        caught.append(number)
        restore_handlers()
        alarms.enter_context(Alarm(_GRACE_SECONDS))
        logger.warning("Saving and stopping within %d s. Interrupt again to stop at once.", _GRACE_SECONDS)

    def interrupted() -> bool:
        is_stopping = any_process(bool(caught))
        if is_stopping and not caught:
            # The signal went to another process. Without one, this process would go on as if training had finished.
            caught.append(signal.SIGTERM)
        return is_stopping

    if is_main_thread():  # Python lets no other thread set a handler.
        for deferred in (signal.SIGINT, signal.SIGTERM):
            previous_handlers[deferred] = signal.signal(deferred, defer)
    try:
        yield interrupted
        interrupted()  # Another process may have had a signal since the block last asked.
    finally:
        alarms.close()
        restore_handlers()
    for number in caught:
        if jax.distributed.is_initialized():
            jax.distributed.shutdown()  # The other processes have stopped too, and wait for this one to leave.
        signal.raise_signal(number)


def write_config(run: RunFolder, values: dict) -> None:
    """Write the run's `config.yaml`. Its `output_dir` is relative, so that the folder can be moved."""
    text = yaml.safe_dump(values | {"output_dir": "."}, sort_keys=False, allow_unicode=True)
    unfinished = run.path / "config.yaml.part"  # A kill while it is written must not empty the config of a resumed run.
    unfinished.write_text(text, encoding="utf-8")
    unfinished.replace(run.path / "config.yaml")


def latest_intact_step(run: RunFolder) -> int | None:
    """Return the latest intact step, or None if the run has no checkpoint. Each later, corrupt step is logged."""
    steps = run.steps()
    if not steps:
        return None
    for step in reversed(steps):
        try:
            run.check(step)
        except CorruptCheckpointError as error:
            logger.warning("Step %d is corrupt: %s", step, error)
        else:
            return step
    raise InputError(f"Every checkpoint in {run.path} is corrupt. Set another output_dir to start again.")


def restore(run: RunFolder, step: int, to: Path | None = None, *, delete_later: bool = False) -> RunFolder:
    """Make `step` the step that training continues from, and return the run folder to continue in.

    With `to`, the step is copied to a new run folder there. Otherwise the run's later steps are set aside or deleted.
    """
    run.check(run.find(step))
    if to is not None:
        return _fork(run, step, unused_folder(to))
    with locked(run):
        aside = set_aside(run, step)
        if aside is not None:
            if delete_later:
                shutil.rmtree(aside.path)
            else:
                logger.info("The later steps are now in %s.", aside.path)
        reinstate_model_files(run, step)
    return run


def set_aside(run: RunFolder, step: int) -> RunFolder | None:
    """Move the steps after `step`, with a copy of the logs, into a new run folder inside this one.

    Returns the new folder, or None if there are no later steps.
    """
    later_steps = [other for other in run.steps() if other > step]
    if not later_steps:
        return None
    number = 1
    while (run.path / f"set-aside-{number}").exists():
        number += 1
    aside = _copy_without_steps(run, step, run.path / f"set-aside-{number}")
    for later in later_steps:
        run.step_folder(later).rename(aside.step_folder(later))
    Logs.rewind(run.path, step)
    return aside


def _fork(run: RunFolder, step: int, folder: Path) -> RunFolder:
    fork = _copy_without_steps(run, step, folder)
    # The copy gets the step's name only when it is complete, so that an interrupted copy is never taken for a step.
    temporary = fork.checkpoints / f"{step}.copy-tmp"
    shutil.copytree(run.step_folder(step), temporary)
    temporary.rename(fork.step_folder(step))
    reinstate_model_files(fork, step)
    Logs.rewind(fork.path, step)
    return fork


def _copy_without_steps(run: RunFolder, step: int, folder: Path) -> RunFolder:
    """Start a run folder with the model files and logs of `run`, and the config that `step` was trained with."""
    copy = RunFolder(folder)
    copy.claim()
    shutil.copytree(run.model_files, copy.model_files)
    if run.replaced_files.is_dir():
        shutil.copytree(run.replaced_files, copy.replaced_files)
    for name in Logs.FILES:
        if (run.path / name).exists():
            shutil.copyfile(run.path / name, folder / name)
    write_config(copy, run.record(step)["trainer"]["config"])
    return copy
