"""Read rows from JSON lines, JSON, CSV and Parquet files, or from Python."""

import json
import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from jaxprefix.data.columns import Row, checked_names
from jaxprefix.data.spreadsheets import spreadsheet_rows
from jaxprefix.errors import InputError, UnsupportedError
from jaxprefix.text import read_plain_or_gzip, read_text, user_path

__all__ = [
    "FORMATS",
    "check_exists",
    "format_of",
    "missing_file",
    "read_choices",
    "read_rows",
    "rows_of",
    "table_records",
]

_MAX_BYTES = 2**30
_SPREADSHEETS = (".csv", ".tsv")
_JSON_LINES = (".jsonl", ".ndjson")
FORMATS = (*_JSON_LINES, ".json", *_SPREADSHEETS, ".parquet")


def format_of(path: str | Path) -> str:
    """Return the suffix that tells a file's format, in lower case. For `rows.jsonl.gz` that is `.jsonl`."""
    return Path(Path(path).name.lower().removesuffix(".gz")).suffix


def check_exists(path: str, key: str, origin: str | None) -> str:
    """Return `path`, the value of the config's `key`. If there is no such file, the error says where to get it."""
    if not user_path(path).exists():
        raise missing_file(path, key, origin)
    return path


def missing_file(path: str, key: str, origin: str | None) -> InputError:
    """Make the error for a `path`, the value of the config's `key`, at which there is no file."""
    remedy = f" Get it from {origin}, and set {key} to its path." if origin else ""
    return InputError(f"{key}: there is no file {path}.{remedy}")


def read_rows(path: str | Path, needed: Collection[str], optional: Collection[str] = ()) -> list[Row]:
    """Read a `.jsonl`, `.json`, `.csv`, `.tsv` or `.parquet` file, each of whose rows must have the `needed` columns.

    A text file may be compressed, and then ends in `.gz`. A column gets a `needed` or `optional` name if its own
    differs only in case, spaces, dashes or underscores.
    """
    suffix = format_of(path)
    if suffix == ".parquet":
        from jaxprefix.data.parquet import parquet_rows  # Arrow is slow to import.

        records = table_records(parquet_rows(path, _MAX_BYTES))
        return rows_of(str(path), records, needed, optional)
    if suffix not in (*_SPREADSHEETS, *_JSON_LINES, ".json", ""):
        raise UnsupportedError(f"{path}: cannot read {suffix} files. Use .jsonl, .json, .csv, .tsv or .parquet.")
    text = read_plain_or_gzip(path, _MAX_BYTES)
    if suffix in _SPREADSHEETS:
        rows = list(spreadsheet_rows(str(path), text, needed, optional, prefers_tabs=suffix == ".tsv"))
    else:
        rows = [_to_row(place, record, needed, optional) for place, record in _json_records(path, text)]
    return _not_empty(rows, path)


def rows_of(name: str, records: Iterable[Any], needed: Collection[str], optional: Collection[str] = ()) -> list[Row]:
    """Make rows from records without line numbers, such as a list of dicts. Error messages count the rows from 1."""
    rows = [_to_row(place, record, needed, optional) for place, record in _numbered(name, records)]
    return _not_empty(rows, name)


def table_records(rows: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Drop the nulls that Arrow adds to give all the objects in a column the same keys. A null column is kept."""
    records = []
    for row in rows:
        records.append({name: _without_null_keys(_plain(value)) for name, value in row.items()})
    return records


def _without_null_keys(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_null_keys(inner) for key, inner in value.items() if inner is not None}
    if isinstance(value, list):
        return [_without_null_keys(inner) for inner in value]
    return value


def read_choices(path: str | Path) -> list[str]:
    """Read a list of answers from a `.json` file that holds a list, or from a text file with one answer a line."""
    suffix = Path(path).suffix.lower()
    if suffix in (*_SPREADSHEETS, *_JSON_LINES, ".parquet"):
        raise UnsupportedError(
            f"{path}: a {suffix} file's header, quotes and columns cannot be told from a list's items. "
            "Use a .txt file with one item a line, or a .json list."
        )
    text = read_text(path, _MAX_BYTES)
    if suffix == ".json":
        choices = _parse_json(text, path)
        if not isinstance(choices, list):
            raise InputError(f"{path}: expected a JSON list of answers, got a {type(choices).__name__}.")
    else:
        choices = [line.strip() for line in text.split("\n") if line.strip()]
    return _not_empty(choices, path)


def _not_empty(rows: list, name: str | Path) -> list:
    if not rows:
        raise InputError(f"{name}: there are no rows.")
    return rows


def _numbered(name: str | Path, records: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    for number, record in enumerate(records, start=1):
        yield f"{name}, row {number}", record


def _to_row(place: str, record: object, needed: Collection[str], optional: Collection[str]) -> Row:
    if not isinstance(record, Mapping):
        raise InputError(f"{place}: expected an object with named columns, got a {type(record).__name__}.")
    names = checked_names(place, [str(name) for name in record], needed, optional)
    values = [_plain(value) for value in record.values()]
    return Row(place, dict(zip(names, values, strict=True)))


def _plain(value: Any) -> Any:
    """Turn an array or a tensor into Python's lists and numbers, and NaN, which is pandas' missing value, into None."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    return None if isinstance(value, float) and math.isnan(value) else value


def _json_records(path: str | Path, text: str) -> Iterator[tuple[str, Any]]:
    """Yield the place and value of each record in a JSON list, in a single JSON object, or in JSON lines."""
    lines = [(number, line) for number, line in enumerate(text.split("\n"), start=1) if line.strip()]
    if not lines:
        return
    first_number, first_line = lines[0]
    if first_line.strip().startswith("["):
        yield from _numbered(path, _parse_json(text, path))
    elif first_line.strip() == "{" or len(lines) == 1:
        place = f"{path}:{first_number}"
        record = _parse_json(text, path)
        if _is_pandas_columns(record):
            raise InputError(f'{place}: this holds columns, and not rows. In pandas, write it with orient="records".')
        yield place, record
    else:
        for number, line in lines:
            yield f"{path}:{number}", _parse_json(line, path, number)


def _is_pandas_columns(record: object) -> bool:
    """By default, pandas writes a table as one object that maps each column to its values by row number."""
    if not isinstance(record, dict) or not record:
        return False
    return all(isinstance(column, dict) and "0" in column for column in record.values())


def _refuse_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Python's parser would silently keep only the last value of a repeated key."""
    record = dict(pairs)
    if len(record) < len(pairs):
        keys = [key for key, _ in pairs]
        repeated = max(keys, key=keys.count)
        raise ValueError(f"an object has the key {repeated!r} more than once")
    return record


_JSON = json.JSONDecoder(object_pairs_hook=_refuse_repeated_keys)


def _parse_json(text: str, path: str | Path, line: int | None = None) -> Any:
    """Parse a file's text or, if `line` is given, the line with that number."""
    try:
        return _JSON.decode(text)
    except json.JSONDecodeError as error:
        expected = "a JSON object on each line" if line else "JSON"
        excerpt = text[error.pos : error.pos + 20]
        raise InputError(
            f"{path}:{line or error.lineno}: expected {expected}: {error.msg}, column {error.colno}, at {excerpt!r}."
        ) from None
    except (ValueError, RecursionError) as error:
        place = f"{path}:{line}" if line else path
        raise InputError(f"{place}: {error}.") from None
