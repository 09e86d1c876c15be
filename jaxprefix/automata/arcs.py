"""Arcs as the host holds them while a graph is being built, and the limits on their number."""

import collections
import itertools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from jaxprefix.errors import InputError, UnsupportedError

__all__ = ["EPSILON", "MAX_LABEL", "MAX_STATE", "MAX_WEIGHT", "Arc", "by_source", "check_size", "tabulate"]

EPSILON = -1
MAX_ARCS = 10_000_000
MAX_LABEL = 2**31 - 2
MAX_STATE = 2**53 - 1
MAX_WEIGHT = float(np.finfo(np.float32).max)


class Arc(NamedTuple):
    source: int
    target: int
    label: int
    weight: float = 0.0
    output: int = 0


def check_size(arcs: int, what: str = "the graph") -> None:
    if arcs > MAX_ARCS:
        raise UnsupportedError(f"{what} needs at least {arcs:,} arcs, and the limit is {MAX_ARCS:,}")


def tabulate(arcs: Iterable[tuple]) -> np.ndarray:
    """The arcs as the rows of a checked float64 table, with the fields of `Arc` as its columns."""
    table = np.fromiter(map(_filled, itertools.islice(arcs, MAX_ARCS + 1)), np.dtype((np.float64, 5)))
    check_size(len(table))
    ranges = {
        "source": (0, MAX_STATE),
        "target": (0, MAX_STATE),
        "label": (EPSILON, MAX_LABEL),
        "output": (0, MAX_LABEL),
    }
    for field, values in zip(Arc._fields, table.T, strict=True):
        if field == "weight":
            valid, expected = values <= MAX_WEIGHT, "finite or -inf"
        else:
            low, high = ranges[field]
            valid = (low <= values) & (values <= high) & (values == np.floor(values))
            expected = f"a whole number from {low} to {high}"
        if not valid.all():
            raise InputError(f"arc {valid.argmin()}: the {field} must be {expected}, got {values[valid.argmin()]:g}")
    return table


def by_source(arcs: Iterable[Arc]) -> dict[int, list[Arc]]:
    """The arcs that leave each state; a state with none gives an empty list."""
    leaving = collections.defaultdict(list)
    for arc in arcs:
        leaving[arc.source].append(arc)
    return leaving


def _filled(arc: tuple) -> tuple:
    if not 3 <= len(arc) <= 5:
        raise InputError(f"each arc must be (source, target, label[, weight[, output]]), got {arc}")
    return (*arc, 0, 0)[:5]
