"""Resolve a run's config from a file or bundled name, and its overrides."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxprefix.checkpoints import RunFolder
from jaxprefix.errors import InputError
from jaxprefix.run_config import RunConfig
from jaxprefix.settings import flatten, merge, parse_override, read_yaml, suggest
from jaxprefix.tasks import TASKS
from jaxprefix.text import user_path

__all__ = ["bundled_configs", "load_config"]


def bundled_configs() -> dict[str, Path]:
    """The configs that ship with jaxprefix: inside the package in a wheel, and beside it in a checkout."""
    package = Path(__file__).parents[1]
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def load_config(config: str | Path | Mapping[str, Any], overrides: Sequence[str] = (), **keys: Any) -> RunConfig:
    values, places = (merge({}, config), {}) if isinstance(config, Mapping) else read_yaml(_find(config))
    if (
        not isinstance(config, Mapping)
        and values.get("output_dir") == "."
        and RunFolder(_find(config).parent).is_ours()
    ):
        values["output_dir"] = str(_find(config).parent)  # A run's own config names no place, so that the run can move.
    for changes in (*map(parse_override, overrides), keys):
        values = merge(values, changes)
        places = {key: place for key, place in places.items() if key not in flatten(changes)}
    if not isinstance(config, Mapping):
        values.setdefault("output_dir", f"runs/{Path(config).stem}")
    task = str(values.get("task", "grpo"))
    if task not in TASKS:
        known = f"these are: {', '.join(TASKS)}.{suggest(task, [*TASKS])}"
        raise InputError(f"{places.get('task', 'task')}: there is no task {task!r}; {known}")
    return TASKS[task].Config.parse(values, places)


def _find(config: str | Path) -> Path:
    path, bundled = user_path(config), bundled_configs()
    if path.is_file():
        return path
    if (name := str(config).removesuffix(".yaml")) in bundled:
        return bundled[name]
    known = f"the bundled configs are {', '.join(bundled)}.{suggest(name, [*bundled])}"
    raise InputError(f"There is no config file {config}, and {known}")
