"""Resolve a run's config from a file or bundled name, and its overrides."""

import inspect
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxprefix.checkpoints import RunFolder
from jaxprefix.errors import InputError
from jaxprefix.plugins import Finder, Found, code_fingerprint, passed_in_python
from jaxprefix.run_config import RunConfig
from jaxprefix.settings import flatten, merge, parse_override, read_yaml, suggest
from jaxprefix.tasks import TASKS, Task
from jaxprefix.text import reading_once, user_path

__all__ = ["bundled_configs", "load_config"]

_LOSS_HOOKS = ("loss_fn", "compute_loss_func")  # The names under which other trainers take a loss.


def bundled_configs() -> dict[str, Path]:
    """The configs that ship with jaxprefix: inside the package in a wheel, and beside it in a checkout."""
    package = Path(__file__).parents[1]
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def load_config(config: str | Path | Mapping[str, Any], overrides: Sequence[str] = (), **keys: Any) -> RunConfig:
    """Read and check a config, and find the task and the optimizer that it names."""
    values, places = _read(config)
    for changes in (*map(parse_override, overrides), keys):
        values = merge(values, changes)
        places = {key: place for key, place in places.items() if key not in flatten(changes)}
    if not isinstance(config, Mapping):
        values.setdefault("output_dir", f"runs/{Path(config).stem}")
    hook = next((key for key in _LOSS_HOOKS if key in values), None)
    if hook:
        raise InputError(f"{hook}: a loss of your own is a task. Subclass jp.Task, and pass the class as `task`.")

    with reading_once():
        name = values.get("task", "grpo")
        task = _find_task(name, places.get("task", "task"))
        values["task"] = name if isinstance(name, str) else passed_in_python(name)
        settings = task.value.Config.parse(values, places)
        return settings.with_code(task=task, optimizer=_find_code("optimizer", settings.optimizer))


def _read(config: str | Path | Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """The values of a config, and the file and line of each."""
    if isinstance(config, Mapping):
        return merge({}, config), {}
    file = _find(config)
    values, places = read_yaml(file)
    if values.get("output_dir") == "." and RunFolder(file.parent).is_ours():
        values["output_dir"] = str(file.parent)  # A run's own config names no place, so that the run can move.
    return values, places


def _find_task(name: object, place: str) -> Found:
    if isinstance(name, str) and name in TASKS:
        return Found(TASKS[name])
    if isinstance(name, str) and not {".", ":"} & set(name):
        raise InputError(
            f"{place}: there is no task {name!r}. Give file.py:MyTask, or one of {', '.join(TASKS)}."
            f"{suggest(name, [*TASKS])}"
        )
    found = _find_code("task", name)
    task = found.value
    if not (isinstance(task, type) and issubclass(task, Task)):
        raise InputError(f"{place}: a task of your own must be a subclass of jp.Task, and {task!r:.80} is not.")
    missing = [method for method in ("rows", "loss") if getattr(task, method) is getattr(Task, method)]
    if missing and task.gradients is Task.gradients:
        raise InputError(f"{place}: {task.__name__} must define {' and '.join(missing)}, or else gradients.")
    if not issubclass(task.Config, Task.Config):
        raise InputError(f"{place}: {task.__name__}.Config must be a subclass of jp.Task.Config.")
    if isinstance(name, str) and not found.fingerprint:  # It was imported.
        return Found(task, code_fingerprint(f"{inspect.getfile(task)}:{task.__name__}"))
    return found


def _find_code(key: str, given: object) -> Found:
    return Found(Finder(key)(given), code_fingerprint(given)) if isinstance(given, str) else Found(given)


def _find(config: str | Path) -> Path:
    path = user_path(config)
    if path.is_file():
        return path
    bundled = bundled_configs()
    name = str(config).removesuffix(".yaml")
    if name in bundled:
        return bundled[name]
    known = f"the bundled configs are {', '.join(bundled)}.{suggest(name, [*bundled])}"
    raise InputError(f"There is no config file {config}, and {known}")
