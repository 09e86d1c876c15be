"""Resolve a run's config from a file or bundled name, and its overrides."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxprefix.errors import InputError
from jaxprefix.settings import flatten, merge, parse_override, read_yaml, suggest
from jaxprefix.tasks import TASKS, RunConfig
from jaxprefix.text import user_path

__all__ = ["bundled_configs", "check_resumable", "load_config"]

# Keys that say how far and where a run goes and what is watched or kept, and not what a step computes.
# The training file may move, since its rows are compared.
_FREE_ON_RESUME = {
    *("output_dir", "max_steps", "num_train_epochs", "save_steps", "save_total_limit", "token_budget"),
    *("activation_checkpointing", "kv_budget", "mesh.data", "mesh.fsdp", "mesh.tensor", "mesh.timeout"),
    *("eval_steps", "per_device_eval_batch_size", "logging_steps", "log_completions", "full_determinism"),
    *("data.train", "data.eval", "data.max_eval_rows", "data.origin"),
}


def bundled_configs() -> dict[str, Path]:
    """The configs that ship with jaxprefix: inside the package in a wheel, and beside it in a checkout."""
    package = Path(__file__).parents[1]
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def load_config(config: str | Path | Mapping[str, Any], overrides: Sequence[str] = (), **keys: Any) -> RunConfig:
    values, places = (merge({}, config), {}) if isinstance(config, Mapping) else read_yaml(_find(config))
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


def check_resumable(config: RunConfig, saved: Mapping[str, Any]) -> None:
    """Refuse to continue a run under settings that would make it another one."""
    # Parsing gives a key that is newer than the checkpoint its default.
    was, now = (flatten(c.model_dump(mode="json")) for c in (load_config(saved).resolved(saved), config))
    free = set(_FREE_ON_RESUME)
    if now.get("data.hold_out") and None in (was["data.eval"], now["data.eval"]):
        free.remove("data.eval")  # It decides whether the last rows are trained on.
    changed = [key for key in was | now if key not in free and was.get(key) != now.get(key)]
    if changed:
        listed = "".join(f"\n  {key}: was {was.get(key)!r}, is now {now.get(key)!r}" for key in changed)
        raise InputError(
            f"{config.output_dir} holds a run with other settings. Set another output_dir, or undo:{listed}"
        )


def _find(config: str | Path) -> Path:
    path, bundled = user_path(config), bundled_configs()
    if path.is_file():
        return path
    if (name := str(config).removesuffix(".yaml")) in bundled:
        return bundled[name]
    known = f"the bundled configs are {', '.join(bundled)}.{suggest(name, [*bundled])}"
    raise InputError(f"There is no config file {config}, and {known}")
