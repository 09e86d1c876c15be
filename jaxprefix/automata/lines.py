"""Text files as lines of fields, with errors that name the file and the line."""

import contextlib
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from jaxprefix.automata.arcs import MAX_WEIGHT
from jaxprefix.errors import InputError, UnsupportedError
from jaxprefix.text import read_plain_or_gzip

__all__ = ["Line", "PathLike", "naming", "read_lines"]

MAX_LINES = 10_000_000
MAX_BYTES = 500_000_000

PathLike = str | Path


class Line(NamedTuple):
    """A line that is not blank, with its number, counted from 1, and its fields."""

    path: PathLike
    number: int
    fields: list[str]
    text: str

    @property
    def place(self) -> str:
        return f"{self.path}:{self.number}"

    def error(self, cause: str) -> InputError:
        """Make an error that names this line. It points out unusual white space, which an editor does not show."""
        message = f"{self.place}: {cause}"
        space = re.search(r"\s", "".join(self.fields))
        if space:
            message += f" The line holds U+{ord(space[0]):04X}, but only plain spaces and tabs separate fields."
        return InputError(message)

    def integer(self, index: int, what: str, high: int, low: int = 0, hint: str = "") -> int:
        """Parse a field as an integer from `low` to `high`. An error calls the field `what`, and ends with `hint`."""
        text = self.fields[index]
        if re.fullmatch(r"[+-]?[0-9]{1,30}", text) and low <= int(text) <= high:
            return int(text)
        cause = f"the {what} must be an integer from {low} to {high}, but it is {text[:40]!r}."
        raise self.error(f"{cause} {hint}" if hint else cause)

    def weight(self, index: int, factor: float = 1.0) -> float:
        """Parse a field as a weight, which `factor` converts to a natural logarithm. A missing field is 0."""
        text = self.fields[index] if index < len(self.fields) else "0"
        try:
            weight = factor * float(text)
        except ValueError:
            weight = math.nan
        # Python reads "1_0" as 10, which none of these formats does.
        if weight <= MAX_WEIGHT and "_" not in text:
            return weight + 0.0  # Adding zero turns -0.0 into 0.0.
        zero_probability = "Infinity" if factor < 0 else "-Infinity"
        raise self.error(f"the weight must be a finite float32 number or {zero_probability}, but it is {text[:40]!r}.")


def read_lines(path: PathLike) -> Iterator[Line]:
    """Split the lines of a UTF-8 file at spaces and tabs. Other white space can be part of a symbol."""
    text = read_plain_or_gzip(path, MAX_BYTES)
    if not text.strip():
        raise InputError(f"{path}: the file is empty.")
    num_lines = text.count("\n")
    if num_lines > MAX_LINES:
        raise UnsupportedError(f"{path}: the file has {num_lines:,} lines, and the limit is {MAX_LINES:,} lines.")
    for number, line in enumerate(text.split("\n"), start=1):
        if line.strip():
            yield Line(path, number, re.findall(r"[^ \t]+", line), line)


@contextlib.contextmanager
def naming(place: PathLike) -> Iterator[None]:
    """Put `place`, such as the name of a file, before the message of any `InputError` that the block raises."""
    try:
        yield
    except InputError as error:
        message = str(error)
        raise type(error)(f"{place}: {message[:1].lower()}{message[1:]}") from None
