"""Find a row's columns however their names are typed, and compare their values with text."""

import functools
import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from jaxprefix.errors import InputError
from jaxprefix.settings import suggest

__all__ = ["Row", "checked_names", "composed", "known_names", "spellings"]


class Row(NamedTuple):
    """One record of a data set.

    Attributes:
        place: The file and line that the record came from, for error messages.
        columns: The record's values, by column name.
    """

    place: str
    columns: dict[str, Any]


def known_names(given: Sequence[str], known: Iterable[str]) -> list[str]:
    """Respell each `given` name that differs from a `known` one only in case, spaces, dashes or underscores."""
    known = list(known)
    # If a column already has the exact name, no other column is respelled to that name.
    absent = {_normalized_name(name): name for name in known if name not in given}
    names = []
    for name in given:
        if name in known:
            names.append(name)
        else:
            names.append(absent.get(_normalized_name(name), name.strip()))
    return names


def checked_names(place: str, given: Sequence[str], needed: Collection[str], optional: Collection[str]) -> list[str]:
    """Respell a row's names as `known_names` does, and check that none is missing from `needed` or repeated."""
    names = known_names(given, [*optional, *needed])
    missing = sorted(set(needed) - set(names))
    if missing:
        raise InputError(f"{place}: there is no column {missing[0]!r} among {names}.{suggest(missing[0], names)}")
    for name in names:
        if name and names.count(name) > 1:
            raise InputError(f"{place}: more than one column is named {name!r}.")
    return names


def composed(text: str) -> str:
    """Join each accent to its letter (Unicode's NFC), so that texts that look the same compare as equal."""
    return unicodedata.normalize("NFC", text)


def spellings(value: object) -> set[str]:
    """Return the texts that a value may stand for, without surrounding space.

    There can be two, because table libraries turn `7` into 7.0 and `true` into True.
    """
    if isinstance(value, bool):
        return {str(value), str(value).lower()}
    if isinstance(value, float) and value.is_integer():
        return {str(value), str(int(value))}
    return {composed(str(value).strip())}


@functools.lru_cache(maxsize=1024)  # Every line of a JSONL file repeats the same names.
def _normalized_name(name: str) -> str:
    return re.sub(r"[\s_\-\ufeff]+", "", composed(name)).casefold()
