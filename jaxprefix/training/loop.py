"""The one training loop."""

import contextlib
import logging
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import yaml

from jaxprefix.binding import Model, apply_gradients
from jaxprefix.checkpoints import RunFolder, Saver
from jaxprefix.errors import InputError
from jaxprefix.tasks import TASKS, RunConfig, Task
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
    saved_step = max(run.steps(), default=None)
    if saved_step is None:
        _check_unused(run)
        task = TASKS[settings.task](settings, None)
        model = task.initial_model()
    else:
        saved = run.record(saved_step)["trainer"]
        check_resumable(settings, saved["config"])
        task = TASKS[settings.task](settings, run.model_files)
        model = run.read_model(saved_step)
        task.restore(saved["task"], model)
        if saved_step >= task.max_steps:
            logger.info("%s has already reached step %d. Raise max_steps to go on.", run.path, saved_step)
            return model
        logger.info("Resuming %s from step %d.", run.path, saved_step)

    run.checkpoints.mkdir(parents=True, exist_ok=True)
    resolved = yaml.safe_dump(settings.model_dump(mode="json"), sort_keys=False, allow_unicode=True)
    (run.path / "config.yaml").write_text(resolved, encoding="utf-8")
    if saved_step is None:
        task.save_model_files(run, model)
    model = _run(settings, task, run, model, saved_step)
    logger.info("Saved step %d in %s.", task.max_steps, run.path)
    return model


def _run(config: RunConfig, task: Task, run: RunFolder, model: Model, saved_step: int | None) -> Model:
    schedule = build_schedule(config, task.max_steps)
    optimizer = build_optimizer(config, schedule)
    if saved_step is None:
        first, opt_state = 0, optimizer.init(model.params)
    else:
        first, opt_state = saved_step + 1, run.read_optimizer(saved_step, jax.eval_shape(optimizer.init, model.params))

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
            if is_last or (step and step % config.save_steps == 0):
                saver.save(step, model, opt_state, {"config": config.model_dump(mode="json"), "task": task.state(step)})
    return model


def _check_unused(run: RunFolder) -> None:
    """Refuse to start in a folder where someone else's files would be overwritten."""
    for name in ("config.yaml", run.model_files.name, *Logs.FILES):
        if (run.path / name).exists() and not run.checkpoints.is_dir():
            raise InputError(
                f"{run.path} is not a run folder, and its {name} would be overwritten. Set another output_dir."
            )
