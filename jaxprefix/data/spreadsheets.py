"""CSV and TSV as spreadsheets and people write them."""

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

_HEADER_WITHIN = 20  # Rows; there may be a title above it.
_WELL_QUOTED = re.compile(r'"(?:[^"]|"")*"')


class _Record(NamedTuple):
    """A row that is not blank, and the line that it begins on."""

    line: int
    cells: list[str]


def spreadsheet_rows(path: str, text: str, needed: Collection[str], optional: Collection[str]) -> Iterator[Row]:
    """The rows below the header. A column with no name, such as the index that pandas writes, is left out."""
    lines, known = io.StringIO(text).readlines(), [*optional, *needed]
    delimiter, header = _find_header(path, lines, known)
    names = checked_names(f"{path}:{header.line}", header.cells, needed, optional)
    if any(line.strip(delimiter + " \n") for line in lines[: header.line - 1]):
        logger.info("%s:%d: this is taken as the header, and what is above it as a title.", path, header.line)
    body = lines[header.line - 1 :]
    quoted = not (delimiter == "\t" and _has_bare_quotes(body))
    for line, cells in itertools.islice(_records(path, body, delimiter, header.line, quoted=quoted), 1, None):
        if any(names[len(cells) :]) or any(cell.strip() for cell in cells[len(names) :]):
            raise InputError(
                f"{path}:{line}: the row has {len(cells)} fields and the header has {len(names)}. "
                f"Text that contains {delimiter!r} needs double quotes around it."
            )
        # Files that were joined end to end have their header more than once.
        is_header = len(cells) > 1 and [cells[0].strip('\ufeff"'), *cells[1:]] == header.cells
        if not is_header:
            yield Row(f"{path}:{line}", {name: cell for name, cell in zip(names, cells, strict=False) if name})


def _find_header(path: str, lines: list[str], known: list[str]) -> tuple[str, _Record]:
    """The delimiter and row that name the most `known` columns; then the widest, then the first."""

    def merit(candidate: tuple[str, _Record]) -> tuple[int, int, int]:
        line, cells = candidate[1]
        named, width = len(set(known) & set(known_names(cells, known))), sum(map(bool, cells))
        # With no name to go by, a wider row is likelier to be text with commas than to be the header.
        return named, width if named else min(width, 2), -line

    candidates = [
        (delimiter, record)
        for delimiter in ("\t,;|" if path.lower().endswith(".tsv") else ",;\t|")
        for record in itertools.islice(_records(path, lines[:1000], delimiter, strict=False), _HEADER_WITHIN)
    ]
    if not candidates:
        raise InputError(f"{path}: there are no rows.")
    return max(candidates, key=merit)


def _has_bare_quotes(lines: list[str]) -> bool:
    """Whether each line is a whole row of a TSV file that has no quoting, so that a quote is only text."""
    lines = [line for line in lines if line.strip()]
    tabs = {line.count("\t") for line in lines}
    cells = (cell.strip() for line in lines if '"' in line for cell in line.split("\t"))
    is_regular = len(tabs) == 1 and tabs != {0}
    return is_regular and any(cell.startswith('"') and not _WELL_QUOTED.fullmatch(cell) for cell in cells)


def _records(
    path: str, lines: list[str], delimiter: str, first_line: int = 1, *, quoted: bool = True, strict: bool = True
) -> Iterator[_Record]:
    """Split `lines` into records. Only quotes keep the spaces around a field."""
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader = csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=strict)
    start = 0
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                typed = "".join(lines[start : reader.line_num])
                kept = [cell if '"' + cell.replace('"', '""') + '"' in typed else cell.strip() for cell in cells]
                yield _Record(first_line + start, kept)
            start = reader.line_num
    except csv.Error as error:
        if not strict:
            return
        place = f"{path}:{first_line + start}"
        if "field limit" in str(error):
            limit = f"the limit of {csv.field_size_limit():,} characters"
            remedy = "Close its double quotes, or use JSON lines for longer texts."
            raise UnsupportedError(f"{place}: a field is longer than {limit}. {remedy}") from None
        raise InputError(f"{place}: this is not valid CSV ({error}). Check its double quotes.") from None
