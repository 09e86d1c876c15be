"""The CTC loss, with a kernel of its own.

Position `u` has two states: `label`, which has just read label `u`, and `blank`, which has read a blank since. Their
sum feeds both the next blank and the next position's label, so a frame costs two additions a position, and saves two
shares for the way back. Position 0 holds the leading blanks.

Frames go in blocks. Emissions are gathered, mantissas normalised and occupancies summed by class once a block, which
leaves the inner scan a few cheap operations on arrays that stay in the cache.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxprefix.automata import wide
from jaxprefix.automata.checks import check_scores, readable
from jaxprefix.automata.indexing import all_columns, segment_sum, shift, take, used_columns
from jaxprefix.automata.sharding import batch_sharded, varying
from jaxprefix.automata.sweep import Frame, sweep
from jaxprefix.automata.wide import Wide, finite_peak
from jaxprefix.errors import InputError

# Positions are padded to whole vector registers, which spares every step a scalar remainder loop.
_VECTOR_WIDTH = 8
# Frames between normalisations. A mantissa grows at most sixfold a frame, so it stays below 2**84.
_BLOCK = 32


def ctc_loss(
    logits: Float[Array, "batch frames classes"],
    logit_paddings: Float[Array, "batch frames"],
    labels: Int[Array, "batch labels"],
    label_paddings: Float[Array, "batch labels"],
    blank_id: int = 0,
    zero_infinity: bool = False,
) -> Float[Array, " batch"]:
    """The negative log-probability of each label sequence under CTC, in float32; a drop-in for `optax.ctc_loss`.

    A padding is 1 where the frame or label is absent, and labels are padded on the right. The log-softmax is applied
    here. Where no alignment fits, the loss is `+inf`, or 0 with `zero_infinity`, and has no gradient.

    Raises:
        InputError: A shape is wrong, or a label is the blank or no class. A traced label gives a NaN loss.
    """
    arrays = [
        x if isinstance(x, jax.Array) else np.asarray(x) for x in (logits, logit_paddings, labels, label_paddings)
    ]
    _check(blank_id, *arrays)
    return _ctc_loss(*arrays, blank_id, zero_infinity)


def _check(blank_id: int, logits: Any, logit_paddings: Any, labels: Any, label_paddings: Any) -> None:
    check_scores("logits", logits.shape)
    batch, frames, classes = logits.shape
    if logit_paddings.shape != (batch, frames):
        raise InputError(f"logit_paddings must have shape {(batch, frames)}, got {logit_paddings.shape}")
    if labels.ndim != 2 or len(labels) != batch or label_paddings.shape != labels.shape:
        shapes = f"{labels.shape} and {label_paddings.shape}"
        raise InputError(f"labels and label_paddings must share a shape [{batch}, labels], got {shapes}")
    if readable(blank_id) and not 0 <= blank_id < classes:
        raise InputError(f"blank_id is {blank_id}, but logits has classes 0 to {classes - 1}")
    if readable(labels, label_paddings, blank_id):
        labels, present = np.asarray(labels), np.asarray(label_paddings) == 0
        for cause, is_bad in _label_faults(labels, present, int(blank_id), classes).items():
            for b, u in np.argwhere(is_bad):
                raise InputError(f"sequence {b}, position {u}: label {labels[b, u]} {cause}")


def _label_faults(labels: Any, present: Any, blank_id: Any, classes: int) -> dict[str, Any]:
    """Where each kind of mistake is, for NumPy and JAX arrays alike."""
    return {
        f"is not among the classes 0 to {classes - 1}": present
        & ((labels < 0) | (labels >= classes) | (labels % 1 != 0)),
        "is the blank; check blank_id and label_paddings": present & (labels == blank_id),
        "follows padding; labels must be padded on the right": present & ((~present).cumsum(-1) > 0),
    }


@jax.jit
@batch_sharded
def _ctc_loss(
    logits: Array, logit_paddings: Array, labels: Array, label_paddings: Array, blank_id: Array, zero_infinity: Array
) -> Array:
    present, classes = ~label_paddings.astype(bool), logits.shape[2]
    faults = _label_faults(labels.astype(jnp.float32), present, jnp.float32(blank_id), classes).values()
    valid = ~functools.reduce(jnp.logical_or, faults).any(-1) & (blank_id >= 0) & (blank_id < classes)
    blanks = jnp.full((len(labels), 1), blank_id, jnp.int32)
    columns = jnp.concatenate([blanks, labels.astype(jnp.int32)], 1).clip(0, classes - 1)
    columns = jnp.pad(columns, [(0, 0), (0, -columns.shape[1] % _VECTOR_WIDTH)])
    logits, is_frame = logits.astype(jnp.float32), ~logit_paddings.astype(bool)
    if logits.shape[1] == 0:
        logits, is_frame = jnp.pad(logits, [(0, 0), (0, 1), (0, 0)]), jnp.pad(is_frame, [(0, 0), (0, 1)])
    loss = jax.vmap(_sequence_loss)(logits, is_frame, columns, present.sum(-1, jnp.int32))
    return jnp.where(jnp.logical_and(zero_infinity, loss == jnp.inf), 0, loss) * jnp.where(valid, 1, jnp.nan)


@jax.custom_vjp
def _sequence_loss(logits: Array, is_frame: Array, columns: Array, count: Array) -> Float[Array, ""]:
    return _forward(logits, is_frame, columns, count)[0]


def _forward(logits: Array, is_frame: Array, columns: Array, count: Array) -> tuple[Array, Any]:
    peak = finite_peak(logits)
    exponentials = jnp.exp(logits - peak[:, None])
    norms = exponentials.sum(-1)
    used, slots, places = used_columns(logits, columns)
    log_total, scales, posteriors = _align(used, is_frame, slots, columns == jnp.roll(columns, -1), count)
    log_norm = jnp.sum(jnp.where(is_frame, peak - scales + jnp.log(norms), 0))
    overflowed = ~(log_norm < jnp.inf)
    impossible = (log_total == -jnp.inf) & ~overflowed
    loss = jnp.where(impossible, jnp.inf, jnp.where(overflowed, jnp.nan, jnp.maximum(log_norm - log_total, 0)))
    return loss, (exponentials, norms, posteriors, places, is_frame & ~impossible)


def _backward(saved: Any, cotangent: Float[Array, ""]) -> tuple[Array, None, None, None]:
    exponentials, norms, posteriors, places, has_gradient = saved
    gradient = exponentials * (1 / norms)[:, None] - all_columns(posteriors, places)
    return jnp.where(has_gradient[:, None], cotangent * gradient, 0), None, None, None


_sequence_loss.defvjp(_forward, _backward)


def _align(
    logits: Float[Array, "frames classes"],
    is_frame: Bool[Array, " frames"],
    columns: Int[Array, " positions"],
    repeats_next: Bool[Array, " positions"],
    count: Int[Array, ""],
) -> tuple[Float[Array, ""], Float[Array, " frames"], Float[Array, "frames classes"]]:
    """The log of the sum over alignments of `exp(logits - scales)`, those scales, and each class's posterior."""
    (frames, classes), positions = logits.shape, jnp.arange(len(columns), dtype=jnp.int32)
    is_blank = (jnp.arange(classes, dtype=jnp.int32) == columns[0])[None]
    blocks = math.ceil(frames / _BLOCK)
    times = jnp.arange(frames + -frames % blocks, dtype=jnp.int32)
    # Padding moves to the end, where a certain blank changes no total. Between frames it would split a label in two.
    rank = jnp.maximum(is_frame.cumsum(dtype=jnp.int32) - 1, 0)
    order = jnp.zeros_like(times).at[rank].max(jnp.where(is_frame, times[:frames], 0))
    logits = jnp.where(
        times[:, None] < is_frame.sum(dtype=jnp.int32), take(logits, order), jnp.where(is_blank, 0, -jnp.inf)
    )
    logits = logits.reshape(blocks, -1, classes)
    scales = finite_peak(logits)

    def advance(carry: tuple[Wide, Wide], emissions: tuple[Wide, Wide]) -> tuple[Any, Any]:
        blank, label = carry
        either = wide.add(blank, label)
        arrived = wide.add(label, wide.where(repeats_next, blank, either).shifted(1))
        return (either.times(emissions[0]), arrived.times(emissions[1])), (
            label.share_of(either),
            label.share_of(arrived),
        )

    def advance_block(carry: tuple[Wide, Wide], block: Frame) -> tuple[Any, Any]:
        # Subtracting a scale from a large logit would round; dividing wide numbers does not.
        unit = wide.exp(-scales[block, :, None])
        by_position = wide.exp(jax.vmap(take, (0, None))(logits[block], columns)).times(unit).normalized()
        emissions = Wide(*(x[:, 0] for x in by_position)), by_position
        return jax.lax.scan(advance, (carry[0].normalized(), carry[1].normalized()), emissions)

    def turn(carry: tuple[Wide, Wide]) -> tuple[Array, Array]:
        blank, label = (jnp.where(positions == count, x.share_of(wide.add(*carry)), 0) for x in carry)
        return blank, label

    def retreat(carry: tuple[Array, Array], shares: tuple[Array, Array]) -> tuple[Any, Array]:
        (blank, label), (label_share, loop_share) = carry, shares
        looped = label * loop_share
        moved = shift(label - looped, -1)
        from_label = (blank + jnp.where(repeats_next, 0, moved)) * label_share
        return (blank + moved - from_label, looped + from_label), label

    def retreat_block(carry: tuple[Array, Array], _: Frame, shares: tuple[Array, Array]) -> tuple[Any, Array]:
        carry, occupancy = jax.lax.scan(retreat, carry, shares, reverse=True)
        return carry, segment_sum(occupancy.T, columns, classes).T

    start = wide.exp(jnp.where(positions == 0, 0, -jnp.inf)), wide.exp(jnp.full(len(columns), -jnp.inf))
    end, _, labels = sweep(advance_block, turn, retreat_block, varying(start, logits), blocks, low_memory=False)
    labels = take(labels.reshape(-1, classes), rank)
    posteriors = jnp.where(is_blank, 1 - labels.sum(-1, keepdims=True), labels)
    return wide.add(*end).take(count).normalized().log(), take(scales.reshape(-1), rank), posteriors
