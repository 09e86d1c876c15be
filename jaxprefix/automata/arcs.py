"""Arcs as the host holds them while a graph is being built, and the limits on their number and values."""

import collections
import itertools
from collections.abc import Iterable
from typing import NamedTuple, TypeVar

import numpy as np

from jaxprefix.errors import InputError, UnsupportedError

__all__ = ["EPSILON", "MAX_LABEL", "MAX_STATE", "MAX_WEIGHT", "Arc", "by_source", "check_size", "tabulate"]

EPSILON = -1
MAX_ARCS = 10_000_000
MAX_LABEL = 2**31 - 2
MAX_STATE = 2**53 - 1  # Arcs pass through a float64 table, which holds integers exactly up to here.
MAX_WEIGHT = float(np.finfo(np.float32).max)

_AnyArc = TypeVar("_AnyArc", bound=tuple)  # Its first field is its source.

_INTEGER_RANGES = {
    "source": (0, MAX_STATE),
    "target": (0, MAX_STATE),
    "label": (EPSILON, MAX_LABEL),
    "output": (0, MAX_LABEL),
}


class Arc(NamedTuple):
    """One arc of a graph, as `Automaton.to_arcs` returns it.

    Attributes:
        source: The state that the arc leaves.
        target: The state that the arc enters.
        label: The column of the scores that the arc reads, or -1 for an epsilon.
        weight: The arc's weight, as a natural logarithm.
        output: The arc's output label, or 0 if it has none.

    Example:
        >>> arcs, initial, final = automata.Automaton.from_arcs([(0, 1, 5)], {0: 0.0}, {1: 0.0}).to_arcs()
        >>> arcs
        [Arc(source=0, target=1, label=5, weight=0.0, output=0)]
    """

    source: int
    target: int
    label: int
    weight: float = 0.0
    output: int = 0


def check_size(arcs: int, what: str = "The graph") -> None:
    """Refuse a graph with more arcs than the limit. `what` is the subject of the error message."""
    if arcs > MAX_ARCS:
        raise UnsupportedError(f"{what} needs at least {arcs:,} arcs, and the limit is {MAX_ARCS:,}.")


def tabulate(arcs: Iterable[tuple]) -> np.ndarray:
    """Check the arcs, and return them as the rows of a float64 table whose columns are the fields of `Arc`."""
    # One arc past the limit is enough to refuse the graph, so a huge generator is never run to its end.
    limited = itertools.islice(arcs, MAX_ARCS + 1)
    table = np.fromiter(map(_with_defaults, limited), np.dtype((np.float64, 5)))
    check_size(len(table))
    for field, values in zip(Arc._fields, table.T, strict=True):
        _check_field(field, values)
    return table


def by_source(arcs: Iterable[_AnyArc]) -> dict[int, list[_AnyArc]]:
    """Group arcs by the state that they leave. Looking up a state that no arc leaves gives an empty list."""
    leaving = collections.defaultdict(list)
    for arc in arcs:
        leaving[arc[0]].append(arc)
    return leaving


def _with_defaults(arc: tuple) -> tuple:
    """Fill in a missing weight and a missing output label with 0."""
    if not 3 <= len(arc) <= 5:
        raise InputError(f"Each arc must be (source, target, label[, weight[, output]]), but one is {arc}.")
    return (*arc, 0, 0)[:5]


def _check_field(field: str, values: np.ndarray) -> None:
    if field == "weight":
        is_valid = values <= MAX_WEIGHT  # NaN fails this comparison too.
        expected = "finite or -inf"
    else:
        low, high = _INTEGER_RANGES[field]
        is_valid = (low <= values) & (values <= high) & (values == np.floor(values))
        expected = f"an integer from {low} to {high}"
    if not is_valid.all():
        index = is_valid.argmin()
        raise InputError(f"Arc {index}: the {field} must be {expected}, but it is {values[index]:g}.")
