"""Evaluate any model as a run of some config evaluates its own."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxprefix.checkpoints import RunFolder
from jaxprefix.checkpoints.peft import split_revision
from jaxprefix.errors import InputError
from jaxprefix.language.config import LanguageConfig
from jaxprefix.plugins import short_name
from jaxprefix.run_config import RunConfig
from jaxprefix.tasks import State
from jaxprefix.tasks.language import LanguageTask
from jaxprefix.text import user_path
from jaxprefix.training.config import load_config
from jaxprefix.training.devices import on_mesh
from jaxprefix.training.step import as_saved

__all__ = ["evaluate"]


def evaluate(source: str, config: str | Path | Mapping[str, Any], *overrides: str) -> dict[str, float | None]:
    """The metrics that a run of `config` would log for the model at `source`. Nothing is written.

    A loss that has a reference still compares with the model that the config starts from.
    """
    settings = load_config(config, overrides)
    data = dict(settings)["data"]
    if data.eval is None and data.train is not None and not dict(data).get("hold_out"):
        raise InputError("The config has no rows to evaluate on. Set data.eval.")
    with on_mesh(settings.mesh):
        of_source = _starting_from(settings, source).resolved(None)
        task = settings.code("task")(of_source, None)
        model = task.initial_model()
        if isinstance(task, LanguageTask) and isinstance(settings, LanguageConfig):
            task.compare_with_start_of(settings)
        state, step = _state_of(source, settings, as_saved(task.initial_state()))
        report = task.evaluate(model, state, step, lambda *_: None)
    metrics = {name: x for name, x in report.metrics.items() if name.startswith("eval/")}
    return {name: x if math.isfinite(x) else None for name, x in metrics.items()}


def _state_of(source: str, config: RunConfig, first: State) -> tuple[State, int]:
    """The state and the step that were saved with `source`, if it is a run of this task; else those of step 0."""
    name, revision = split_revision(source)
    run = RunFolder(user_path(name))
    if not run.is_ours():
        return first, 0
    step = run.find(int(revision) if revision else None)
    saved = run.record(step)["trainer"]
    if short_name(saved["config"]["task"]) != short_name(config.task):
        return first, 0
    return first | saved["task"], step


def _starting_from(config: RunConfig, source: str) -> RunConfig:
    """The config of a run that starts from `source` as it is, with its own adapter or none."""
    changes = {"model": dict(config)["model"].model_copy(update={"source": source, "revision": None})}
    for key, field in type(config).model_fields.items():
        if key in ("use_peft", "use_rslora") or key.startswith("lora_"):
            changes[key] = field.default
    return config.model_copy(update=changes)
