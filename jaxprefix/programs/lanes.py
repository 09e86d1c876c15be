"""Deal rows to the mesh's lanes, so that the fullest lane has as few distinct tokens as it can."""

import bisect
from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Int

from jaxprefix.programs.stems import Stems
from jaxprefix.programs.trie import depth_first

__all__ = ["deal", "deal_evenly"]


def deal(
    tokens: Int[np.ndarray, "B S"],
    lengths: Int[np.ndarray, " B"],
    allowed: Bool[np.ndarray, "lanes B"],
    *,
    will_continue: bool,
    stems: Stems | None = None,
) -> Bool[np.ndarray, "lanes B"]:
    """Say which lanes run each row. A lane gets neighbours in depth-first order, which are whole subtrees.

    A prefix that two lanes need is run by both, so a subtree is split only where that shortens the fullest lane.

    Args:
        allowed: The lanes that hold each row's prefix. Two rows have the same ones, or none in common.
        will_continue: True for prompts that will get completions. One average row's length is then added to each
            prompt's cost, and with fewer prompts than lanes, the prompts are replicated.
    """
    if len(allowed) == 1:
        return allowed
    dealt = np.zeros_like(allowed)
    for lanes, rows in _groups(allowed):
        if will_continue and len(rows) <= len(lanes):
            dealt[lanes, np.resize(rows, len(lanes))] = True
            continue
        if stems is None:
            order, shared = depth_first(tokens[rows], lengths[rows])
            costs = lengths[rows[order]] + will_continue * int(lengths[rows].mean() + 1)
        else:
            order, shared, costs = stems._replace(owners=stems.owners[rows]).order(tokens[rows], lengths[rows])
        for lane, run in zip(lanes, np.split(rows[order], _cuts(costs, shared, len(lanes))), strict=False):
            dealt[lane, run] = True
    return dealt


def deal_evenly(allowed: Bool[np.ndarray, "lanes B"]) -> Bool[np.ndarray, "lanes B"]:
    """Deal rows that have no tokens yet."""
    dealt = np.zeros_like(allowed)
    for lanes, rows in _groups(allowed):
        dealt[np.resize(lanes, len(rows)), rows] = True
    return dealt


def _groups(allowed: Bool[np.ndarray, "lanes B"]) -> list[tuple[np.ndarray, np.ndarray]]:
    """Each set of lanes that some rows may go to, and those rows."""
    return [(np.flatnonzero(home), np.flatnonzero(allowed[home.argmax()])) for home in np.unique(allowed, axis=1).T]


def _cuts(costs: Int[np.ndarray, " B"], shared: Int[np.ndarray, " B"], count: int) -> Sequence[int]:
    """Cut rows into at most `count` runs. A run's first row costs in full, and each other saves what it `shared`."""
    added = np.cumsum(costs - shared)

    def within(load: int) -> list[int]:
        cuts = [0]
        while cuts[-1] < len(costs) and len(cuts) <= count:
            start = cuts[-1]
            cuts.append(int(np.searchsorted(added, added[start] - costs[start] + load, "right")))
        return cuts

    loads = range(costs.max(), added[-1] + costs.max() + 1)
    least_that_fits = bisect.bisect(loads, False, key=lambda load: within(load)[-1] == len(costs))
    return within(loads[least_that_fits])[1:-1]
