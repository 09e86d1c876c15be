"""Checks on a batch. A value that can be read raises; a traced one turns its sequence's result into NaN."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxprefix.automata.automaton import PADDING, Automaton
from jaxprefix.automata.layouts import Banded, Dense, Sparse
from jaxprefix.errors import InputError, UnsupportedError

__all__ = ["check_batch", "check_scores", "check_weights", "readable", "sanitized_batch", "sanitized_weights"]


def readable(*arrays: Any) -> bool:
    """Whether the host can look at these arrays' values."""
    return not any(isinstance(x, jax.core.Tracer) or not getattr(x, "is_fully_addressable", True) for x in arrays)


def check_scores(name: str, shape: tuple[int, ...]) -> None:
    if len(shape) != 3 or shape[2] == 0:
        raise InputError(f"{name} must have shape [batch, frames, columns] with at least one column, got {shape}")
    if shape[1] * shape[2] >= 2**31:
        raise UnsupportedError(f"frames times columns must be below 2**31, got {name} of shape {shape}")


def check_weights(graph: Automaton) -> None:
    for name in ("weights", "initial", "final"):
        values = getattr(graph, name)
        if readable(values) and len(bad := np.argwhere(~(np.asarray(values) < np.inf))):
            value = np.asarray(values)[tuple(bad[0])]
            raise InputError(f"graph.{name}{bad[0].tolist()} is {value}; a weight must be finite or -inf")


def check_batch(graph: Automaton, scores: Any, lengths: Any) -> tuple[Any, Any]:
    """Raise on whatever is visibly wrong, and return the scores and lengths as arrays."""
    scores, lengths = (x if isinstance(x, jax.Array) else np.asarray(x) for x in (scores, lengths))
    check_scores("scores", scores.shape)
    batch, frames, columns = scores.shape
    if lengths.shape != (batch,) or not jnp.issubdtype(lengths.dtype, jnp.integer):
        raise InputError(f"lengths must be {batch} integers, got {lengths.dtype} of shape {lengths.shape}")
    if graph.sources.shape[:-1] not in [(), (batch,)]:
        raise InputError(f"the stack holds {len(graph.sources)} graphs, but scores holds {batch} sequences")
    for b, length in enumerate(np.asarray(lengths).tolist() if readable(lengths) else []):
        if not 0 <= length <= frames:
            raise InputError(f"sequence {b} has length {length}, but scores has {frames} frames")
    if readable(graph.labels) and len(bad := np.argwhere((labels := np.asarray(graph.labels)) >= columns)):
        place = f"graph {bad[0, 0]}, arc {bad[0, 1]}" if graph.is_stack else f"arc {bad[0, 0]}"
        raise InputError(f"{place} reads column {labels[tuple(bad[0])]}, but scores has columns 0 to {columns - 1}")
    check_weights(graph)
    return scores, lengths


def sanitized_weights(graph: Automaton) -> tuple[Automaton, Bool[Array, "*batch"]]:
    """The graph in float32 with its padding switched off, and whether its weights are free of NaN and `+inf`."""
    weights, initial, final = (jnp.asarray(x, jnp.float32) for x in (graph.weights, graph.initial, graph.final))
    weights = jnp.where(graph.labels == PADDING, -jnp.inf, weights)
    valid = jnp.all(jnp.concatenate([weights, initial, final], -1) < jnp.inf, -1)
    return graph.replace(weights=weights, initial=initial, final=final), valid


def sanitized_batch(
    graph: Automaton, scores: Float[Array, "batch frames columns"], lengths: Int[Array, " batch"]
) -> tuple[Automaton, Float[Array, "batch frames columns"], Int[Array, " batch"], Bool[Array, " batch"]]:
    """Inputs that are safe for the kernels, with at least one frame, and for each sequence whether it was valid."""
    graph, valid = sanitized_weights(graph)
    _, frames, columns = scores.shape
    lengths = lengths.astype(jnp.int32)
    scores = jnp.pad(scores.astype(jnp.float32), [(0, 0), (0, frames == 0), (0, 0)])
    is_padding = jnp.arange(scores.shape[1], dtype=jnp.int32)[None] >= lengths[:, None]
    valid &= jnp.all(is_padding | (scores.sum(-1) < jnp.inf), -1)
    valid &= (graph.labels.max(-1) < columns) & (lengths >= 0) & (lengths <= frames)
    return _with_labels_below(graph, columns), scores, jnp.where(valid, lengths, 0), valid


def _with_labels_below(graph: Automaton, columns: int) -> Automaton:
    """The kernels index without bounds checks, so a label out of range must never reach them."""

    def clipped(labels: Any) -> Any:
        return jnp.clip(labels, 0, columns - 1)

    layout = graph.layout
    if isinstance(layout, Banded):
        layout = layout._replace(labels=clipped(layout.labels))
    elif isinstance(layout, Dense | Sparse):
        layout = layout._replace(entries=layout.entries._replace(labels=clipped(layout.entries.labels)))
    return dataclasses.replace(graph, labels=clipped(graph.labels), layout=layout)
