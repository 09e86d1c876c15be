"""Tell the folders and files that jaxprefix wrote from a user's own, before anything is overwritten."""

import re
from pathlib import Path

import yaml

from jaxprefix.checkpoints.huggingface import read_json
from jaxprefix.errors import InputError

__all__ = ["LOCK", "MARK", "check_unused_or_a_run", "is_run_folder", "is_unfinished_step"]

MARK = "jaxprefix-run.json"
LOCK = ".lock"

_MADE_BY_THE_SYSTEM = {".DS_Store", "lost+found"}
_UNFINISHED_STEP = re.compile(r"\d+\.(orbax-checkpoint-tmp.*|pruned-tmp|copy-tmp)")


def is_run_folder(path: Path) -> bool:
    """Return whether `path` has the marker file or, as format 1 has no marker, the record of a saved step."""
    if (path / MARK).is_file():
        return True
    return any(_is_record(file) for file in path.glob("checkpoints/*/record/metadata"))


def is_unfinished_step(path: Path) -> bool:
    """Return whether this entry of `checkpoints/` was left by an interrupted save, copy or removal."""
    return bool(_UNFINISHED_STEP.fullmatch(path.name))


def check_unused_or_a_run(path: Path) -> None:
    """Raise `InputError` unless `path` is a new folder, an empty folder or a run folder."""
    if not path.exists():
        return
    if not path.is_dir():
        raise InputError(f"output_dir: {path} is a file. Set it to a new or empty folder.")
    if is_run_folder(path) or _is_format_1_run_without_steps(path):
        return
    names = sorted(entry.name for entry in path.iterdir() if not _is_harmless(entry))
    if names:
        raise InputError(
            f"{path} is neither empty nor a run folder: it holds {names[0]}. Nothing was changed, in case your files "
            "would be overwritten. Set output_dir to a new or empty folder."
        )


def _is_record(file: Path) -> bool:
    try:
        return read_json(file).keys() >= {"format", "versions", "leaves", "checksum"}
    except InputError:
        return False


def _is_harmless(entry: Path) -> bool:
    """Return whether a folder that holds only this entry still counts as empty."""
    if entry.name == LOCK:
        return entry.is_file() and entry.stat().st_size == 0
    return entry.name in _MADE_BY_THE_SYSTEM


def _is_format_1_run_without_steps(path: Path) -> bool:
    """Recognise a run that has neither a marker nor a record by its resolved config, which names this very folder."""
    steps = path / "checkpoints"
    if not steps.is_dir() or not (path / "tensorboard").is_dir():
        return False
    if not all(is_unfinished_step(entry) for entry in steps.iterdir()):
        return False
    try:
        config = yaml.safe_load((path / "config.yaml").read_bytes())
        return {"mesh", "adam_epsilon"} <= set(config) and path.samefile(config["output_dir"])
    except (OSError, TypeError, KeyError, yaml.YAMLError):
        return False
