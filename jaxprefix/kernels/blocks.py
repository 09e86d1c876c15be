"""Loops over the filled blocks of a buffer.

A microbatch's arrays have a fixed capacity, and the number of tokens in them is array data. So one compiled program
serves every tree that fits, and on a CPU the unfilled part costs no arithmetic. Reverse mode cannot pass through a loop
of unknown length, hence the custom VJPs here and in `tree_attention` and `readout`.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int, PyTree

__all__ = [
    "Span",
    "add_block",
    "block_size",
    "capacity_for",
    "for_blocks",
    "get_block",
    "map_rows",
    "set_block",
    "size_near",
]

Index = Int[Array, ""] | int
Span = Int[Array, "2"] | tuple[Index, Index]
"""The start and the stop of the rows that are wanted."""


def capacity_for(count: int, block: int) -> int:
    """Round `count` up to whole blocks; within one block, to a power of two."""
    return 1 << (count - 1).bit_length() if count <= block else -(-count // block) * block


def size_near(count: int, unit: int) -> int:
    """Round `count` up to one of a few sizes: multiples of `unit`, with at most four between two powers of two."""
    step = max(unit, (1 << (count - 1).bit_length()) // 8)
    return max(-(-count // step), 1) * step


def block_size(capacity: int, preferred: int) -> int:
    """The block that `capacity` is cut into: `preferred`, a power of two, or the largest of its halves that fits."""
    return capacity if capacity <= preferred else math.gcd(capacity, preferred)


def for_blocks(span: Span, size: int, body: Callable[[Array, PyTree], PyTree], state: PyTree) -> PyTree:
    """Fold `body(block, state)` over the blocks of `size` that hold any of `span`."""
    return lax.fori_loop(span[0] // size, (span[1] + size - 1) // size, body, state)


def get_block(tree: PyTree, block: Index, size: int, axis: int = 0) -> PyTree:
    return jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, block * size, size, axis), tree)


def set_block(tree: PyTree, block: Index, values: PyTree, axis: int = 0) -> PyTree:
    return jax.tree.map(lambda x, v: lax.dynamic_update_slice_in_dim(x, v, block * v.shape[axis], axis), tree, values)


def add_block(tree: PyTree, block: Index, values: PyTree, axis: int = 0) -> PyTree:
    sums = jax.tree.map(lambda x, v: get_block(x, block, v.shape[axis], axis) + v, tree, values)
    return set_block(tree, block, sums, axis)


def map_rows(function: Callable[..., PyTree], size: int, params: PyTree, rows: tuple, span: Span) -> PyTree:
    """Apply a row-wise `function(params, *rows)` to the rows of `span`. The other results mean nothing.

    The backward pass recomputes each block, so only one block's intermediates ever exist.
    """
    return function(params, *rows) if len(rows[-1]) == size else _map_blocks(function, size, params, rows, span)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _map_blocks(
    function: Callable[..., PyTree], size: int, params: PyTree, rows: tuple[Array, ...], span: Span
) -> PyTree:
    def body(block: Array, outputs: PyTree) -> PyTree:
        return set_block(outputs, block, function(params, *get_block(rows, block, size)))

    return for_blocks(span, size, body, jax.tree.map(jnp.zeros_like, jax.eval_shape(function, params, *rows)))


def _map_blocks_forward(function: Callable[..., PyTree], size: int, *inputs: PyTree) -> tuple[PyTree, PyTree]:
    return _map_blocks(function, size, *inputs), inputs


def _map_blocks_backward(function: Callable[..., PyTree], size: int, inputs: PyTree, cotangents: PyTree) -> PyTree:
    params, rows, span = inputs

    def body(block: Array, sums: PyTree) -> PyTree:
        _, pullback = jax.vjp(function, params, *get_block(rows, block, size))
        d_params, *d_rows = pullback(get_block(cotangents, block, size))
        return jax.tree.map(jnp.add, sums[0], d_params), set_block(sums[1], block, tuple(d_rows))

    return *for_blocks(span, size, body, jax.tree.map(jnp.zeros_like, (params, rows))), None


_map_blocks.defvjp(_map_blocks_forward, _map_blocks_backward)
