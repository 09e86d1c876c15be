"""Read rows from JSON lines, JSON, CSV and Parquet, or from Python."""

import csv
import io
import itertools
import json
import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from jaxprefix.errors import InputError, UnsupportedError
from jaxprefix.settings import suggest
from jaxprefix.text import check_size, read_text

__all__ = ["Row", "check_exists", "read_choices", "read_rows", "rows_of", "table_records"]

_MAX_BYTES = 2**30
_HEADER_WITHIN = 20  # Rows; there may be a title above it.


class Row(NamedTuple):
    """A record, and its file and line for error messages."""

    place: str
    columns: dict[str, Any]


def check_exists(path: str, key: str, origin: str | None) -> str:
    """Pass on the `path` that a config's `key` gives, or say where to get the file."""
    if not Path(path).expanduser().exists():
        raise InputError(
            f"{key}: there is no file {path}."
            + (f" Get it from {origin}, and set {key} to its path." if origin else "")
        )
    return path


def read_rows(path: str | Path, needed: Collection[str], optional: Collection[str] = ()) -> list[Row]:
    """Read a `.jsonl`, `.json`, `.csv`, `.tsv` or `.parquet` file, each of whose rows must have the `needed` columns.

    A column whose name differs from a needed or `optional` one only in case, spaces or underscores is taken for it.
    """
    suffix = Path(path).suffix.lower()
    if suffix == ".parquet":
        return rows_of(str(path), _parquet_records(path), needed, optional)
    if suffix not in (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ""):
        raise UnsupportedError(f"{path}: cannot read {suffix} files; use .jsonl, .json, .csv, .tsv or .parquet.")
    text = read_text(path, _MAX_BYTES)
    if suffix in (".csv", ".tsv"):
        rows = list(_csv_rows(str(path), text, needed, optional))
    elif text.lstrip().startswith("["):
        return rows_of(str(path), _parse_json(text, path), needed, optional)
    else:
        lines = ((number, line) for number, line in enumerate(text.split("\n"), start=1) if line.strip())
        rows = [_row(f"{path}:{n}", _parse_json(line, path, n), needed, optional) for n, line in lines]
    return _not_empty(rows, path)


def rows_of(name: str, records: Iterable[Any], needed: Collection[str], optional: Collection[str] = ()) -> list[Row]:
    """Take rows that have no line numbers, such as a list of dicts or a `datasets.Dataset`, counting them from 1."""
    return _not_empty([_row(f"{name}, row {n}", row, needed, optional) for n, row in enumerate(records, start=1)], name)


def table_records(rows: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Drop the nulls with which Arrow gives all the objects of a column the same keys."""

    def bare(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: bare(inner) for key, inner in value.items() if inner is not None}
        return list(map(bare, value)) if isinstance(value, list) else value

    return [{name: bare(value) for name, value in row.items()} for row in rows]


def read_choices(path: str | Path) -> list[str]:
    """Read a list of answers: a JSON list in a `.json` file, and in any other one answer a line."""
    text = read_text(path, _MAX_BYTES)
    if Path(path).suffix.lower() != ".json":
        return _not_empty([line.strip() for line in text.split("\n") if line.strip()], path)
    if not isinstance(choices := _parse_json(text, path), list):
        raise InputError(f"{path}: expected a JSON list of answers, got a {type(choices).__name__}.")
    return _not_empty(choices, path)


def _not_empty(rows: list, name: str | Path) -> list:
    if not rows:
        raise InputError(f"{name}: there are no rows.")
    return rows


def _row(place: str, record: object, needed: Collection[str], optional: Collection[str]) -> Row:
    if not isinstance(record, Mapping):
        raise InputError(f"{place}: expected an object with named columns, got a {type(record).__name__}.")
    names = _checked_names(place, list(map(str, record)), needed, optional)
    values = (None if isinstance(x, float) and math.isnan(x) else x for x in record.values())  # As pandas writes null.
    return Row(place, dict(zip(names, values, strict=True)))


def _parse_json(text: str, path: str | Path, line: int | None = None) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        expected = "a JSON object on each line" if line else "JSON"
        raise InputError(
            f"{path}:{line or error.lineno}: expected {expected}: {error.msg}, column {error.colno}."
        ) from None


def _parquet_records(path: str | Path) -> list[dict[str, Any]]:
    import pyarrow.parquet

    try:
        return table_records(pyarrow.parquet.read_table(check_size(path, _MAX_BYTES)).to_pylist())
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path}: this cannot be read as Parquet: {error}") from None


def _csv_rows(path: str, text: str, needed: Collection[str], optional: Collection[str]) -> Iterator[Row]:
    known = {*needed, *optional}
    # The header is the row, under any delimiter, that names the most known columns; then the widest, then the first.
    _, _, _, delimiter, line, header = max(
        (
            (len(known & set(_names(cells, known))), sum(map(bool, cells)), -line, delimiter, line, cells)
            for delimiter in ",;\t|"
            for line, cells in itertools.islice(_records(path, text, delimiter, strict=False), _HEADER_WITHIN)
        ),
        key=lambda found: (found[0], found[1] if found[0] else found[1] > 1, found[2]),
        default=(0, 0, 0, ",", 1, []),
    )
    names = _checked_names(f"{path}:{line}", header, needed, optional)
    for number, cells in _records(path, text, delimiter, strict=True):
        if number <= line:
            continue
        if any(names[len(cells) :]) or any(cell.strip() for cell in cells[len(names) :]):
            raise InputError(
                f"{path}:{number}: the row has {len(cells)} fields and the header has {len(names)}. "
                f"Text that contains {delimiter!r} needs double quotes around it."
            )
        yield Row(f"{path}:{number}", {name: cell for name, cell in zip(names, cells, strict=False) if name})


def _records(path: str, text: str, delimiter: str, *, strict: bool) -> Iterator[tuple[int, list[str]]]:
    """Each record that is not blank, with the line that it begins on. Only quotes keep the spaces around a field."""
    lines = io.StringIO(text).readlines() if strict else list(itertools.islice(io.StringIO(text), 1000))
    reader, line = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict), 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                typed = "".join(lines[line - 1 : reader.line_num])
                yield line, [cell if '"' + cell.replace('"', '""') + '"' in typed else cell.strip() for cell in cells]
            line = reader.line_num + 1
    except csv.Error as error:
        if strict:
            raise InputError(f"{path}:{line}: this is not valid CSV ({error}). Check its double quotes.") from None


def _names(given: list[str], needed: Collection[str]) -> list[str]:
    def plain(name: str) -> str:
        return re.sub(r"[\s_-]+", "", name).casefold()

    spellings = {plain(name): name for name in needed if name not in given}
    return [spellings.get(plain(name), name.strip()) for name in given]


def _checked_names(place: str, given: list[str], needed: Collection[str], optional: Collection[str]) -> list[str]:
    names = _names(given, [*optional, *needed])
    for name in sorted(set(needed) - set(names)):
        raise InputError(f"{place}: there is no column {name!r} among {names}.{suggest(name, names)}")
    for name in (name for name in names if name and names.count(name) > 1):
        raise InputError(f"{place}: more than one column is named {name!r}.")
    return names
