"""The final hidden states of a prefix cache's tokens, for a loss or a reward that needs more than a log-probability."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxprefix.binding import Gradients, Model
from jaxprefix.compiling import compiled
from jaxprefix.programs.boundary import take
from jaxprefix.sampling.cache import PrefixCache, open_cache, reserve
from jaxprefix.sampling.completions import TokenRows
from jaxprefix.sampling.gradient import pull_back
from jaxprefix.sampling.scoring import Reading, stored_in_turn
from jaxprefix.sampling.sizes import Budgets
from jaxprefix.sharding import constrain

__all__ = ["backward_from_states", "states_after", "states_at"]


def states_at(cache: PrefixCache, model: Model, wanted: Bool[np.ndarray, "R S"]) -> Float[np.ndarray, "n D"]:
    """The state that the head reads at each `wanted` position, row after row. Tokens that are stored are not run."""
    cache._check(model)
    storage = cache._shared.storage
    rows = cache._rows
    reserve(storage, rows, np.zeros(len(rows), int))
    positions: Sequence[np.ndarray] = [np.flatnonzero(row) for row in wanted]
    readings = list(map(Reading, rows.lanes, rows.ragged_inputs(), positions))
    states = np.zeros((wanted.sum(), model.module.arch.hidden_size), np.float32)
    with storage.in_use():
        for numbers, slots in stored_in_turn(storage, readings):
            is_used = slots.ravel() >= 0
            read = np.asarray(_last_depth(storage.pool.boundary.states, slots.ravel()))
            states[numbers.ravel()[is_used]] = read[is_used]
    return states


def states_after(model: Model, rows: TokenRows) -> Float[np.ndarray, "R D"]:
    """The state at the last token of each of `rows`, whose common prefixes are run once."""
    cache, _ = open_cache(model, rows, 1.0, Budgets(differentiated=False), None)
    return states_at(cache, model, np.arange(cache.tokens.shape[1]) == cache.lengths[:, None] - 1)


def backward_from_states(
    cache: PrefixCache,
    model: Model,
    predicted: Bool[np.ndarray, "R S"],
    cotangent: Float[np.ndarray, "n D"],
    slope: Float[np.ndarray, " E"] | None = None,
) -> Gradients:
    """The gradient that follows from the cotangent of the states that predict some tokens. It leaves out the head's.

    Args:
        slope: That of any balancing loss, as in `pull_back`.
    """
    cache._check(model)
    storage = cache._shared.storage
    with storage.in_use():
        return Gradients(pull_back(storage, cache._rows, predicted, cotangent.T, slope), cache._shared.stamp)


@compiled()
def _last_depth(states: Float[Array, "Z slots D"], slots: Int[Array, " T"]) -> Float[Array, "T D"]:
    return constrain(take(states, slots)[-1])
