"""Loops over the filled blocks of a buffer.

A microbatch's arrays have a fixed capacity, and the number of tokens in them is array data. So one compiled program
serves every tree that fits, and on a CPU the unfilled part costs no arithmetic. Reverse mode cannot pass through a loop
of unknown length, which is why this file, `tree_attention` and `readout` have custom VJPs.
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
    "element",
    "for_blocks",
    "get_block",
    "map_rows",
    "power_of_two",
    "set_block",
    "size_near",
]

Index = Int[Array, ""] | int
Span = Int[Array, "2"] | tuple[Index, Index]
"""The start and the stop of the rows that are wanted."""


def capacity_for(count: int, block: int) -> int:
    """Round `count` up to a multiple of `block`, or to a power of two if it fits in one block."""
    if count <= block:
        return power_of_two(count)
    return _divide_rounding_up(count, block) * block


def size_near(count: int, unit: int) -> int:
    """Round `count` up to one of a few sizes: multiples of `unit`, with at most four between two powers of two."""
    step = max(unit, power_of_two(count) // 8)
    return max(_divide_rounding_up(count, step), 1) * step


def power_of_two(count: int) -> int:
    """Round `count` up to a power of two."""
    return 1 << (max(int(count), 1) - 1).bit_length()


def _divide_rounding_up(count: int, divisor: int) -> int:
    return (count + divisor - 1) // divisor


def block_size(capacity: int, preferred: int) -> int:
    """Choose the size of the equal blocks that `capacity` is cut into.

    `preferred` is a power of two. A capacity up to that size is one block. For a larger one, `preferred` is halved
    until it divides the capacity.
    """
    if capacity <= preferred:
        return capacity
    return math.gcd(capacity, preferred)


def for_blocks(span: Span, size: int, body: Callable[[Array, PyTree], PyTree], state: PyTree) -> PyTree:
    """Fold `body(block, state)` over the numbers of the blocks of `size` that overlap `span`."""
    first = span[0] // size
    stop = (span[1] + size - 1) // size
    return lax.fori_loop(first, stop, body, state)


def element(stacked: PyTree, index: Index | Int[Array, " n"]) -> PyTree:
    """Index the leading axis of every array."""
    return jax.tree.map(lambda x: x[index], stacked)


def get_block(tree: PyTree, block: Index, size: int, axis: int = 0) -> PyTree:
    """Read the block with the number `block` from every array."""
    return jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, block * size, size, axis), tree)


def set_block(tree: PyTree, block: Index, values: PyTree, axis: int = 0) -> PyTree:
    """Replace one block of every array. The block has the size of `values`."""
    return jax.tree.map(lambda x, v: lax.dynamic_update_slice_in_dim(x, v, block * v.shape[axis], axis), tree, values)


def add_block(tree: PyTree, block: Index, values: PyTree, axis: int = 0) -> PyTree:
    """Add `values` to one block of every array."""
    sums = jax.tree.map(lambda x, v: get_block(x, block, v.shape[axis], axis) + v, tree, values)
    return set_block(tree, block, sums, axis)


def map_rows(function: Callable[..., PyTree], size: int, params: PyTree, rows: tuple, span: Span) -> PyTree:
    """Apply `function(params, *rows)`, which acts on every row alone, to the rows of `span`, in blocks of `size`.

    The results for the other rows are meaningless. The backward pass recomputes each block, so the intermediate values
    of only one block exist at a time.
    """
    if len(rows[-1]) == size:
        return function(params, *rows)
    return _map_blocks(function, size, params, rows, span)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _map_blocks(
    function: Callable[..., PyTree], size: int, params: PyTree, rows: tuple[Array, ...], span: Span
) -> PyTree:
    def body(block: Array, outputs: PyTree) -> PyTree:
        return set_block(outputs, block, function(params, *get_block(rows, block, size)))

    output_shapes = jax.eval_shape(function, params, *rows)
    return for_blocks(span, size, body, jax.tree.map(jnp.zeros_like, output_shapes))


def _map_blocks_forward(function: Callable[..., PyTree], size: int, *inputs: PyTree) -> tuple[PyTree, PyTree]:
    return _map_blocks(function, size, *inputs), inputs


def _map_blocks_backward(function: Callable[..., PyTree], size: int, inputs: PyTree, cotangents: PyTree) -> PyTree:
    params, rows, span = inputs

    def body(block: Array, sums: tuple[PyTree, tuple]) -> tuple[PyTree, tuple]:
        d_params, d_rows = sums
        _, pullback = jax.vjp(function, params, *get_block(rows, block, size))
        block_d_params, *block_d_rows = pullback(get_block(cotangents, block, size))
        d_params = jax.tree.map(jnp.add, d_params, block_d_params)
        d_rows = set_block(d_rows, block, tuple(block_d_rows))
        return d_params, d_rows

    zeros = jax.tree.map(jnp.zeros_like, (params, rows))
    d_params, d_rows = for_blocks(span, size, body, zeros)
    return d_params, d_rows, None


_map_blocks.defvjp(_map_blocks_forward, _map_blocks_backward)
