"""Read rows from JSON lines and CSV."""

import csv
import io
import itertools
import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from jaxprefix.errors import InputError, UnsupportedError
from jaxprefix.settings import suggest
from jaxprefix.text import read_text

__all__ = ["Row", "read_rows"]

_MAX_BYTES = 2**30
_HEADER_WITHIN = 20  # Rows; there may be a title above it.


class Row(NamedTuple):
    """A record, and its file and line for error messages."""

    place: str
    columns: dict[str, Any]


def read_rows(path: str | Path, needed: Collection[str]) -> list[Row]:
    """Read a `.jsonl`, `.csv` or `.tsv` file, each of whose rows must have the `needed` columns.

    A column whose name differs from a needed one only in case, spaces or underscores is taken for it.
    """
    text, suffix = read_text(path, _MAX_BYTES), Path(path).suffix.lower()
    if suffix in (".csv", ".tsv"):
        rows = list(_csv_rows(str(path), text, needed))
    elif suffix in (".jsonl", ".ndjson", ".json", ""):
        rows = list(_json_rows(str(path), text, needed))
    else:
        raise UnsupportedError(f"{path}: cannot read {suffix} files; use .jsonl, .csv or .tsv.")
    if not rows:
        raise InputError(f"{path}: the file has no rows.")
    return rows


def _json_rows(path: str, text: str, needed: Collection[str]) -> Iterator[Row]:
    for number, line in enumerate(text.split("\n"), start=1):
        if not line.strip():
            continue
        place = f"{path}:{number}"
        try:
            record = json.loads(line)
        except json.JSONDecodeError as error:
            raise InputError(
                f"{place}: expected a JSON object on each line: {error.msg}, column {error.colno}."
            ) from None
        if not isinstance(record, dict):
            raise InputError(f"{place}: expected a JSON object on each line, got a {type(record).__name__}.")
        yield Row(place, dict(zip(_checked_names(place, list(record), needed), record.values(), strict=True)))


def _csv_rows(path: str, text: str, needed: Collection[str]) -> Iterator[Row]:
    # The header is the row, under any delimiter, that names the most needed columns; then the widest, then the first.
    _, _, _, delimiter, line, header = max(
        (
            (len(set(needed) & set(_names(cells, needed))), sum(map(bool, cells)), -line, delimiter, line, cells)
            for delimiter in ",;\t|"
            for line, cells in itertools.islice(_records(path, text, delimiter, strict=False), _HEADER_WITHIN)
        ),
        key=lambda found: (found[0], found[1] if found[0] else found[1] > 1, found[2]),
        default=(0, 0, 0, ",", 1, []),
    )
    names = _checked_names(f"{path}:{line}", header, needed)
    for number, cells in _records(path, text, delimiter, strict=True):
        if number <= line:
            continue
        if any(names[len(cells) :]) or any(cell.strip() for cell in cells[len(names) :]):
            raise InputError(
                f"{path}:{number}: the row has {len(cells)} fields and the header has {len(names)}. "
                f"Text that contains {delimiter!r} needs double quotes around it."
            )
        yield Row(f"{path}:{number}", {name: cell.strip() for name, cell in zip(names, cells, strict=False) if name})


def _records(path: str, text: str, delimiter: str, *, strict: bool) -> Iterator[tuple[int, list[str]]]:
    """Each record that is not blank, with the line that it begins on."""
    reader, line = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict), 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        if strict:
            raise InputError(f"{path}:{line}: this is not valid CSV ({error}). Check its double quotes.") from None


def _names(given: list[str], needed: Collection[str]) -> list[str]:
    def plain(name: str) -> str:
        return re.sub(r"[\s_-]+", "", name).casefold()

    spellings = {plain(name): name for name in needed if name not in given}
    return [spellings.get(plain(name), name.strip()) for name in given]


def _checked_names(place: str, given: list[str], needed: Collection[str]) -> list[str]:
    names = _names(given, needed)
    for name in sorted(set(needed) - set(names)):
        raise InputError(f"{place}: there is no column {name!r} among {names}.{suggest(name, names)}")
    for name in (name for name in names if name and names.count(name) > 1):
        raise InputError(f"{place}: more than one column is named {name!r}.")
    return names
