"""The one training loop."""

import contextlib
import logging
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax

from jaxprefix.binding import Model, apply_gradients
from jaxprefix.checkpoints import RunFolder, Saver
from jaxprefix.errors import InputError
from jaxprefix.tasks import TASKS, RunConfig, Task
from jaxprefix.training import recovery
from jaxprefix.training.config import check_resumable, load_config
from jaxprefix.training.display import Display
from jaxprefix.training.logs import Logs, counting_compilations
from jaxprefix.training.optimizer import build_optimizer, build_schedule, global_norm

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
    run = RunFolder(Path(settings.output_dir).expanduser())
    with recovery.locked(run):
        if (saved_step := recovery.latest_whole_step(run)) is None:
            _check_unused(run)
            task = TASKS[settings.task](settings, None)
            model = task.initial_model()
            run.checkpoints.mkdir(exist_ok=True)
            task.save_model_files(run, model)
        else:
            task, model = _resume(settings, run, saved_step)
            if saved_step >= task.max_steps:
                logger.info("%s has already reached step %d. Raise max_steps to go on.", run.path, saved_step)
                return model
            logger.info("Resuming %s from step %d.", run.path, saved_step)
        recovery.write_config(run, settings.model_dump(mode="json"))
        with recovery.deferring_signals() as interrupted:
            model = _run(settings, task, run, model, saved_step, interrupted)
            logger.info("Saved step %d in %s.", run.steps()[-1], run.path)
    return model


def _resume(config: RunConfig, run: RunFolder, step: int) -> tuple[Task, Model]:
    saved = run.record(step)["trainer"]
    check_resumable(config, saved["config"])
    task, model = TASKS[config.task](config, run.model_files), run.read_model(step)
    if task.data_checksum != saved["data"]:
        raise InputError(
            f"The training rows have changed since {run.path} began. Set another output_dir, or undo that."
        )
    task.restore(saved["task"], model)
    if aside := recovery.set_aside(run, step):
        logger.warning("The damaged steps are now in %s.", aside.path)
    return task, model


def _run(
    config: RunConfig, task: Task, run: RunFolder, model: Model, saved_step: int | None, interrupted: Callable[[], bool]
) -> Model:
    schedule = build_schedule(config, task.max_steps)
    optimizer = build_optimizer(config, schedule)
    if saved_step is None:
        first, opt_state = 0, optimizer.init(model.params)
    else:
        first, opt_state = (
            saved_step + 1,
            run.read_like(saved_step, "optimizer", jax.eval_shape(optimizer.init, model.params)),
        )

    with (
        Saver(run, config.save_total_limit, model, opt_state) as saver,
        contextlib.closing(Logs(run.path, first)) as logs,
        contextlib.closing(Display(saved_step or 0, task.max_steps, config.logging_steps)) as display,
        counting_compilations() as compilations,
    ):
        for step in range(first, task.max_steps + 1):
            metrics: dict[str, float] = {}
            is_last = step == task.max_steps
            if step:
                started = time.perf_counter()
                rate = float(schedule(opt_state[1][0].count))
                grads, (metrics, samples) = task.gradients(model, step - 1)
                norm = global_norm(grads.params)
                model, opt_state, applied = apply_gradients(model, grads, optimizer, opt_state, donate=True)
                del grads
                if not applied:
                    logger.warning("Step %d: the gradient is not finite, so the weights were left as they were.", step)
                metrics |= {"grad_norm": float(norm), "learning_rate": rate, "skipped": int(not applied)}
                metrics["step_time"] = time.perf_counter() - started
                if samples and (step == 1 or step % config.logging_steps == 0):
                    logs.samples(step, samples)
                    if config.log_completions:
                        display.samples(samples)
            if not step or is_last or (config.eval_steps and step % config.eval_steps == 0):
                evaluation = task.evaluate(model, step, display.evaluating)
                metrics |= evaluation.metrics
                if evaluation.rows:
                    logs.predictions(evaluation.rows)
            logs.metrics(step, metrics | {"compilations": compilations()})
            display.step(step, metrics)
            if (stopping := interrupted()) or is_last or (step and step % config.save_steps == 0):
                resumable = {
                    "config": config.model_dump(mode="json"),
                    "data": task.data_checksum,
                    "task": task.state(step),
                }
                saver.save(step, model, opt_state, metrics=metrics, **resumable)
            if stopping:
                break
    return model


def _check_unused(run: RunFolder) -> None:
    """Refuse to start in a folder where someone else's files would be overwritten."""
    for name in ("config.yaml", run.model_files.name, *Logs.FILES):
        if (run.path / name).exists() and not run.checkpoints.is_dir():
            raise InputError(
                f"{run.path} is not a run folder, and its {name} would be overwritten. Set another output_dir."
            )
