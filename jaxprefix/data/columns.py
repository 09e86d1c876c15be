"""A row's columns: find them however their names are typed, and compare their values with text."""

import functools
import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from jaxprefix.errors import InputError
from jaxprefix.settings import suggest

__all__ = ["Row", "checked_names", "composed", "known_names", "spellings"]


class Row(NamedTuple):
    """A record, and its file and line for error messages."""

    place: str
    columns: dict[str, Any]


def known_names(given: Sequence[str], known: Iterable[str]) -> list[str]:
    """Respell each `given` name that differs from a `known` one only in case, spaces, dashes or underscores."""
    known = list(known)
    absent = {_plain(name): name for name in known if name not in given}
    return [name if name in known else absent.get(_plain(name), name.strip()) for name in given]


def checked_names(place: str, given: Sequence[str], needed: Collection[str], optional: Collection[str]) -> list[str]:
    """The `known_names` of a row, which must have every `needed` column, and no name twice."""
    names = known_names(given, [*optional, *needed])
    if missing := sorted(set(needed) - set(names)):
        raise InputError(f"{place}: there is no column {missing[0]!r} among {names}.{suggest(missing[0], names)}")
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise InputError(f"{place}: more than one column is named {repeated[0]!r}.")
    return names


def composed(text: str) -> str:
    """`text` with each accent joined to its letter, so that what looks the same compares as equal."""
    return unicodedata.normalize("NFC", text)


def spellings(value: object) -> set[str]:
    """The texts that a value stands for, without space around them. Tables turn `7` into 7.0 and `true` into True."""
    if isinstance(value, bool):
        return {str(value), str(value).lower()}
    if isinstance(value, float) and value.is_integer():
        return {str(value), str(int(value))}
    return {composed(str(value).strip())}


@functools.lru_cache(maxsize=1024)  # Each line of a JSONL file has the names again.
def _plain(name: str) -> str:
    return re.sub(r"[\s_\-\ufeff]+", "", composed(name)).casefold()
