"""The transducer (RNN-T) loss, from logits or from a joiner. The recursion is in `rnnt_kernel`."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxprefix.automata.arrays import as_array
from jaxprefix.automata.rnnt_kernel import Moves, lattice_total
from jaxprefix.automata.sharding import batch_sharded
from jaxprefix.automata.softmax import Softmax, softmax_parts, with_stored_gradient
from jaxprefix.automata.transcripts import check_transcripts, finished_loss, sanitized_labels
from jaxprefix.errors import InputError

__all__ = ["rnnt_joiner_loss", "rnnt_loss"]


def rnnt_loss(
    logits: Float[Array, "batch frames labels+1 classes"],
    logit_paddings: Float[Array, "batch frames"],
    labels: Int[Array, "batch labels"],
    label_paddings: Float[Array, "batch labels"],
    blank_id: int = 0,
    zero_infinity: bool = False,
) -> Float[Array, " batch"]:
    """Compute the negative log-probability of each label sequence under a transducer (RNN-T), in float32.

    An alignment writes any number of labels in each frame, and then a blank, which moves on to the next frame. If no
    alignment fits a sequence, its loss is `+inf` and its gradient is zero.

    Args:
        logits: Element `[b, t, u]` holds the unnormalised score of each class in frame `t`, after `u` labels. The
            log-softmax is applied here.
        logit_paddings: 1 where a frame is padding, and 0 elsewhere.
        labels: The classes that each sequence spells, padded on the right.
        label_paddings: 1 where a label is padding, and 0 elsewhere.
        blank_id: The class of the blank.
        zero_infinity: Return 0 instead of `+inf` for a sequence that no alignment fits.

    Raises:
        InputError: A shape is wrong, or a label is the blank or is not a class. If the labels are traced by `jax.jit`,
            an invalid label makes its sequence's loss NaN instead.

    Example:
        >>> logits = np.zeros((1, 2, 2, 2))  # The label is written in either frame, and each of three moves has 0.5.
        >>> loss = automata.rnnt_loss(logits, np.zeros((1, 2)), labels=np.array([[1]]), label_paddings=np.zeros((1, 1)))
        >>> print(f"{np.exp(-loss[0]):.2f}")
        0.25
    """
    logits = as_array(logits)
    if logits.ndim != 4 or logits.shape[3] == 0:
        raise InputError(f"logits must have shape [batch, frames, labels + 1, classes], but it has {logits.shape}.")
    transcripts = _checked_transcripts("logits", logits.shape, logit_paddings, labels, label_paddings, blank_id)
    scores = _move_scores(logits, *transcripts, blank_id)
    return _loss(*scores, *transcripts[1:], blank_id, zero_infinity, logits.shape[3])


def rnnt_joiner_loss(
    joiner: Callable[[Array, Array], Array],
    encoded: Float[Array, "batch frames encoder_width"],
    predicted: Float[Array, "batch labels+1 predictor_width"],
    logit_paddings: Float[Array, "batch frames"],
    labels: Int[Array, "batch labels"],
    label_paddings: Float[Array, "batch labels"],
    blank_id: int = 0,
    zero_infinity: bool = False,
    *,
    frames_per_block: int = 8,
) -> Float[Array, " batch"]:
    """Compute `rnnt_loss` of `joiner(encoded[:, :, None], predicted[:, None])`, without holding all of those logits.

    The joiner runs on one block of frames at a time, and only two log-probabilities of each cell are kept. The backward
    pass runs it again. The gradient reaches `encoded`, `predicted` and the arrays that the joiner closes over.

    Args:
        joiner: A pure function from `[batch, block, 1, encoder_width]` and `[batch, 1, labels + 1, predictor_width]` to
            the logits `[batch, block, labels + 1, classes]`. It must treat each frame on its own. Its padding is zeros.
        encoded: The encoder's output for each frame.
        predicted: The predictor's output after each number of labels, from none to all.
        logit_paddings, labels, label_paddings, blank_id, zero_infinity: As in `rnnt_loss`.
        frames_per_block: The number of frames whose logits exist at one time.

    Raises:
        InputError: A shape or a label is invalid, as in `rnnt_loss`.

    Example:
        >>> def loss(matrix):
        ...     joiner = lambda encoded, predicted: jnp.tanh(encoded + predicted) @ matrix
        ...     outputs = np.ones((1, 2, 4)), np.ones((1, 2, 4))
        ...     return automata.rnnt_joiner_loss(joiner, *outputs, np.zeros((1, 2)), [[1]], [[0]])[0]
        >>> value, gradient = jax.value_and_grad(loss)(jnp.zeros((4, 2)))
        >>> print(f"{np.exp(-value):.2f}", gradient.shape)
        0.25 (4, 2)
    """
    encoded = jnp.asarray(encoded)
    predicted = jnp.asarray(predicted)
    classes = _joiner_classes(joiner, encoded, predicted, frames_per_block)
    shape = (*encoded.shape[:2], predicted.shape[1], classes)
    transcripts = _checked_transcripts("predicted", shape, logit_paddings, labels, label_paddings, blank_id)
    logit_paddings, labels, label_paddings = transcripts

    # A NaN in the padding would reach the joiner's parameters, even through a cotangent of zero.
    is_padding = logit_paddings.astype(bool)
    is_past_labels = jnp.pad(label_paddings.astype(bool), [(0, 0), (1, 0)])
    encoded = jnp.where(is_padding[..., None], 0, encoded)
    predicted = jnp.where(is_past_labels[..., None], 0, predicted)

    @jax.checkpoint
    def block_scores(block: tuple[Array, Array]) -> Moves:
        frames, paddings = block
        logits = joiner(frames[:, :, None], predicted[:, None])
        return _move_scores(logits, paddings, labels, label_paddings, blank_id)

    blocks = _in_blocks(encoded, frames_per_block, 0), _in_blocks(is_padding, frames_per_block, True)
    by_block = jax.lax.map(block_scores, blocks)
    scores = jax.tree.map(lambda x: jax.lax.collapse(x.swapaxes(0, 1), 1, 3), by_block)
    return _loss(*scores, labels, label_paddings, blank_id, zero_infinity, classes)


def _checked_transcripts(
    name: str, shape: tuple[int, ...], logit_paddings: Any, labels: Any, label_paddings: Any, blank_id: int
) -> tuple[Any, Any, Any]:
    """Check the transcripts against the logits' `shape`, whose number of positions comes from the argument `name`."""
    batch, frames, positions, classes = shape
    transcripts = check_transcripts((batch, frames, classes), logit_paddings, labels, label_paddings, blank_id)
    num_labels = transcripts[1].shape[1]
    if positions != num_labels + 1:
        raise InputError(f"{num_labels} labels need {num_labels + 1} positions, but {name} has {positions}.")
    return transcripts


def _joiner_classes(joiner: Callable[..., Array], encoded: Array, predicted: Array, frames_per_block: int) -> int:
    """Check the shapes of what goes into the joiner and of what comes out, and return the number of classes."""
    if encoded.ndim != 3 or predicted.ndim != 3 or len(encoded) != len(predicted):
        raise InputError(
            "encoded and predicted must have shapes [batch, frames, width] and [batch, labels + 1, width], "
            f"but they have shapes {encoded.shape} and {predicted.shape}."
        )
    if frames_per_block < 1:
        raise InputError(f"frames_per_block must be at least 1, but it is {frames_per_block}.")

    def first_block(encoded: Array, predicted: Array) -> Array:
        frames = jnp.pad(encoded, [(0, 0), (0, frames_per_block), (0, 0)])[:, :frames_per_block]
        return joiner(frames[:, :, None], predicted[:, None])

    shape = jax.eval_shape(first_block, encoded, predicted).shape
    cells = (len(encoded), frames_per_block, predicted.shape[1])
    if shape[:-1] != cells or shape[-1] == 0:
        raise InputError(f"The joiner must return logits for cells of shape {cells}, but it returned shape {shape}.")
    return shape[-1]


def _in_blocks(x: Float[Array, "batch frames ..."], size: int, fill: float) -> Float[Array, "blocks batch size ..."]:
    batch, frames, *rest = x.shape
    num_blocks = math.ceil(frames / size)
    widths = [(0, 0), (0, num_blocks * size - frames)] + [(0, 0)] * len(rest)
    return jnp.pad(x, widths, constant_values=fill).reshape(batch, num_blocks, size, *rest).swapaxes(0, 1)


@jax.jit
@batch_sharded
def _move_scores(logits: Array, logit_paddings: Array, labels: Array, label_paddings: Array, blank_id: Array) -> Moves:
    """Return the log-probabilities of the two moves from each cell, as `[batch, frames, positions]`."""
    batch, _, num_positions, classes = logits.shape
    labels, num_labels, _ = sanitized_labels(labels, label_paddings, blank_id, classes)
    blanks = jnp.full((batch, 1, num_positions), blank_id, jnp.int32).clip(0, classes - 1)
    columns = Moves(blank=blanks, label=jnp.pad(labels, [(0, 0), (0, 1)])[:, None])

    positions = jnp.arange(num_positions, dtype=jnp.int32)[None, None]
    is_cell = ~logit_paddings.astype(bool)[..., None] & (positions <= num_labels[:, None, None])
    scores = _log_softmax_at(logits, columns, is_cell)
    return Moves(blank=jnp.where(is_cell, scores.blank, 0), label=jnp.where(is_cell, scores.label, -jnp.inf))


@jax.custom_jvp
def _log_softmax_at(logits: Float[Array, "*cells classes"], columns: Moves, is_cell: Bool[Array, "*cells"]) -> Moves:
    return _scores_at(logits, columns, softmax_parts(logits, is_cell))


@_log_softmax_at.defjvp
def _log_softmax_at_jvp(primals: tuple, tangents: tuple) -> tuple[Moves, Moves]:
    """Masks take the place of gathers, so that the gradient overwrites the exponentials in one pass."""
    logits, columns, is_cell = primals
    softmax = softmax_parts(logits, is_cell)
    tangent = jnp.where(is_cell[..., None], with_stored_gradient(tangents[0], softmax.exponentials), 0)
    classes = jax.lax.broadcasted_iota(jnp.int32, logits.shape, logits.ndim - 1)
    mean = jnp.sum(softmax.exponentials * tangent, axis=-1) / softmax.norms
    derivatives = [jnp.where(classes == column[..., None], tangent, 0).sum(-1) - mean for column in columns]
    return _scores_at(logits, columns, softmax), Moves(*derivatives)


def _scores_at(logits: Array, columns: Moves, softmax: Softmax) -> Moves:
    scores = []
    for column in columns:
        logit = jnp.take_along_axis(logits, column[..., None], axis=-1, mode="promise_in_bounds")[..., 0]
        scores.append(logit.astype(jnp.float32) - softmax.peaks - jnp.log(softmax.norms))
    return Moves(*scores)


@jax.jit
@batch_sharded
def _loss(
    blank: Array,
    label: Array,
    labels: Array,
    label_paddings: Array,
    blank_id: Array,
    zero_infinity: Array,
    classes: int,
) -> Float[Array, " batch"]:
    _, num_labels, is_valid = sanitized_labels(labels, label_paddings, blank_id, classes)
    loss = -jax.vmap(lattice_total)(Moves(blank, label), num_labels)
    # Rounding can take a confident loss below zero.
    loss -= jax.lax.stop_gradient(jnp.minimum(loss, 0))
    # The kernel reads NaN as zero probability, which `zero_infinity` would hide.
    return finished_loss(loss, is_valid & ~jnp.isnan(blank).any(axis=(1, 2)), zero_infinity)
