"""The CTC loss: its softmax and its gradient. The recursion over the frames is in `ctc_kernel`."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxprefix.automata.arrays import as_array
from jaxprefix.automata.checks import check_scores
from jaxprefix.automata.ctc_kernel import sum_alignments
from jaxprefix.automata.indexing import all_columns, used_columns
from jaxprefix.automata.sharding import batch_sharded
from jaxprefix.automata.softmax import softmax_parts, with_stored_gradient
from jaxprefix.automata.transcripts import check_transcripts, finished_loss, sanitized_labels

__all__ = ["ctc_loss"]

# Positions are padded to fill their vector registers, which spares every step a scalar remainder loop.
_VECTOR_WIDTH = 8


def ctc_loss(
    logits: Float[Array, "batch frames classes"],
    logit_paddings: Float[Array, "batch frames"],
    labels: Int[Array, "batch labels"],
    label_paddings: Float[Array, "batch labels"],
    blank_id: int = 0,
    zero_infinity: bool = False,
) -> Float[Array, " batch"]:
    """Compute the negative log-probability of each label sequence under CTC, in float32.

    This function is a drop-in replacement for `optax.ctc_loss`. If no alignment fits a sequence, its loss is `+inf`
    and its gradient is zero.

    Args:
        logits: The unnormalised score of each class in each frame. The log-softmax is applied here.
        logit_paddings: 1 where a frame is padding, and 0 elsewhere.
        labels: The classes that each sequence spells, padded on the right.
        label_paddings: 1 where a label is padding, and 0 elsewhere.
        blank_id: The class of the blank.
        zero_infinity: Return 0 instead of `+inf` for a sequence that no alignment fits.

    Raises:
        InputError: A shape is wrong, or a label is the blank or is not a class. If the labels are traced by `jax.jit`,
            an invalid label makes its sequence's loss NaN instead.

    Example:
        >>> logits = np.log([[[0.9, 0.1], [0.2, 0.8]]])  # Only two blanks, 0.9 * 0.2, fail to spell [1].
        >>> loss = automata.ctc_loss(logits, np.zeros((1, 2)), labels=np.array([[1]]), label_paddings=np.zeros((1, 1)))
        >>> print(f"{np.exp(-loss[0]):.2f}")
        0.82
    """
    logits = as_array(logits)
    check_scores("logits", logits.shape)
    transcripts = check_transcripts(logits.shape, logit_paddings, labels, label_paddings, blank_id)
    return _ctc_loss(logits, *transcripts, blank_id, zero_infinity)


@jax.jit
@batch_sharded
def _ctc_loss(
    logits: Array, logit_paddings: Array, labels: Array, label_paddings: Array, blank_id: Array, zero_infinity: Array
) -> Array:
    batch, frames, classes = logits.shape
    labels, num_labels, is_valid = sanitized_labels(labels, label_paddings, blank_id, classes)

    # Position 0 reads the blank, and the labels follow it. The kernel does not check bounds, hence the clip.
    blanks = jnp.full((batch, 1), blank_id, jnp.int32)
    columns = jnp.concatenate([blanks, labels], axis=1).clip(0, classes - 1)
    columns = jnp.pad(columns, [(0, 0), (0, -columns.shape[1] % _VECTOR_WIDTH)])

    logits = logits.astype(jnp.float32)
    is_frame = ~logit_paddings.astype(bool)
    if frames == 0:
        # The kernel needs a frame, so it gets one that is padding.
        logits = jnp.pad(logits, [(0, 0), (0, 1), (0, 0)])
        is_frame = jnp.pad(is_frame, [(0, 0), (0, 1)])

    loss = jax.vmap(_sequence_loss)(logits, is_frame, columns, num_labels)
    return finished_loss(loss, is_valid, zero_infinity)


@jax.custom_jvp
def _sequence_loss(
    logits: Float[Array, "frames classes"],
    is_frame: Bool[Array, " frames"],
    columns: Int[Array, " positions"],
    num_labels: Int[Array, ""],
) -> Float[Array, ""]:
    loss, _ = _loss_and_gradient(logits, is_frame, columns, num_labels)
    return loss


@_sequence_loss.defjvp
def _sequence_loss_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    _, is_frame, _, _ = primals
    loss, gradient = _loss_and_gradient(*primals)
    has_gradient = is_frame & (loss != jnp.inf)
    tangent = jnp.where(has_gradient[:, None], with_stored_gradient(tangents[0], gradient), 0)
    return loss, jnp.sum(gradient * tangent)


def _loss_and_gradient(logits: Array, is_frame: Array, columns: Array, num_labels: Array) -> tuple[Array, Array]:
    peaks, exponentials, norms = softmax_parts(logits, is_frame)
    used_logits, slots, places = used_columns(logits, columns)
    repeats_next = columns == jnp.roll(columns, -1)
    log_total, scales, posteriors = sum_alignments(used_logits, is_frame, slots, repeats_next, num_labels)

    # Every alignment reads each frame once, so the softmax's normalisers can be applied to the total.
    log_norm = jnp.sum(jnp.where(is_frame, peaks - scales + jnp.log(norms), 0))
    loss = jnp.maximum(log_norm - log_total, 0)  # Rounding can take a confident loss below zero.

    # A logit of NaN or +inf must give NaN, so that `zero_infinity` does not hide it.
    has_overflowed = ~(log_norm < jnp.inf)
    loss = jnp.where(log_total == -jnp.inf, jnp.inf, loss)
    loss = jnp.where(has_overflowed, jnp.nan, loss)
    softmax = exponentials * (1 / norms)[:, None]
    return loss, softmax - all_columns(posteriors, places)
