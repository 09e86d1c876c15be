"""Lay out the curve of each metric, in the coordinates of a small SVG picture."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

__all__ = ["Curve", "curves_of"]

_MAX_POINTS = 200
_MAX_DOTS = 25
_MAIN_METRICS = ("accuracy", "wer", "reward", "loss", "entropy", "kl", "grad_norm")


class Curve(NamedTuple):
    """One metric over the steps. Each coordinate runs from 0 to 100, and `y` runs downwards.

    Attributes:
        steps: The first and the last step that logged the metric.
        values: Its first and its last value.
        limits: Its least and its greatest value.
        line: The points of the curve. In a long run, each is the mean of several steps.
        band: The outline of the values behind those means, so that no spike is hidden.
        gaps: How many steps logged a value that was not finite.
    """

    name: str
    steps: tuple[int, int]
    values: tuple[float, float]
    limits: tuple[float, float]
    line: list[tuple[float, float]]
    band: list[tuple[float, float]]
    gaps: int

    @property
    def is_main(self) -> bool:
        """Whether the page shows the curve at once. A run logs dozens of others."""
        return self.name.removeprefix("eval/") in _MAIN_METRICS

    @property
    def is_constant(self) -> bool:
        return not self.limits[0] < self.limits[1]

    @property
    def dots(self) -> list[tuple[float, float]]:
        return self.line if len(self.line) <= _MAX_DOTS else []


def curves_of(lines: Iterable[Mapping[str, Any]]) -> list[Curve]:
    """A curve for each metric in the lines of `metrics.jsonl`, with the most telling ones first."""
    logged: dict[str, list[tuple[int, float]]] = {}
    for line in lines:
        for name, value in line.items():
            if name != "step" and isinstance(value, int | float | None):
                logged.setdefault(name, []).append((line["step"], math.nan if value is None else value))
    return [_curve(name, np.array(logged[name], float)) for name in sorted(logged, key=_rank)]


def _rank(name: str) -> tuple[int, str, str]:
    """An evaluation's metric stands beside training's of the same name."""
    bare = name.removeprefix("eval/")
    return (*_MAIN_METRICS, bare).index(bare), bare, name


def _curve(name: str, logged: Float[np.ndarray, "n 2"]) -> Curve:
    span = (int(logged[0, 0]), int(logged[-1, 0]))
    is_finite = np.isfinite(logged[:, 1])
    gaps = int((~is_finite).sum())
    if not is_finite.any():
        return Curve(name, span, (math.nan, math.nan), (math.nan, math.nan), [], [], gaps)

    steps, values = logged[is_finite].T
    limits = (values.min(), values.max())
    x = _percent(steps, *span)
    y = 100 - _percent(values, *limits)
    line = []
    upper = []
    lower = []
    for part in np.array_split(np.arange(len(x)), min(len(x), _MAX_POINTS)):
        middle = x[part].mean()
        line.append((middle, y[part].mean()))
        upper.append((middle, y[part].min()))
        lower.append((middle, y[part].max()))
    band = upper + lower[::-1] if len(x) > _MAX_POINTS else []
    return Curve(name, span, (values[0], values[-1]), limits, line, band, gaps)


def _percent(values: Float[np.ndarray, " n"], low: float, high: float) -> Float[np.ndarray, " n"]:
    return 100 * (values - low) / ((high - low) or 1)
