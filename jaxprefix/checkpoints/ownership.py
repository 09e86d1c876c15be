"""Tell the folders and files that jaxprefix wrote from a user's, before anything is written over."""

import contextlib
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
    """A run folder has a mark. One of format 1 has none, and is known by a step's record."""
    return (path / MARK).is_file() or any(map(_is_record, path.glob("checkpoints/*/record/metadata")))


def is_unfinished_step(path: Path) -> bool:
    """Whether this entry of `checkpoints/` was left by a save, a copy or a removal that was cut short."""
    return bool(_UNFINISHED_STEP.fullmatch(path.name))


def check_unused_or_a_run(path: Path) -> None:
    """Refuse an `output_dir` that holds anything of someone else's."""
    if path.exists() and not path.is_dir():
        raise InputError(f"output_dir: {path} is a file. Set it to a new or empty folder.")
    if not path.exists() or is_run_folder(path) or _stopped_before_saving(path):
        return
    names = sorted(entry.name for entry in path.iterdir() if not _is_harmless(entry))
    if names:
        raise InputError(
            f"{path} is neither empty nor a run folder: it holds {names[0]}. Nothing was changed, in case your files "
            "would be overwritten. Set output_dir to a new or empty folder."
        )


def _is_record(file: Path) -> bool:
    with contextlib.suppress(InputError):
        return read_json(file).keys() >= {"format", "versions", "leaves", "checksum"}
    return False


def _is_harmless(entry: Path) -> bool:
    return entry.name in _MADE_BY_THE_SYSTEM or (entry.name == LOCK and entry.is_file() and not entry.stat().st_size)


def _stopped_before_saving(path: Path) -> bool:
    """Whether this is a run of format 1 that has no step yet. Its resolved config then names this very folder."""
    steps = path / "checkpoints"
    if not (steps.is_dir() and all(map(is_unfinished_step, steps.iterdir())) and (path / "tensorboard").is_dir()):
        return False
    with contextlib.suppress(OSError, TypeError, KeyError, yaml.YAMLError):
        config = yaml.safe_load((path / "config.yaml").read_bytes())
        return {"mesh", "adam_epsilon"} <= set(config) and path.samefile(config["output_dir"])
    return False
