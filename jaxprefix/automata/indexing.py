"""Gathers, scatters and shifts along the first axis, for indices that are known to be in range.

JAX's default handling of indices costs more than the arithmetic of a frame, so the inner loops go without it.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

__all__ = [
    "IN_BOUNDS",
    "all_columns",
    "by_slot",
    "row_of",
    "segment_sum",
    "shift",
    "take",
    "take_from_row",
    "used_columns",
]

IN_BOUNDS: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


def take(x: Array, indices: Int[Any, "..."]) -> Array:
    """Compute `x[indices]`."""
    return x.at[indices].get(**IN_BOUNDS)


def row_of(tree: PyTree, row: Int[Array, ""]) -> PyTree:
    """Take one row of each leaf. Under `vmap` this reads in place, whereas `lax.scan` transposes what it scans over."""
    return jax.tree.map(
        lambda x: jax.lax.dynamic_index_in_dim(x, row, keepdims=False, allow_negative_indices=False), tree
    )


def take_from_row(x: Float[Array, "rows columns"], row: Int[Array, ""], columns: Int[Array, " n"]) -> Array:
    """Compute `x[row, columns]` without copying the row. A row past the end reads the last row."""
    num_rows, num_columns = x.shape
    row_start = jnp.minimum(row, num_rows - 1) * num_columns
    return take(x.reshape(-1), row_start + columns)


def used_columns(
    x: Float[Array, "rows columns"], labels: Int[Array, " n"]
) -> tuple[Float[Array, "rows used"], Int[Array, " n"], Int[Array, " columns"] | None]:
    """Keep one column of `x` for each label, if that makes `x` narrower. This spares the scans most of their memory.

    Returns:
        The narrower array, the labels as indices of its columns, and the `places` that `all_columns` takes. If `x` is
        narrow already, then `x` and the labels are unchanged and `places` is None.
    """
    num_rows, num_columns = x.shape
    num_labels = len(labels)
    if num_columns <= num_labels:
        return x, labels, None
    # The place of a column is the index of the first label that reads it, or `num_labels` if no label reads it.
    places = jnp.full(num_columns, num_labels, jnp.int32).at[labels].min(jnp.arange(num_labels, dtype=jnp.int32))
    rows = jnp.arange(num_rows, dtype=jnp.int32)
    narrower = jax.vmap(take_from_row, in_axes=(None, 0, None))(x, rows, labels)
    return narrower, places[labels], places


def all_columns(x: Float[Array, "rows used"], places: Int[Array, " columns"] | None) -> Float[Array, "rows columns"]:
    """Undo `used_columns`, with zeros in the columns that it dropped."""
    if places is None:
        return x
    with_zero_column = jnp.pad(x, [(0, 0), (0, 1)])
    return jax.vmap(take, in_axes=(0, None))(with_zero_column, places)


def segment_sum(x: Float[Array, "n ..."], segments: Int[Any, " n"], count: int) -> Float[Array, "count ..."]:
    """Add each `x[i]` to row `segments[i]` of an array of zeros."""
    return jnp.zeros((count, *x.shape[1:]), x.dtype).at[segments].add(x, **IN_BOUNDS)


def shift(x: Float[Array, " n"], by: int, fill: float = 0.0) -> Float[Array, " n"]:
    """Move `x` by `by` places towards higher indices, or towards lower ones if `by` is negative."""
    return jax.lax.pad(x, jnp.asarray(fill, x.dtype), [(by, -by, 0)])


def by_slot(values: Float[Array, " arcs"], slots: Int[Any, "..."], fill: float) -> Float[Array, "..."]:
    """Arrange the arcs' values like `slots`, a layout's table of arc indices, with `fill` where the table holds -1."""
    return jnp.where(slots >= 0, values[slots], fill)
