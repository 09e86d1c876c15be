"""Keep and restore the earlier versions of a run's model files.

An amendment replaces a chat template or a grammar in `model/` between two steps. The files that the earlier steps were
trained with are kept in `replaced/`, where each is named by its checksum.
"""

import shutil
from pathlib import Path

from jaxprefix.checkpoints.huggingface import WEIGHTS
from jaxprefix.checkpoints.integrity import file_checksum
from jaxprefix.checkpoints.run import RunFolder

__all__ = ["copy_replaced_files", "keep_model_files", "reinstate_model_files"]


def keep_model_files(run: RunFolder) -> None:
    """Copy to `replaced/` each file of `model/` that an amendment may replace."""
    run.replaced_files.mkdir(exist_ok=True)
    for file in run.model_files.rglob("*"):
        if file.is_file() and file.name != WEIGHTS:
            shutil.copyfile(file, run.replaced_files / str(file_checksum(file)))


def reinstate_model_files(run: RunFolder, step: int) -> None:
    """Undo the amendments that came after `step`."""
    recorded = run.record(step)["files"]
    if not run.replaced_files.is_dir():
        return
    # A template that was added later has no earlier version to overwrite it, so it is moved away.
    for file in run.model_files.glob("*.jinja"):
        if file.name not in recorded:
            file.replace(run.replaced_files / str(file_checksum(file)))
    copy_replaced_files(run, step, run.model_files)


def copy_replaced_files(run: RunFolder, step: int, folder: Path) -> None:
    """Overwrite the amended files in `folder` with the versions that `step` was trained with.

    `folder` is the run's `model/` or an export. An export gains no file that it does not already have.
    """
    recorded = run.record(step)["files"]
    for name, digest in recorded.items():
        earlier_version = run.replaced_files / digest
        is_replaced = earlier_version.exists() and file_checksum(run.model_files / name) != digest
        belongs_in_folder = folder == run.model_files or (folder / name).exists()
        if is_replaced and belongs_in_folder:
            shutil.copyfile(earlier_version, folder / name)
