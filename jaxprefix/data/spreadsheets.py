"""Read CSV and TSV files as spreadsheets and people write them."""

import csv
import io
import itertools
import logging
import re
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from jaxprefix.data.columns import Row, checked_names, known_names
from jaxprefix.errors import InputError, UnsupportedError

__all__ = ["spreadsheet_rows"]

logger = logging.getLogger(__name__)

# A title may stand above the header, so the header is looked for in this many rows, within this many lines.
_HEADER_SEARCH_ROWS = 20
_HEADER_SEARCH_LINES = 1000
_WELL_QUOTED = re.compile(r'"(?:[^"]|"")*"')


class _Record(NamedTuple):
    """A row that is not blank, and the number of the line that it begins on."""

    line: int
    cells: list[str]


def spreadsheet_rows(
    path: str, text: str, needed: Collection[str], optional: Collection[str], *, prefers_tabs: bool
) -> Iterator[Row]:
    """Yield the rows below the header. A column with no name, such as the index that pandas writes, is left out."""
    lines = io.StringIO(text).readlines()
    delimiter, header = _find_header(path, lines, [*optional, *needed], prefers_tabs)
    names = checked_names(f"{path}:{header.line}", header.cells, needed, optional)
    title = lines[: header.line - 1]
    table = lines[header.line - 1 :]
    if any(line.strip(delimiter + " \n") for line in title):
        logger.info("%s:%d: this is taken as the header, and what is above it as a title.", path, header.line)

    quotes_are_text = delimiter == "\t" and _has_bare_quotes(table)
    records = _records(path, table, delimiter, header.line, quoted=not quotes_are_text)
    next(records, None)  # The first record is the header.
    for line, cells in records:
        lacks_named_cell = any(names[len(cells) :])
        has_extra_text = any(cell.strip() for cell in cells[len(names) :])
        if lacks_named_cell or has_extra_text:
            raise InputError(
                f"{path}:{line}: the row has {len(cells)} fields and the header has {len(names)}. "
                f"Text that contains {delimiter!r} needs double quotes around it."
            )
        if not _repeats_header(cells, header):
            columns = {name: cell for name, cell in zip(names, cells, strict=False) if name}
            yield Row(f"{path}:{line}", columns)


def _repeats_header(cells: list[str], header: _Record) -> bool:
    """Files that were concatenated repeat their header, possibly after a byte-order mark."""
    if len(cells) < 2:  # In a single column, a value may well equal the column's name.
        return False
    first_cell = cells[0].strip('\ufeff"')
    return [first_cell, *cells[1:]] == header.cells


def _find_header(path: str, lines: list[str], known: list[str], prefers_tabs: bool) -> tuple[str, _Record]:
    """Find the delimiter and the row that name the most `known` columns. Ties go to the widest row, then the first."""

    def rank(candidate: tuple[str, _Record]) -> tuple[int, int, int]:
        _, record = candidate
        num_known = len(set(known) & set(known_names(record.cells, known)))
        width = sum(1 for cell in record.cells if cell)
        if num_known == 0:
            # With no known name to go by, a wide row is more likely to be text with commas than to be the header.
            width = min(width, 2)
        return num_known, width, -record.line

    # If all else is equal, the delimiter that is tried first wins.
    delimiters = "\t,;|" if prefers_tabs else ",;\t|"
    candidates = []
    for delimiter in delimiters:
        records = _records(path, lines[:_HEADER_SEARCH_LINES], delimiter, strict=False)
        for record in itertools.islice(records, _HEADER_SEARCH_ROWS):
            candidates.append((delimiter, record))
    if not candidates:
        raise InputError(f"{path}: there are no rows.")
    return max(candidates, key=rank)


def _has_bare_quotes(lines: list[str]) -> bool:
    """Return whether a TSV file uses quotes as plain text.

    It does if every line has the same number of tabs, and some cell begins with a quote without being a quoted field.
    """
    lines = [line for line in lines if line.strip()]
    tab_counts = {line.count("\t") for line in lines}
    if len(tab_counts) != 1 or tab_counts == {0}:
        return False
    for line in lines:
        if '"' not in line:
            continue
        for cell in line.split("\t"):
            cell = cell.strip()
            if cell.startswith('"') and not _WELL_QUOTED.fullmatch(cell):
                return True
    return False


def _records(
    path: str, lines: list[str], delimiter: str, first_line: int = 1, *, quoted: bool = True, strict: bool = True
) -> Iterator[_Record]:
    """Split `lines` into records. At invalid CSV, raise `InputError` if `strict` is set, and otherwise stop."""
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader = csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=strict)
    start = 0
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                source = "".join(lines[start : reader.line_num])
                yield _Record(first_line + start, [_strip_unless_quoted(cell, source) for cell in cells])
            start = reader.line_num
    except csv.Error as error:
        if not strict:
            return
        place = f"{path}:{first_line + start}"
        if "field limit" in str(error):
            raise UnsupportedError(
                f"{place}: a field is longer than the limit of {csv.field_size_limit():,} characters. "
                "Close its double quotes, or use JSON lines for longer texts."
            ) from None
        raise InputError(f"{place}: this is not valid CSV ({error}). Check its double quotes.") from None


def _strip_unless_quoted(cell: str, source: str) -> str:
    """The csv module does not say which cells were quoted, so this looks for the quoted form in the row's `source`."""
    escaped = cell.replace('"', '""')
    return cell if f'"{escaped}"' in source else cell.strip()
