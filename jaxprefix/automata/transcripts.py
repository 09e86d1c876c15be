"""Checks on the padded frames and labels that CTC and the transducer take, in the manner of `checks`."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxprefix.automata.arrays import as_array, readable
from jaxprefix.errors import InputError

__all__ = ["check_transcripts", "finished_loss", "sanitized_labels"]


def check_transcripts(
    sizes: tuple[int, ...], logit_paddings: Any, labels: Any, label_paddings: Any, blank_id: int
) -> tuple[Any, Any, Any]:
    """Check the paddings and labels against the numbers of sequences, frames and classes, and return them as arrays."""
    batch, frames, classes = sizes
    logit_paddings = as_array(logit_paddings)
    labels = as_array(labels)
    label_paddings = as_array(label_paddings)
    if logit_paddings.shape != (batch, frames):
        raise InputError(f"logit_paddings must have shape {(batch, frames)}, but it has shape {logit_paddings.shape}.")
    if labels.ndim != 2 or len(labels) != batch or label_paddings.shape != labels.shape:
        raise InputError(
            f"labels and label_paddings must share a shape [{batch}, labels], "
            f"but they have shapes {labels.shape} and {label_paddings.shape}."
        )
    _check_labels(labels, label_paddings, blank_id, classes)
    return logit_paddings, labels, label_paddings


def sanitized_labels(
    labels: Array, label_paddings: Array, blank_id: Array, classes: int
) -> tuple[Int[Array, "batch labels"], Int[Array, " batch"], Bool[Array, " batch"]]:
    """Return labels that are safe to index with, the number of them in each sequence, and whether each was valid."""
    is_label = ~label_paddings.astype(bool)
    faults = _label_faults(labels.astype(jnp.float32), is_label, jnp.float32(blank_id), classes)
    is_faulty = functools.reduce(jnp.logical_or, faults.values())
    is_valid = ~is_faulty.any(-1) & (blank_id >= 0) & (blank_id < classes)
    return labels.astype(jnp.int32).clip(0, classes - 1), is_label.sum(-1, jnp.int32), is_valid


def finished_loss(loss: Float[Array, " batch"], is_valid: Array, zero_infinity: Array) -> Float[Array, " batch"]:
    """Apply `zero_infinity`, and make the loss of an invalid sequence NaN."""
    loss = jnp.where(jnp.logical_and(zero_infinity, loss == jnp.inf), 0, loss)
    # Multiplying by NaN, unlike selecting it, also makes the gradient of an invalid sequence NaN.
    return loss * jnp.where(is_valid, 1, jnp.nan)


def _check_labels(labels: Any, label_paddings: Any, blank_id: int, classes: int) -> None:
    if readable(blank_id) and not 0 <= blank_id < classes:
        raise InputError(f"blank_id is {blank_id}, but logits has classes 0 to {classes - 1}.")
    if not readable(labels, label_paddings, blank_id):
        return
    labels = np.asarray(labels)
    is_label = np.asarray(label_paddings) == 0
    for cause, is_faulty in _label_faults(labels, is_label, int(blank_id), classes).items():
        if is_faulty.any():
            sequence, position = np.argwhere(is_faulty)[0]
            raise InputError(f"In sequence {sequence}, position {position}: label {labels[sequence, position]} {cause}")


def _label_faults(labels: Any, is_label: Any, blank_id: Any, classes: int) -> dict[str, Any]:
    """Map the end of each error message to a mask of the labels that it applies to, in NumPy or in JAX."""
    is_no_class = (labels < 0) | (labels >= classes) | (labels % 1 != 0)
    follows_padding = (~is_label).cumsum(-1) > 0
    return {
        f"is not among the classes 0 to {classes - 1}.": is_label & is_no_class,
        "is the blank. Check blank_id and label_paddings.": is_label & (labels == blank_id),
        "follows padding, but labels must be padded on the right.": is_label & follows_padding,
    }
