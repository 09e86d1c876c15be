"""Read and write single tokens of arrays that have one slot for each token on their second to last axis.

Every index is flattened to a row of one matrix. XLA then moves those rows alone, where it would otherwise transpose or
slice the whole array first.
"""

import math

import jax.numpy as jnp
from jaxtyping import Array, Int, Shaped

__all__ = ["put", "take", "take_visit"]


def take(array: Shaped[Array, "*leading slots width"], slots: Int[Array, " T"]) -> Shaped[Array, "*leading T width"]:
    """Read `slots`. The slot -1 gives zeros."""
    rows = _rows(array, slots)
    return _flattened(array).at[rows].get(mode="fill", fill_value=0)


def put(
    array: Shaped[Array, "*leading slots width"], slots: Int[Array, " T"], values: Shaped[Array, "*leading T width"]
) -> Shaped[Array, "*leading slots width"]:
    """Write `values` to `slots`. A slot that is -1 or out of bounds is skipped, and all the others must differ."""
    rows = _rows(array, slots)
    written = _flattened(array).at[rows].set(values, mode="drop", unique_indices=True)
    return written.reshape(array.shape)


def take_visit(
    array: Shaped[Array, "visits *heads slots width"], visit: Int[Array, ""], slots: Int[Array, " T"]
) -> Shaped[Array, "*heads T width"]:
    """Read `array[visit]` at `slots`, which must all exist, without copying the other slots."""
    heads = array.shape[1:-2]
    matrices = visit * math.prod(heads) + jnp.arange(math.prod(heads))
    rows = matrices[:, None] * array.shape[-2] + slots[None]
    return _flattened(array).at[rows.reshape(*heads, -1)].get(mode="promise_in_bounds")


def _flattened(array: Shaped[Array, "*leading slots width"]) -> Shaped[Array, "rows width"]:
    return array.reshape(-1, array.shape[-1])


def _rows(array: Array, slots: Int[Array, " T"]) -> Int[Array, "*leading T"]:
    """Find each slot's rows in the `_flattened` array, one for each index of the leading axes.

    A slot that does not exist gets rows that are out of bounds. They all differ, as `put` promises to XLA.
    """
    *leading, capacity, _ = array.shape
    matrices = math.prod(leading)
    exists = (slots >= 0) & (slots < capacity)
    rows = jnp.arange(matrices)[:, None] * capacity + slots[None]
    outside = matrices * capacity + jnp.arange(rows.size).reshape(rows.shape)
    return jnp.where(exists[None], rows, outside).reshape(*leading, len(slots))
