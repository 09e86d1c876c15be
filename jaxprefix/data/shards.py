"""Find the data files that a folder or a glob stands for."""

import glob
import logging
import re
from collections.abc import Iterable
from pathlib import Path

from jaxprefix.data.files import FORMATS, format_of
from jaxprefix.errors import InputError
from jaxprefix.text import user_path

__all__ = ["files_in_folder", "files_matching", "is_glob"]

logger = logging.getLogger(__name__)

_SPLITS = ("train", "test", "validation", "valid", "val", "dev", "eval")
# The library `datasets` writes these files beside the data.
_METADATA = ("dataset_info.json", "dataset_infos.json")


def is_glob(source: str) -> bool:
    """Return whether `source` has a wildcard. An existing path is never a glob, whatever its name holds."""
    return glob.escape(source) != source and not user_path(source).exists()


def files_matching(pattern: str) -> list[Path]:
    """List the files that match a glob, in which `**` spans folders."""
    matches = [Path(name) for name in glob.glob(str(user_path(pattern)), recursive=True)]
    return _in_order(match for match in matches if match.is_file())


def files_in_folder(folder: Path, split: str, *, is_chosen: bool) -> list[Path]:
    """List the shards in a folder. If their paths name splits, as `data/train-00000.parquet` does, list one split's.

    Args:
        folder: The folder, which is searched with its subfolders.
        split: The split that is wanted.
        is_chosen: Whether the user named `split`. Then it is an error if the folder has no splits.
    """
    files = _in_order(file for file in folder.rglob("*") if _is_shard(file.relative_to(folder)) and file.is_file())
    if not files:
        raise InputError(f"{folder}: the folder holds no data file. These are read: {', '.join(FORMATS)}.")
    if is_chosen or any(_splits_of(file.relative_to(folder)) for file in files):
        files = _of_split(folder, files, split)

    # Files in other formats or other subfolders are usually copies, statistics or subsets, and not further shards.
    first = files[0]
    for file in files:
        if file.parent != first.parent or format_of(file) != format_of(first):
            raise InputError(
                f"{folder}: {first} and {file} do not look like shards of one data set. Name the files to read with "
                f"a list, or with a glob such as {first.parent / '*'}{''.join(first.suffixes[-2:])}."
            )
    return files


def _is_shard(path: Path) -> bool:
    is_hidden = any(part.startswith((".", "_")) for part in path.parts)
    return format_of(path) in FORMATS and not is_hidden and path.name not in _METADATA


def _splits_of(path: Path) -> list[str]:
    return [split for split in _SPLITS if _has_word(path, split)]


def _has_word(path: Path, word: str) -> bool:
    return re.search(rf"(?<![a-z]){re.escape(word)}(?![a-z])", str(path), re.IGNORECASE) is not None


def _of_split(folder: Path, files: list[Path], split: str) -> list[Path]:
    chosen = []
    present = set()
    for file in files:
        path = file.relative_to(folder)
        splits = _splits_of(path)
        present.update(splits)
        if _has_word(path, split):
            if len(splits) > 1:
                raise InputError(f"{file}: the path names the splits {splits}. Name the files with a list or a glob.")
            chosen.append(file)
        elif not splits:
            logger.warning("%s is left out, because its name does not hold the split %r.", file, split)
    if not chosen:
        raise InputError(
            f"{folder}: no file is named after the split {split!r}. The splits there are {sorted(present)}. "
            f"Choose one as {folder}:SPLIT, or name the files with a glob."
        )
    return chosen


def _in_order(files: Iterable[Path]) -> list[Path]:
    """Sort by name, with numbers by value, so that `part-2` comes before `part-10` on every file system."""

    def key(file: Path) -> tuple[list[int | str], Path]:
        pieces = re.split(r"(\d+)", str(file))
        return [int(piece) if piece.isdecimal() else piece for piece in pieces], file

    return sorted(files, key=key)
