"""Read and write single tokens of arrays that have one slot for each token on their second to last axis.

Every index is flattened to a row of a matrix. XLA then moves those rows alone, where it would otherwise transpose or
slice the whole array first.
"""

import math

import jax.numpy as jnp
from jaxtyping import Array, Int, Shaped

__all__ = ["put", "take", "take_visit"]


def take(array: Shaped[Array, "*leading slots width"], slots: Int[Array, " T"]) -> Shaped[Array, "*leading T width"]:
    """Read `slots`. The slot -1 gives zeros."""
    rows = _rows(array, slots)
    return array.reshape(-1, array.shape[-1]).at[rows].get(mode="fill", fill_value=0)


def put(
    array: Shaped[Array, "*leading slots width"], slots: Int[Array, " T"], values: Shaped[Array, "*leading T width"]
) -> Shaped[Array, "*leading slots width"]:
    """Write `values` to `slots`, which all differ, but for those that are -1 or past the array's last."""
    rows = _rows(array, slots)
    return (
        array.reshape(-1, array.shape[-1]).at[rows].set(values, mode="drop", unique_indices=True).reshape(array.shape)
    )


def take_visit(
    array: Shaped[Array, "visits *heads slots width"], visit: Int[Array, ""], slots: Int[Array, " T"]
) -> Shaped[Array, "*heads T width"]:
    """Read `array[visit]` at `slots`, which must all exist, with no copy of the rest of it."""
    heads = array.shape[1:-2]
    matrices = visit * math.prod(heads) + jnp.arange(math.prod(heads))
    rows = matrices[:, None] * array.shape[-2] + slots[None]
    return array.reshape(-1, array.shape[-1]).at[rows.reshape(*heads, -1)].get(mode="promise_in_bounds")


def _rows(array: Array, slots: Int[Array, " T"]) -> Int[Array, "*leading T"]:
    """Each slot's row in every matrix of `array`, or a row of its own that is out of bounds."""
    *leading, capacity, _ = array.shape
    matrices = math.prod(leading)
    exists = (slots >= 0) & (slots < capacity)
    rows = jnp.arange(matrices)[:, None] * capacity + slots[None]
    outside = matrices * capacity + jnp.arange(rows.size).reshape(rows.shape)
    return jnp.where(exists[None], rows, outside).reshape(*leading, len(slots))
