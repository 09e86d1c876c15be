"""Change a run's tokenizer or grammar between two steps, and keep what the earlier steps were trained with."""

import shutil
from pathlib import Path

from jaxprefix.checkpoints.huggingface import WEIGHTS
from jaxprefix.checkpoints.run import RunFolder, file_checksum

__all__ = ["copy_replaced_files", "keep_model_files", "reinstate_model_files"]


def keep_model_files(run: RunFolder) -> None:
    """Copy the files of `model/` that an amendment may replace. Each copy is named by its checksum."""
    run.replaced_files.mkdir(exist_ok=True)
    for file in run.model_files.rglob("*"):
        if file.is_file() and file.name != WEIGHTS:
            shutil.copyfile(file, run.replaced_files / str(file_checksum(file)))


def reinstate_model_files(run: RunFolder, step: int) -> None:
    """Undo the amendments that came after `step`."""
    recorded = run.record(step)["files"]
    if not run.replaced_files.is_dir():
        return
    for file in run.model_files.glob("*.jinja"):
        if file.name not in recorded:
            file.replace(run.replaced_files / str(file_checksum(file)))
    copy_replaced_files(run, step, run.model_files)


def copy_replaced_files(run: RunFolder, step: int, folder: Path) -> None:
    """Make each copy that `folder` has of a file of `model/` the one that `step` was trained with."""
    recorded = run.record(step)["files"]
    for name, digest in recorded.items():
        is_replaced = (run.replaced_files / digest).exists() and file_checksum(run.model_files / name) != digest
        if is_replaced and (folder == run.model_files or (folder / name).exists()):
            shutil.copyfile(run.replaced_files / digest, folder / name)
