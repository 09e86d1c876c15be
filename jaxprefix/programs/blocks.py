"""Loops over the filled blocks of a buffer.

A microbatch's arrays have a fixed capacity, and the number of tokens in them is array data. So one compiled program
serves every tree that fits, and the unfilled part costs no arithmetic. Reverse mode cannot pass through a loop of
unknown length, hence the custom VJPs here and in `attention` and `readout`.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int, PyTree

__all__ = ["add_block", "block_size", "for_blocks", "get_block", "map_rows", "set_block"]

Index = Int[Array, ""] | int

_ROWS = 256


def block_size(capacity: int, preferred: int) -> int:
    """The block that `capacity` is cut into: `preferred`, a power of two, or the largest of its halves that fits."""
    return capacity if capacity <= preferred else math.gcd(capacity, preferred)


def for_blocks(count: Index, size: int, body: Callable[[Array, PyTree], PyTree], state: PyTree) -> PyTree:
    """Fold `body(block, state)` over the blocks of `size` that hold the first `count` rows."""
    return lax.fori_loop(0, (count + size - 1) // size, body, state)


def get_block(tree: PyTree, block: Index, size: int, axis: int = 0) -> PyTree:
    return jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, block * size, size, axis), tree)


def set_block(tree: PyTree, block: Index, values: PyTree, axis: int = 0) -> PyTree:
    return jax.tree.map(lambda x, v: lax.dynamic_update_slice_in_dim(x, v, block * v.shape[axis], axis), tree, values)


def add_block(tree: PyTree, block: Index, values: PyTree, axis: int = 0) -> PyTree:
    sums = jax.tree.map(lambda x, v: get_block(x, block, v.shape[axis], axis) + v, tree, values)
    return set_block(tree, block, sums, axis)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def map_rows(function: Callable[..., PyTree], params: PyTree, rows: tuple[Array, ...], count: Index) -> PyTree:
    """Apply a row-wise `function(params, *rows)` to the blocks that hold the first `count` rows; the rest give 0.

    The backward pass recomputes each block, so only one block's intermediates ever exist.
    """
    size = block_size(len(rows[0]), _ROWS)

    def body(block: Array, outputs: PyTree) -> PyTree:
        return set_block(outputs, block, function(params, *get_block(rows, block, size)))

    return for_blocks(count, size, body, jax.tree.map(jnp.zeros_like, jax.eval_shape(function, params, *rows)))


def _map_rows_forward(function: Callable[..., PyTree], *inputs: PyTree) -> tuple[PyTree, PyTree]:
    return map_rows(function, *inputs), inputs


def _map_rows_backward(function: Callable[..., PyTree], inputs: PyTree, cotangents: PyTree) -> PyTree:
    params, rows, count = inputs
    size = block_size(len(rows[0]), _ROWS)

    def body(block: Array, sums: PyTree) -> PyTree:
        _, pullback = jax.vjp(function, params, *get_block(rows, block, size))
        d_params, *d_rows = pullback(get_block(cotangents, block, size))
        return jax.tree.map(jnp.add, sums[0], d_params), set_block(sums[1], block, tuple(d_rows))

    return *for_blocks(count, size, body, jax.tree.map(jnp.zeros_like, (params, rows))), None


map_rows.defvjp(_map_rows_forward, _map_rows_backward)
