"""Checks on a batch.

An invalid value that the host can read raises an error. A traced value cannot be read, so an invalid one turns its
sequence's result into NaN.
"""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxprefix.automata.arrays import as_array, readable
from jaxprefix.automata.automaton import PADDING, Automaton
from jaxprefix.automata.layouts import Banded, Dense, Sparse, Switched
from jaxprefix.errors import InputError, UnsupportedError

__all__ = [
    "check_batch",
    "check_scores",
    "check_weights",
    "sanitized_batch",
    "sanitized_weights",
]


def check_scores(name: str, shape: tuple[int, ...]) -> None:
    """Check the shape of the argument `name`, which holds scores or logits."""
    if len(shape) != 3 or shape[2] == 0:
        raise InputError(
            f"{name} must have shape [batch, frames, columns] with at least one column, but it has shape {shape}."
        )
    _, frames, columns = shape
    if frames * columns >= 2**31:  # The kernels index a sequence's flattened scores with int32.
        raise UnsupportedError(f"Frames times columns must be below 2**31, but {name} has shape {shape}.")


def check_weights(graph: Automaton) -> None:
    """Refuse a readable weight that is NaN or `+inf`."""
    for name in ("weights", "initial", "final"):
        if not readable(getattr(graph, name)):
            continue
        values = np.asarray(getattr(graph, name))
        is_valid = values < np.inf
        if not is_valid.all():
            index = np.argwhere(~is_valid)[0].tolist()
            raise InputError(f"graph.{name}{index} is {values[*index]}, but a weight must be finite or -inf.")


def check_batch(graph: Automaton, scores: Any, lengths: Any) -> tuple[Any, Any]:
    """Check every shape and every readable value, and return the scores and the lengths as arrays."""
    scores = as_array(scores)
    lengths = as_array(lengths)
    check_scores("scores", scores.shape)
    batch, frames, columns = scores.shape
    if lengths.shape != (batch,) or not jnp.issubdtype(lengths.dtype, jnp.integer):
        raise InputError(f"lengths must be {batch} integers, but it is {lengths.dtype} of shape {lengths.shape}.")
    if graph.is_stack and graph.sources.shape[:-1] != (batch,):
        raise InputError(f"The stack holds {len(graph.sources)} graphs, but scores holds {batch} sequences.")
    if readable(lengths):
        _check_lengths(np.asarray(lengths), frames)
    if readable(graph.labels):
        _check_labels(graph, columns)
    check_weights(graph)
    return scores, lengths


def sanitized_weights(graph: Automaton) -> tuple[Automaton, Bool[Array, "*batch"]]:
    """Return the graph in float32 with `-inf` on its padding arcs, and whether it is free of NaN and `+inf`."""
    weights = jnp.asarray(graph.weights, jnp.float32)
    initial = jnp.asarray(graph.initial, jnp.float32)
    final = jnp.asarray(graph.final, jnp.float32)
    weights = jnp.where(graph.labels == PADDING, -jnp.inf, weights)
    all_weights = jnp.concatenate([weights, initial, final], axis=-1)
    is_valid = jnp.all(all_weights < jnp.inf, axis=-1)
    return dataclasses.replace(graph, weights=weights, initial=initial, final=final, origins=None), is_valid


def sanitized_batch(
    graph: Automaton, scores: Float[Array, "batch frames columns"], lengths: Int[Array, " batch"]
) -> tuple[Automaton, Float[Array, "batch frames columns"], Int[Array, " batch"], Bool[Array, " batch"]]:
    """Return inputs that are safe for the kernels, and whether each sequence was valid.

    The scores that come back have at least one frame, and an invalid sequence has length 0.
    """
    graph, is_valid = sanitized_weights(graph)
    _, frames, columns = scores.shape
    lengths = lengths.astype(jnp.int32)
    extra_frames = 1 if frames == 0 else 0
    scores = jnp.pad(scores.astype(jnp.float32), [(0, 0), (0, extra_frames), (0, 0)])

    # A frame's sum is NaN or +inf if any of its scores is.
    is_padding = jnp.arange(scores.shape[1], dtype=jnp.int32)[None] >= lengths[:, None]
    is_valid &= jnp.all(is_padding | (scores.sum(-1) < jnp.inf), axis=-1)
    is_valid &= (graph.labels.max(-1) < columns) & (lengths >= 0) & (lengths <= frames)
    return _with_labels_below(graph, columns), scores, jnp.where(is_valid, lengths, 0), is_valid


def _check_lengths(lengths: Int[np.ndarray, " batch"], frames: int) -> None:
    for sequence, length in enumerate(lengths.tolist()):
        if not 0 <= length <= frames:
            raise InputError(f"Sequence {sequence} has length {length}, but scores has {frames} frames.")


def _check_labels(graph: Automaton, columns: int) -> None:
    labels = np.asarray(graph.labels)
    is_too_high = labels >= columns
    if is_too_high.any():
        index = np.argwhere(is_too_high)[0].tolist()
        arc = f"In graph {index[0]}, arc {index[1]}" if graph.is_stack else f"Arc {index[0]}"
        raise InputError(f"{arc} reads column {labels[*index]}, but scores has columns 0 to {columns - 1}.")


def _with_labels_below(graph: Automaton, columns: int) -> Automaton:
    """Clip every label into range, because the kernels index without bounds checks."""

    def clipped(labels: Any) -> Any:
        return jnp.clip(labels, 0, columns - 1)

    layout = graph.layout
    if isinstance(layout, Banded | Switched):
        layout = layout._replace(labels=clipped(layout.labels))
    elif isinstance(layout, Dense | Sparse):
        entries = layout.entries._replace(labels=clipped(layout.entries.labels))
        layout = layout._replace(entries=entries)
    return dataclasses.replace(graph, labels=clipped(graph.labels), layout=layout)
