"""Read rows from JSON lines, JSON, CSV and Parquet, or from Python."""

import json
import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from jaxprefix.data.columns import Row, checked_names
from jaxprefix.data.spreadsheets import spreadsheet_rows
from jaxprefix.errors import InputError, UnsupportedError
from jaxprefix.text import read_text, user_path

__all__ = ["check_exists", "read_choices", "read_rows", "rows_of", "table_records"]

_MAX_BYTES = 2**30
_SPREADSHEETS, _JSON_LINES = (".csv", ".tsv"), (".jsonl", ".ndjson")


def check_exists(path: str, key: str, origin: str | None) -> str:
    """Pass on the `path` that a config's `key` gives, or say where to get the file."""
    if not user_path(path).exists():
        remedy = f" Get it from {origin}, and set {key} to its path." if origin else ""
        raise InputError(f"{key}: there is no file {path}.{remedy}")
    return path


def read_rows(path: str | Path, needed: Collection[str], optional: Collection[str] = ()) -> list[Row]:
    """Read a `.jsonl`, `.json`, `.csv`, `.tsv` or `.parquet` file, each of whose rows must have the `needed` columns.

    A column whose name differs from a needed or `optional` one only in case, spaces or underscores is taken for it.
    """
    suffix = Path(path).suffix.lower()
    if suffix == ".parquet":
        from jaxprefix.data.parquet import parquet_rows  # Arrow takes long to import.

        return rows_of(str(path), table_records(parquet_rows(path, _MAX_BYTES)), needed, optional)
    if suffix not in (*_SPREADSHEETS, *_JSON_LINES, ".json", ""):
        raise UnsupportedError(f"{path}: cannot read {suffix} files; use .jsonl, .json, .csv, .tsv or .parquet.")
    text = read_text(path, _MAX_BYTES)
    if suffix in _SPREADSHEETS:
        return _not_empty(list(spreadsheet_rows(str(path), text, needed, optional)), path)
    return _not_empty([_row(place, record, needed, optional) for place, record in _json_records(path, text)], path)


def rows_of(name: str, records: Iterable[Any], needed: Collection[str], optional: Collection[str] = ()) -> list[Row]:
    """Take rows that have no line numbers, such as a list of dicts or a `datasets.Dataset`, counting them from 1."""
    return _not_empty([_row(place, record, needed, optional) for place, record in _counted(name, records)], name)


def table_records(rows: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Drop the nulls with which Arrow gives all the objects of a column the same keys."""

    def bare(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: bare(inner) for key, inner in value.items() if inner is not None}
        return list(map(bare, value)) if isinstance(value, list) else value

    return [{name: bare(value) for name, value in row.items()} for row in rows]


def read_choices(path: str | Path) -> list[str]:
    """Read a list of answers: a JSON list in a `.json` file, and in a text file one answer a line."""
    suffix = Path(path).suffix.lower()
    if suffix in (*_SPREADSHEETS, *_JSON_LINES, ".parquet"):
        raise UnsupportedError(
            f"{path}: a {suffix} file's header, quotes and columns cannot be told from a list's items. "
            "Use a .txt file with one item a line, or a .json list."
        )
    text = read_text(path, _MAX_BYTES)
    if suffix != ".json":
        return _not_empty([line.strip() for line in text.split("\n") if line.strip()], path)
    if not isinstance(choices := _parse_json(text, path), list):
        raise InputError(f"{path}: expected a JSON list of answers, got a {type(choices).__name__}.")
    return _not_empty(choices, path)


def _not_empty(rows: list, name: str | Path) -> list:
    if not rows:
        raise InputError(f"{name}: there are no rows.")
    return rows


def _counted(name: str | Path, records: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    return ((f"{name}, row {number}", record) for number, record in enumerate(records, start=1))


def _row(place: str, record: object, needed: Collection[str], optional: Collection[str]) -> Row:
    if not isinstance(record, Mapping):
        raise InputError(f"{place}: expected an object with named columns, got a {type(record).__name__}.")
    names = checked_names(place, list(map(str, record)), needed, optional)
    values = (None if isinstance(x, float) and math.isnan(x) else x for x in record.values())  # As pandas writes null.
    return Row(place, dict(zip(names, values, strict=True)))


def _json_records(path: str | Path, text: str) -> Iterable[tuple[str, Any]]:
    """Each record with its place: from a list, from one object over several lines, or from an object a line."""
    lines = [(number, line) for number, line in enumerate(text.split("\n"), start=1) if line.strip()]
    first = lines[0][1].strip() if lines else ""
    if first.startswith("["):
        return _counted(path, _parse_json(text, path))
    if first != "{" and len(lines) != 1:
        return ((f"{path}:{number}", _parse_json(line, path, number)) for number, line in lines)
    place, record = f"{path}:{lines[0][0]}", _parse_json(text, path)
    if isinstance(record, dict) and record and all(isinstance(x, dict) and "0" in x for x in record.values()):
        raise InputError(f'{place}: this holds columns, and not rows. In pandas, write it with orient="records".')
    return [(place, record)]


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"an object has the key {max(keys, key=keys.count)!r} more than once")
    return record


_JSON = json.JSONDecoder(object_pairs_hook=_without_repeats)


def _parse_json(text: str, path: str | Path, line: int | None = None) -> Any:
    try:
        return _JSON.decode(text)
    except json.JSONDecodeError as error:
        expected = "a JSON object on each line" if line else "JSON"
        found = f"{error.msg}, column {error.colno}, at {text[error.pos : error.pos + 20]!r}"
        raise InputError(f"{path}:{line or error.lineno}: expected {expected}: {found}.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}:{line}: {error}." if line else f"{path}: {error}.") from None
