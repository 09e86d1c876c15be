"""Forward-backward for one CTC sequence, specialised to CTC's topology.

Position `u` has two states: `label`, which has just read label `u`, and `blank`, which has read a blank since then.
Position 0 holds the leading blanks. The sum of the two states feeds both the next blank and the next position's label,
so a frame costs two additions for each position. As in `exact`, the forward scan saves the share that each term had in
each sum, and the backward scan pushes occupancies back through those shares.

Frames are processed in blocks. Emissions are gathered, mantissas are normalised and occupancies are summed by class
once for each block, which leaves the inner scan a few cheap operations on arrays that stay in the CPU's cache.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxprefix.automata import wide
from jaxprefix.automata.indexing import row_of, segment_sum, shift, take_from_row
from jaxprefix.automata.sharding import varying
from jaxprefix.automata.sweep import Frame, sweep
from jaxprefix.automata.wide import Wide, finite_peak

__all__ = ["sum_alignments"]

# The most frames between two normalisations. A mantissa grows at most sixfold in a frame, so it stays below 2**42,
# and the derivative of a share, which squares it, stays in range.
_BLOCK = 16


class _WidePair(NamedTuple):
    """The forward probabilities of the two states of each position."""

    blank: Wide
    label: Wide


class _Occupancy(NamedTuple):
    """The posterior probability of being in each of the two states of each position."""

    blank: Float[Array, " positions"]
    label: Float[Array, " positions"]


class _Shares(NamedTuple):
    """The share of each position's label state in the two sums of a frame."""

    of_either: Float[Array, " positions"]  # Its share of the sum of the position's own two states.
    of_arrived: Float[Array, " positions"]  # The share of its self-loop in all that enters it.


def sum_alignments(
    logits: Float[Array, "frames classes"],
    is_frame: Bool[Array, " frames"],
    columns: Int[Array, " positions"],
    repeats_next: Bool[Array, " positions"],
    num_labels: Int[Array, ""],
) -> tuple[Float[Array, ""], Float[Array, " frames"], Float[Array, "frames classes"]]:
    """Sum over the alignments of one sequence.

    Args:
        logits: The unnormalised scores.
        is_frame: False where a frame is padding.
        columns: The class that each position reads. Position 0 reads the blank.
        repeats_next: Whether the next position has the same label, so that a blank must separate the two.
        num_labels: The number of labels, which is also the position where alignments end.

    Returns:
        The logarithm of the sum over alignments of `exp(logits - scales)`, the scale of each frame, and the posterior
        probability of each class in each frame. The last two mean nothing in a padding frame.
    """
    frames, classes = logits.shape
    positions = jnp.arange(len(columns), dtype=jnp.int32)
    num_blocks = math.ceil(frames / _BLOCK)
    steps = jnp.arange(math.ceil(frames / num_blocks), dtype=jnp.int32)

    def in_blocks(x: Array) -> Array:
        return jnp.pad(x, (0, num_blocks * len(steps) - frames)).reshape(num_blocks, -1)

    scales = finite_peak(logits)
    # Subtracting a scale from a large logit would round, whereas dividing wide numbers does not.
    inverse_scales = wide.exp(-in_blocks(scales)[..., None])
    is_frame_by_block = in_blocks(is_frame)

    def advance_block(alpha: _WidePair, block: Frame) -> tuple[_WidePair, _Shares]:
        times = block * len(steps) + steps
        position_logits = jax.vmap(take_from_row, in_axes=(None, 0, None))(logits, times, columns)
        emissions = wide.exp(position_logits).times(row_of(inverse_scales, block))
        is_real = row_of(is_frame_by_block, block)

        def advance(alpha: _WidePair, step: Frame) -> tuple[_WidePair, _Shares]:
            return _advance(alpha, row_of(emissions, step), row_of(is_real, step), repeats_next)

        return jax.lax.scan(advance, _WidePair(alpha.blank.normalized(), alpha.label.normalized()), steps)

    def final_occupancy(alpha: _WidePair) -> _Occupancy:
        is_last = positions == num_labels
        either = wide.add(alpha.blank, alpha.label)
        return _Occupancy(
            blank=jnp.where(is_last, alpha.blank.share_of(either), 0),
            label=jnp.where(is_last, alpha.label.share_of(either), 0),
        )

    def retreat_block(occupancy: _Occupancy, block: Frame, shares: _Shares) -> tuple[_Occupancy, Array]:
        is_real = row_of(is_frame_by_block, block)

        def retreat(occupancy: _Occupancy, step: Frame) -> tuple[_Occupancy, Array]:
            return _retreat(occupancy, row_of(shares, step), row_of(is_real, step), repeats_next), occupancy.label

        occupancy, by_position = jax.lax.scan(retreat, occupancy, steps, reverse=True)
        by_class = segment_sum(by_position.T, columns, classes).T
        return occupancy, by_class

    start = _WidePair(
        blank=wide.exp(jnp.where(positions == 0, 0, -jnp.inf)),
        label=wide.exp(jnp.full(len(columns), -jnp.inf)),
    )
    start = varying(start, like=logits)
    alpha, _, by_block = sweep(advance_block, final_occupancy, retreat_block, start, num_blocks, low_memory=False)

    # The posteriors of a frame sum to one, so the blank has whatever the labels leave.
    label_posteriors = by_block.reshape(-1, classes)[:frames]
    is_blank = (jnp.arange(classes, dtype=jnp.int32) == columns[0])[None]
    posteriors = jnp.where(is_blank, 1 - label_posteriors.sum(-1, keepdims=True), label_posteriors)
    total = wide.add(alpha.blank, alpha.label).take(num_labels)
    return total.normalized().log(), scales, posteriors


def _advance(alpha: _WidePair, emissions: Wide, is_frame: Array, repeats_next: Array) -> tuple[_WidePair, _Shares]:
    """Return alpha one frame later, and the shares that `_retreat` needs."""
    either = wide.add(alpha.blank, alpha.label)
    # A label state is entered from itself or from the position before. If that position has the same label, only its
    # blank state may move on.
    moving_on = wide.where(repeats_next, alpha.blank, either)
    arrived = wide.add(alpha.label, moving_on.shifted(1))
    blank_emission = Wide(emissions.mantissa[0], emissions.exponent[0])
    advanced = _WidePair(
        blank=wide.where(is_frame, either.times(blank_emission), alpha.blank),
        label=wide.where(is_frame, arrived.times(emissions), alpha.label),
    )
    return advanced, _Shares(alpha.label.share_of(either), alpha.label.share_of(arrived))


def _retreat(occupancy: _Occupancy, shares: _Shares, is_frame: Array, repeats_next: Array) -> _Occupancy:
    """Return the occupancy one frame earlier."""
    # A label state's occupancy either looped or moved on from the position before.
    looped = occupancy.label * shares.of_arrived
    moved_on = shift(occupancy.label - looped, -1)
    # What came through the sum of a position's two states is divided between them by their shares.
    through_either = occupancy.blank + jnp.where(repeats_next, 0, moved_on)
    from_label = through_either * shares.of_either
    return _Occupancy(
        blank=jnp.where(is_frame, occupancy.blank + moved_on - from_label, occupancy.blank),
        label=jnp.where(is_frame, looped + from_label, occupancy.label),
    )
