"""The one training loop."""

import contextlib
import logging
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax

from jaxprefix.binding import Model
from jaxprefix.checkpoints import RunFolder, Saver
from jaxprefix.errors import InputError, explaining_out_of_memory
from jaxprefix.tasks import TASKS, Report, RunConfig, Task
from jaxprefix.text import user_path
from jaxprefix.training import recovery
from jaxprefix.training.config import check_resumable, load_config
from jaxprefix.training.devices import make_deterministic, on_mesh
from jaxprefix.training.logs import Logs
from jaxprefix.training.optimizer import initial_state
from jaxprefix.training.reporter import Reporter
from jaxprefix.training.step import Stepper

__all__ = ["train"]

logger = logging.getLogger(__name__)


def train(config: str | Path | Mapping[str, Any], *overrides: str, **keys: Any) -> Model:
    """Train, or resume the run in `output_dir`, and return the model.

    Args:
        config: A YAML file, the name of a bundled config, or a mapping of the same keys.
        overrides: `key=value`, as on the command line.
        keys: Further overrides as Python values, such as `reward_funcs=[my_function]`.
    """
    settings = load_config(config, overrides, **keys)
    run = RunFolder(user_path(settings.output_dir))
    if settings.full_determinism:
        make_deterministic()
    with explaining_out_of_memory(_ways_to_fit(settings)), on_mesh(settings.mesh), _own_folder(run) as own:
        saved_step = recovery.latest_whole_step(run)
        settings = settings.resolved(None if saved_step is None else run.record(saved_step)["trainer"]["config"])
        if saved_step is None:
            _check_unused(own)
            task = TASKS[settings.task](settings, None)
            model = task.initial_model()
            own.checkpoints.mkdir(exist_ok=True)
            task.save_model_files(own, model)
        else:
            task, model = _resume(settings, run, saved_step)
            if aside := recovery.set_aside(own, saved_step):
                logger.warning("The damaged steps are now in %s.", aside.path)
            if saved_step >= task.max_steps:
                logger.info("%s has already reached step %d. Raise max_steps to go on.", run.path, saved_step)
                return model
            logger.info("Resuming %s from step %d.", run.path, saved_step)
        recovery.write_config(own, settings.model_dump(mode="json"))
        first_step = 0 if saved_step is None else saved_step + 1
        with recovery.deferring_signals() as interrupted:
            with Reporter(settings, own.path, first_step, task.max_steps) as reporter:
                model, last_step = _run(settings, task, run, model, first_step, reporter, interrupted)
            logger.info("Saved step %d in %s.", last_step, run.path)
    return model


def _ways_to_fit(config: RunConfig) -> str:
    return (
        f"Lower {' or '.join(config.memory_keys())}, and run again. "
        "`jaxprefix estimate` says what holds the memory, and which settings would fit."
    )


@contextlib.contextmanager
def _own_folder(run: RunFolder) -> Iterator[RunFolder]:
    """Where this process writes all but checkpoints. The others' files repeat the first's, and are thrown away."""
    if jax.process_index() == 0:
        with recovery.locked(run):
            yield run
    else:
        with tempfile.TemporaryDirectory() as folder:
            yield RunFolder(Path(folder))


def _resume(config: RunConfig, run: RunFolder, step: int) -> tuple[Task, Model]:
    saved = run.record(step)["trainer"]
    check_resumable(config, saved["config"])
    task = TASKS[config.task](config, run.model_files)
    if task.data_checksum != saved["data"]:
        raise InputError(
            f"The training rows have changed since {run.path} began. Set another output_dir, or undo that."
        )
    return task, task.restore(saved["task"], run.read_model(step, config.place_frozen))


def _run(
    config: RunConfig,
    task: Task,
    run: RunFolder,
    model: Model,
    first_step: int,
    reporter: Reporter,
    interrupted: Callable[[], bool],
) -> tuple[Model, int]:
    """Go from `first_step` to the end or to a signal, and say which step that was. Step 0 only evaluates."""
    take_step = Stepper(config, task)
    optimizer = take_step.optimizer
    if first_step:
        opt_state = run.read_like(first_step - 1, "optimizer", jax.eval_shape(optimizer.init, model.params))
    else:
        opt_state = initial_state(optimizer, model.params)

    with Saver(run, config.save_total_limit, model, opt_state) as saver:
        for step in range(first_step, task.max_steps + 1):
            if step:
                started = time.perf_counter()
                model, opt_state, report = take_step(model, opt_state, step - 1)
                reporter.update(step, started, report)
            is_last = step == task.max_steps
            evaluates = not step or is_last or (config.eval_steps and step % config.eval_steps == 0)
            reporter.finish(step, task.evaluate(model, step, reporter.evaluating) if evaluates else Report({}, []))
            if (stopping := interrupted()) or is_last or (step and step % config.save_steps == 0):
                resumable = {
                    "config": config.model_dump(mode="json"),
                    "data": task.data_checksum,
                    "task": task.state(step),
                }
                saver.save(step, model, opt_state, metrics=reporter.wait(), **resumable)
            if stopping:
                break
    return model, step


def _check_unused(run: RunFolder) -> None:
    """Refuse to start in a folder where someone else's files would be overwritten."""
    for name in ("config.yaml", run.model_files.name, *Logs.FILES):
        if (run.path / name).exists() and not run.checkpoints.is_dir():
            raise InputError(
                f"{run.path} is not a run folder, and its {name} would be overwritten. Set another output_dir."
            )
