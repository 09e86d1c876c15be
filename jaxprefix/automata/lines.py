"""Text files as lines of fields, with errors that name the file and the line."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from jaxprefix.automata.arcs import MAX_WEIGHT
from jaxprefix.errors import InputError, UnsupportedError
from jaxprefix.text import read_text

__all__ = ["Line", "PathLike", "naming", "read_lines"]

MAX_LINES = 10_000_000
MAX_BYTES = 500_000_000

PathLike = str | Path


class Line(NamedTuple):
    """The fields of a line that is not blank."""

    path: PathLike
    number: int
    fields: list[str]
    text: str

    @property
    def place(self) -> str:
        return f"{self.path}:{self.number}"

    def error(self, cause: str) -> InputError:
        if space := re.search(r"\s", "".join(self.fields)):
            cause += f" (the line holds U+{ord(space[0]):04X}, and only plain spaces and tabs separate fields)"
        return InputError(f"{self.place}: {cause}")

    def integer(self, index: int, what: str, high: int, low: int = 0) -> int:
        text = self.fields[index]
        if not re.fullmatch(r"[+-]?[0-9]{1,30}", text) or not low <= int(text) <= high:
            raise self.error(f"the {what} must be a whole number from {low} to {high}, got {text[:40]!r}")
        return int(text)

    def weight(self, index: int, factor: float = 1.0) -> float:
        """A field times `factor`, as a natural logarithm; a field that is absent is 0."""
        text = self.fields[index] if index < len(self.fields) else "0"
        with contextlib.suppress(ValueError):
            if "_" not in text and (weight := factor * float(text)) <= MAX_WEIGHT:
                return weight + 0.0
        impossible = "Infinity" if factor < 0 else "-Infinity"
        raise self.error(f"the weight must be a finite float32 number or {impossible}, got {text[:40]!r}")


def read_lines(path: PathLike) -> Iterator[Line]:
    """Split a UTF-8 file at spaces and tabs. Other white space can be part of a symbol."""
    text = read_text(path, MAX_BYTES)
    if not text.strip():
        raise InputError(f"{path}: the file is empty")
    if text.count("\n") > MAX_LINES:
        raise UnsupportedError(f"{path}: the limit is {MAX_LINES:,} lines")
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            yield Line(path, number, re.findall(r"[^ \t]+", line), line)


@contextlib.contextmanager
def naming(path: PathLike) -> Iterator[None]:
    """Put the file's name before an error that concerns it as a whole."""
    try:
        yield
    except InputError as error:
        raise type(error)(f"{path}: {error}") from None
