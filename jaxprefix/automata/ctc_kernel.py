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
from jaxprefix.automata.indexing import segment_sum, shift, take
from jaxprefix.automata.sharding import varying
from jaxprefix.automata.sweep import Frame, sweep
from jaxprefix.automata.wide import Wide, finite_peak

__all__ = ["sum_alignments"]

# The most frames between two normalisations. A mantissa grows at most sixfold in a frame, so it stays below 2**42,
# and the derivative of a share, which squares it, stays in range.
_BLOCK = 16


class _WidePair(NamedTuple):
    """Forward probabilities, or emission probabilities, for the two states of each position."""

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
        probability of each class in each frame.
    """
    frames, classes = logits.shape
    positions = jnp.arange(len(columns), dtype=jnp.int32)
    is_blank = (jnp.arange(classes, dtype=jnp.int32) == columns[0])[None]
    num_blocks = math.ceil(frames / _BLOCK)
    block_size = math.ceil(frames / num_blocks)
    logits, new_index = _padding_moved_to_end(logits, is_frame, is_blank, num_blocks * block_size)
    logits = logits.reshape(num_blocks, block_size, classes)
    scales = finite_peak(logits)

    def advance(alpha: _WidePair, emissions: _WidePair) -> tuple[_WidePair, _Shares]:
        either = wide.add(alpha.blank, alpha.label)
        # A label state is entered from itself or from the position before. If that position has the same label, only
        # its blank state may move on.
        moving_on = wide.where(repeats_next, alpha.blank, either)
        arrived = wide.add(alpha.label, moving_on.shifted(1))
        advanced = _WidePair(blank=either.times(emissions.blank), label=arrived.times(emissions.label))
        return advanced, _Shares(alpha.label.share_of(either), alpha.label.share_of(arrived))

    def advance_block(alpha: _WidePair, block: Frame) -> tuple[_WidePair, _Shares]:
        # Subtracting a scale from a large logit would round, whereas dividing wide numbers does not.
        inverse_scales = wide.exp(-scales[block, :, None])
        position_logits = jax.vmap(take, in_axes=(0, None))(logits[block], columns)
        label_emissions = wide.exp(position_logits).times(inverse_scales).normalized()
        blank_emissions = Wide(label_emissions.mantissa[:, 0], label_emissions.exponent[:, 0])
        alpha = _WidePair(alpha.blank.normalized(), alpha.label.normalized())
        return jax.lax.scan(advance, alpha, _WidePair(blank_emissions, label_emissions))

    def final_occupancy(alpha: _WidePair) -> _Occupancy:
        is_last = positions == num_labels
        either = wide.add(alpha.blank, alpha.label)
        return _Occupancy(
            blank=jnp.where(is_last, alpha.blank.share_of(either), 0),
            label=jnp.where(is_last, alpha.label.share_of(either), 0),
        )

    def retreat(occupancy: _Occupancy, shares: _Shares) -> tuple[_Occupancy, Array]:
        # A label state's occupancy either looped or moved on from the position before.
        looped = occupancy.label * shares.of_arrived
        moved_on = shift(occupancy.label - looped, -1)
        # What came through the sum of a position's two states is divided between them by their shares.
        through_either = occupancy.blank + jnp.where(repeats_next, 0, moved_on)
        from_label = through_either * shares.of_either
        earlier = _Occupancy(blank=occupancy.blank + moved_on - from_label, label=looped + from_label)
        return earlier, occupancy.label

    def retreat_block(occupancy: _Occupancy, _: Frame, shares: _Shares) -> tuple[_Occupancy, Array]:
        occupancy, by_position = jax.lax.scan(retreat, occupancy, shares, reverse=True)
        by_class = segment_sum(by_position.T, columns, classes).T
        return occupancy, by_class

    start = _WidePair(
        blank=wide.exp(jnp.where(positions == 0, 0, -jnp.inf)),
        label=wide.exp(jnp.full(len(columns), -jnp.inf)),
    )
    start = varying(start, like=logits)
    alpha, _, by_block = sweep(advance_block, final_occupancy, retreat_block, start, num_blocks, low_memory=False)

    # The posteriors of a frame sum to one, so the blank has whatever the labels leave.
    label_posteriors = take(by_block.reshape(-1, classes), new_index)
    posteriors = jnp.where(is_blank, 1 - label_posteriors.sum(-1, keepdims=True), label_posteriors)
    total = wide.add(alpha.blank, alpha.label).take(num_labels)
    return total.normalized().log(), take(scales.reshape(-1), new_index), posteriors


def _padding_moved_to_end(
    logits: Float[Array, "frames classes"],
    is_frame: Bool[Array, " frames"],
    is_blank: Bool[Array, "1 classes"],
    size: int,
) -> tuple[Float[Array, "size classes"], Int[Array, " frames"]]:
    """Return the real frames followed by certain blanks up to `size`, and the new index of each real frame.

    A certain blank at the end changes no total, whereas one between two frames would split a label in two.
    """
    times = jnp.arange(size, dtype=jnp.int32)
    new_index = jnp.maximum(is_frame.cumsum(dtype=jnp.int32) - 1, 0)
    # A padding frame shares the new index of a real frame, so it offers 0, which loses to that frame's old index.
    old_index = jnp.zeros_like(times).at[new_index].max(jnp.where(is_frame, times[: len(logits)], 0))
    is_real = times[:, None] < is_frame.sum(dtype=jnp.int32)
    certain_blank = jnp.where(is_blank, 0, -jnp.inf)
    return jnp.where(is_real, take(logits, old_index), certain_blank), new_index
