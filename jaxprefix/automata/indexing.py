"""Gathers, scatters and shifts along the first axis, for indices that are known to be in range.

JAX's default index handling costs more than the arithmetic of a frame, so the inner loops go without it.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

__all__ = ["IN_BOUNDS", "all_columns", "by_slot", "segment_sum", "shift", "take", "take_from_row", "used_columns"]

IN_BOUNDS: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


def take(x: Array, indices: Int[Any, "..."]) -> Array:
    return x.at[indices].get(**IN_BOUNDS)


def take_from_row(x: Float[Array, "rows columns"], row: Int[Array, ""], columns: Int[Array, " n"]) -> Array:
    """`x[row, columns]`, without the copy of the row that indexing twice makes. A row past the end reads the last."""
    return take(x.reshape(-1), jnp.minimum(row, len(x) - 1) * x.shape[1] + columns)


def used_columns(
    x: Float[Array, "rows columns"], labels: Int[Array, " n"]
) -> tuple[Float[Array, "rows used"], Int[Array, " n"], Int[Array, " columns"] | None]:
    """If `x` has more columns than there are labels, keep one a label, which spares the scans most of the memory.

    Returns the narrower array, the labels as its columns, and the places that `all_columns` needs.
    """
    count = len(labels)
    if x.shape[1] <= count:
        return x, labels, None
    places = jnp.full(x.shape[1], count, jnp.int32).at[labels].min(jnp.arange(count, dtype=jnp.int32))
    return (
        jax.vmap(take_from_row, (None, 0, None))(x, jnp.arange(len(x), dtype=jnp.int32), labels),
        places[labels],
        places,
    )


def all_columns(x: Float[Array, "rows used"], places: Int[Array, " columns"] | None) -> Float[Array, "rows columns"]:
    """Undo `used_columns`, with zeros in the columns that it dropped."""
    return x if places is None else jax.vmap(take, (0, None))(jnp.pad(x, [(0, 0), (0, 1)]), places)


def segment_sum(x: Float[Array, "n ..."], segments: Int[Any, " n"], count: int) -> Float[Array, "count ..."]:
    return jnp.zeros((count, *x.shape[1:]), x.dtype).at[segments].add(x, **IN_BOUNDS)


def shift(x: Float[Array, " n"], by: int, fill: float = 0.0) -> Float[Array, " n"]:
    """`x` moved `by` places towards higher indices, or lower ones if `by` is negative."""
    return jax.lax.pad(x, jnp.asarray(fill, x.dtype), [(by, -by, 0)])


def by_slot(values: Float[Array, " arcs"], slots: Int[Any, "..."], fill: float) -> Float[Array, "..."]:
    """One value an arc, arranged as a layout's table of arcs is, with `fill` where that holds -1."""
    return jnp.where(slots >= 0, values[slots], fill)
