"""Forward-backward over the lattice of one transducer sequence.

Cell `(t, u)` has read `t` frames and written `u` labels. A blank leads from it to `(t + 1, u)`, and a label to
`(t, u + 1)`. Both lead from one diagonal `t + u` to the next, so the diagonals take the place that frames have in
`exact`: the forward scan saves the label's share of each sum, and the backward scan pushes occupancies through them.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxprefix.automata import wide
from jaxprefix.automata.indexing import shift, take
from jaxprefix.automata.sharding import varying
from jaxprefix.automata.sweep import Frame, sweep
from jaxprefix.automata.wide import Wide

__all__ = ["Moves", "lattice_total"]

ByPosition = Float[Array, " positions"]


class Moves(NamedTuple):
    """A value for each of the two moves that leave each cell."""

    blank: Float[Array, "..."]
    label: Float[Array, "..."]


def lattice_total(scores: Moves, num_labels: Int[Array, ""]) -> Float[Array, ""]:
    """Return the log total of the paths that read all frames and write `num_labels` labels.

    Args:
        scores: The log-probability of each move, as `[frames, positions]`. In a padding frame the blank must be
            certain.
        num_labels: The position where paths end.
    """
    # Outside the lattice the blank is certain too, which carries each finished path to the last diagonal.
    diagonals = Moves(blank=_by_diagonal(scores.blank, 0), label=_by_diagonal(scores.label, -jnp.inf))
    return _total(diagonals, num_labels)


def _by_diagonal(x: Float[Array, "frames positions"], fill: float) -> Float[Array, "diagonals positions"]:
    """Move element `[t, u]` to `[t + u, u]`."""
    frames, positions = x.shape
    num_diagonals = frames + positions
    # Rows that are read back one element shorter than they were written each start one place further to the right.
    rows = jnp.pad(x.T, [(0, 0), (0, positions + 1)], constant_values=fill)
    return rows.reshape(-1)[: positions * num_diagonals].reshape(positions, num_diagonals).T


@jax.custom_jvp
def _total(scores: Moves, num_labels: Array) -> Float[Array, ""]:
    total, _ = _total_and_posteriors(scores, num_labels)
    return total


@_total.defjvp
def _total_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    total, posteriors = _total_and_posteriors(*primals)
    tangent, _ = tangents
    derivative = jnp.sum(posteriors.blank * tangent.blank + posteriors.label * tangent.label)
    return total, jnp.where(total == -jnp.inf, 0, derivative)


def _total_and_posteriors(scores: Moves, num_labels: Array) -> tuple[Array, Moves]:
    num_diagonals, num_positions = scores.blank.shape
    positions = jnp.arange(num_positions, dtype=jnp.int32)

    def advance(alpha: Wide, diagonal: Frame) -> tuple[Wide, ByPosition]:
        by_blank = alpha.times(wide.exp(take(scores.blank, diagonal)))
        by_label = alpha.times(wide.exp(take(scores.label, diagonal))).shifted(1)
        arrived = wide.add(by_blank, by_label)
        return arrived.normalized(), by_label.share_of(arrived)

    def final_occupancy(alpha: Wide) -> ByPosition:
        return ((positions == num_labels) & ~alpha.is_zero()).astype(jnp.float32)

    def retreat(occupancy: ByPosition, _: Frame, label_share: ByPosition) -> tuple[ByPosition, Moves]:
        by_label = occupancy * label_share
        flows = Moves(blank=occupancy - by_label, label=shift(by_label, -1))
        return flows.blank + flows.label, flows

    start = varying(wide.exp(jnp.where(positions == 0, 0, -jnp.inf)), like=scores)
    alpha, _, posteriors = sweep(advance, final_occupancy, retreat, start, num_diagonals, low_memory=False)
    return alpha.take(num_labels).log(), posteriors
