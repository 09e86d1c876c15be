"""Read the rows that `data.train` or `data.eval` names, wherever they are kept."""

import hashlib
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from jaxprefix.checkpoints import checksum
from jaxprefix.data.columns import Row
from jaxprefix.data.files import FORMATS, format_of, missing_file, read_rows, rows_of, table_records
from jaxprefix.data.generated import SCHEME, generated_rows
from jaxprefix.data.hub import hub_records, is_saved_dataset, saved_records
from jaxprefix.data.shards import files_in_folder, files_matching, is_glob
from jaxprefix.errors import InputError
from jaxprefix.text import text_fingerprint, user_path

__all__ = ["Source", "as_source", "as_stored", "eval_fingerprint", "read_source"]

# One name, a tuple of names, or a list of rows. A name is a file, a folder, a glob, a hub id or a generated task.
Source = str | tuple[str, ...] | list[Any]

_IN_PYTHON = "<passed in Python: "
_DEFAULT_SPLITS = {"data.train": "train", "data.eval": "test"}
_WITH_SPLIT = re.compile(r"(?P<location>[^:]+):(?P<split>.+)")
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(@.+)?")


class _Records(NamedTuple):
    """Rows that come from no file of their own, with the name that error messages give them."""

    name: str
    records: list[Any]


def as_source(given: Any) -> Source:
    """Turn the value of `data.train` or `data.eval` into a `Source`, or raise `ValueError`."""
    if isinstance(given, str | Path):
        return str(given)
    if isinstance(given, Mapping):
        raise ValueError(f"expected rows, got a mapping with the keys {list(given)!r:.80}. Pass one of its splits.")
    if hasattr(given, "features") and hasattr(given, "with_format"):  # The library `datasets` has both.
        return table_records(given)
    if hasattr(given, "__arrow_c_stream__"):  # Iterating over a data frame would give its columns.
        import pyarrow  # Arrow is slow to import.

        return table_records(pyarrow.table(given).to_pylist())

    if isinstance(given, Iterable):
        items = list(given)
    elif hasattr(given, "__len__") and hasattr(given, "__getitem__"):
        items = [given[index] for index in range(len(given))]
    else:
        raise ValueError(f"expected a path, a hub id, or a list of paths or of rows, got {given!r:.80}.")
    if items and all(isinstance(item, str | Path) for item in items):
        return tuple(str(item) for item in items)
    return items


def as_stored(source: Source) -> str | list[str]:
    """Give a source the form that it has in a run's config. Of rows that were passed in Python, that is their count."""
    if isinstance(source, list):
        return f"{_IN_PYTHON}{len(source)} rows>"
    return source if isinstance(source, str) else list(source)


def read_source(
    source: Source, key: str, needed: Collection[str], optional: Collection[str] = (), origin: str | None = None
) -> list[Row]:
    """Read all rows of a source, in order.

    Args:
        source: The value of the config's `key`.
        key: "data.train" or "data.eval". It decides which split is read where the source names none.
        needed, optional: The columns, as in `read_rows`.
        origin: Where to get a file that is missing.
    """
    if isinstance(source, list):
        return rows_of(key, source, needed, optional)
    rows = []
    for part in _parts(source, key, origin):
        if isinstance(part, _Records):
            rows += rows_of(part.name, part.records, needed, optional)
        else:
            rows += read_rows(part, needed, optional)
    return rows


def eval_fingerprint(source: Source | None) -> str | None:
    """Fingerprint what `data.eval` names. Rows that were passed in Python, and a source that is gone, have None."""
    if source is None or isinstance(source, list):
        return None
    try:
        parts = list(_parts(source, "data.eval", origin=None))
    except InputError:  # Reading the source reports this.
        return None
    fingerprints = []
    for part in parts:
        fingerprint = checksum(part.records) if isinstance(part, _Records) else text_fingerprint(part)
        if fingerprint is None:
            return None
        fingerprints.append(fingerprint)
    if len(fingerprints) == 1:
        return fingerprints[0]
    return hashlib.sha256(" ".join(fingerprints).encode()).hexdigest()


def _parts(source: str | tuple[str, ...], key: str, origin: str | None) -> Iterator[str | Path | _Records]:
    """Yield each file that a source stands for, and the records of each data set that is not read from files."""
    for name in [source] if isinstance(source, str) else source:
        if name.startswith(_IN_PYTHON):
            raise InputError(f"{key}: this run was given its rows in Python. Pass them to jp.train, or name a file.")
        if name.startswith(SCHEME):
            yield _Records(name, generated_rows(name))
            continue

        location, chosen_split = _location_and_split(name)
        split = chosen_split or _DEFAULT_SPLITS[key]
        path = user_path(location)
        # A folder that is named like a Parquet file is one table, as Spark writes it.
        is_one_table = format_of(path) == ".parquet" or not path.is_dir()
        if is_saved_dataset(path):
            yield _Records(name, saved_records(path, split, is_chosen=bool(chosen_split)))
        elif not is_one_table:
            yield from files_in_folder(path, split, is_chosen=bool(chosen_split))
        elif _is_hub_id(location):
            yield _Records(f"{location}:{split}", hub_records(location, split))
        else:
            yield from _files(name, key, origin)


def _location_and_split(name: str) -> tuple[str, str | None]:
    """Split `location:split` into its two parts. An existing path is never split."""
    match = _WITH_SPLIT.fullmatch(name)
    if match is None or user_path(name).exists():
        return name, None
    return match["location"], match["split"]


def _is_hub_id(name: str) -> bool:
    """A name that ends like a data file, or whose first part is a folder here, is a path, even if it is mistyped."""
    if not _HUB_ID.fullmatch(name):
        return False
    owner = name.partition("/")[0]
    return format_of(name) not in FORMATS and not Path(owner).exists()


def _files(name: str, key: str, origin: str | None) -> list[str] | list[Path]:
    if user_path(name).exists():
        return [name]
    files = files_matching(name) if is_glob(name) else []
    if not files:
        raise missing_file(name, key, origin)
    return files
