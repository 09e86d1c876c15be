"""Keep a run safe: one writer, a save on a signal, and ways back to an earlier step that destroy nothing."""

import contextlib
import itertools
import logging
import shutil
import signal
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock
import jax
import yaml

from jaxprefix.checkpoints import DamageError, RunFolder, unused_folder
from jaxprefix.checkpoints.amendments import reinstate_model_files
from jaxprefix.checkpoints.ownership import LOCK
from jaxprefix.errors import InputError
from jaxprefix.interrupts import Alarm, is_main_thread
from jaxprefix.sharding import any_process
from jaxprefix.training.logs import Logs

__all__ = ["deferring_signals", "latest_whole_step", "locked", "restore", "set_aside", "write_config"]

logger = logging.getLogger(__name__)

_GRACE_SECONDS = 5  # For the step under way. Docker kills a container 10 s after it asks it to stop.


@contextlib.contextmanager
def locked(run: RunFolder) -> Iterator[None]:
    """Hold the run folder against other processes. The system lets go of it when one is killed."""
    is_new = not run.path.exists()
    had_lock = (run.path / LOCK).exists()
    run.path.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(run.path / LOCK)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise InputError(f"Another process is using {run.path}. Stop it, or set another output_dir.") from None
    try:
        yield
    finally:
        if not (had_lock or run.is_ours()):
            (run.path / LOCK).unlink(missing_ok=True)
        lock.release()
        if is_new and not any(run.path.iterdir()):
            run.path.rmdir()


@contextlib.contextmanager
def deferring_signals() -> Iterator[Callable[[], bool]]:
    """Hold back a first SIGINT or SIGTERM until the block ends. After a grace period, `Overdue` is raised in it.

    Yields a function, for all the run's processes to call together, that says whether one came to any of them.
    """
    caught: list[int] = []
    deferred = (signal.SIGINT, signal.SIGTERM) if is_main_thread() else ()
    alarms = contextlib.ExitStack()

    def reinstate() -> None:
        for number, handler in handlers.items():
            signal.signal(number, handler)

    def defer(number: int, _: object) -> None:
        caught.append(number)
        reinstate()
        alarms.enter_context(Alarm(_GRACE_SECONDS))
        logger.warning("Saving and stopping within %d s. Interrupt again to stop at once.", _GRACE_SECONDS)

    def interrupted() -> bool:
        if (stopping := any_process(bool(caught))) and not caught:
            caught.append(signal.SIGTERM)  # Or this process would carry on as if training had finished.
        return stopping

    handlers = {number: signal.signal(number, defer) for number in deferred}
    try:
        yield interrupted
        interrupted()
    finally:
        alarms.close()
        reinstate()
    for number in caught:
        if jax.distributed.is_initialized():
            jax.distributed.shutdown()  # The others, which have stopped too, wait for this one to leave.
        signal.raise_signal(number)


def write_config(run: RunFolder, values: dict) -> None:
    text = yaml.safe_dump(values | {"output_dir": "."}, sort_keys=False, allow_unicode=True)
    (run.path / "config.yaml").write_text(text, encoding="utf-8")


def latest_whole_step(run: RunFolder) -> int | None:
    """The step to resume from. Any later ones are damaged, and are reported."""
    for step in reversed(steps := run.steps()):
        try:
            run.check(step)
        except DamageError as error:
            logger.warning("Step %d is damaged: %s", step, error)
        else:
            return step
    if steps:
        raise InputError(f"None of the steps in {run.path} is whole. Set another output_dir to start anew.")
    return None


def restore(run: RunFolder, step: int, to: Path | None = None, *, delete_later: bool = False) -> RunFolder:
    """Make `step` the latest of a new run folder, or of this one, whose later steps are then set aside or deleted."""
    run.check(run.find(step))
    if to is None:
        with locked(run):
            if (aside := set_aside(run, step)) and delete_later:
                shutil.rmtree(aside.path)
            elif aside:
                logger.info("The later steps are now in %s.", aside.path)
            reinstate_model_files(run, step)
        return run
    fork = _copy_without_steps(run, step, unused_folder(to))
    shutil.copytree(run.checkpoints / str(step), copying := fork.checkpoints / f"{step}.copy-tmp")
    copying.rename(fork.checkpoints / str(step))
    reinstate_model_files(fork, step)
    Logs.rewind(fork.path, step)
    return fork


def set_aside(run: RunFolder, step: int) -> RunFolder | None:
    """Move the steps after `step`, with a copy of the logs, into a run folder of their own inside this one."""
    if not (later := [other for other in run.steps() if other > step]):
        return None
    folder = next(path for n in itertools.count(1) if not (path := run.path / f"set-aside-{n}").exists())
    aside = _copy_without_steps(run, step, folder)
    for other in later:
        (run.checkpoints / str(other)).rename(aside.checkpoints / str(other))
    Logs.rewind(run.path, step)
    return aside


def _copy_without_steps(run: RunFolder, step: int, folder: Path) -> RunFolder:
    copy = RunFolder(folder)
    copy.claim()
    shutil.copytree(run.model_files, copy.model_files)
    if run.replaced_files.is_dir():
        shutil.copytree(run.replaced_files, copy.replaced_files)
    for name in (name for name in Logs.FILES if (run.path / name).exists()):
        shutil.copyfile(run.path / name, folder / name)
    write_config(copy, run.record(step)["trainer"]["config"])
    return copy
