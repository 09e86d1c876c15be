"""Products of tokens with the matrices of the experts that they are routed to. No token is dropped for capacity.

Each pair of a token and one of its experts is a row. Rows are sorted by expert and cut into *tiles* of one size, so
that a tile is one product with one expert's matrix. Only an expert's last tile is padded.

`lax.ragged_dot` is not used because on a CPU, and by default on a GPU, it multiplies every row by every expert.
"""

import dataclasses
import functools
import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxprefix.kernels.platform import Platform
from jaxprefix.kernels.products import Arithmetic, product, project, transposed

__all__ = ["Tiles", "collect", "grouped_product", "of_experts", "spread"]

# An accelerator multiplies a matrix by this many rows in the time that it takes to read it.
_FREE_ROWS = 128
# What one more tile costs, for fetching its matrix, measured in rows.
_CPU_TILE_COST = 96
_ACCELERATOR_TILE_COST = 256


class Tiles(NamedTuple):
    """Where each pair of a token and an expert lies among the rows.

    Attributes:
        experts: Each tile's expert; None if there is one tile for each expert, in order.
        filled: How many tiles hold a row. They come first.
        rows: The row of each token's pairs. It is out of bounds for an expert that is not held here.
        pairs: For each row, the index of its pair in `rows.ravel()`. It is out of bounds for padding.
    """

    experts: Int[Array, " tiles"] | None
    filled: Int[Array, ""]
    rows: Int[Array, "T k"]
    pairs: Int[Array, "tiles size"]

    @classmethod
    def of(cls, routes: Int[Array, "T k"], count: int, platform: Platform, shards: int = 1) -> Self:
        """Lay out the pairs of the experts from 0 up to `count`, which are one of `shards` equal parts of all."""
        tokens = len(routes)
        routes = jnp.where((routes >= 0) & (routes < count), routes, count)
        mean_rows = routes.size / (count * shards)
        if not platform.is_cpu and tokens <= _FREE_ROWS and routes.size > count:
            # Most matrices must be read anyway, so each is multiplied where it lies, with room for all tokens.
            rows = routes * tokens + jnp.arange(tokens)[:, None]
            return cls(None, jnp.int32(count), rows, _pairs(rows, count, tokens))

        size = min(_tile_size(mean_rows, platform), tokens)
        most_tiles = min((routes.size + count * (size - 1)) // size, routes.size)
        flat = routes.ravel()
        loads = jnp.bincount(flat, length=count + 1)
        tile_counts = -(-loads[:count] // size)
        tile_ends = tile_counts.cumsum()
        first_rows = jnp.append(tile_ends - tile_counts, most_tiles) * size
        # A pair's place in the sorted order, less the pairs of all earlier experts, is its place among its expert's.
        places = jnp.argsort(jnp.argsort(flat)) - (loads.cumsum() - loads)[flat]
        rows = (first_rows[flat] + places).reshape(routes.shape)
        experts = jnp.searchsorted(tile_ends[:-1], jnp.arange(most_tiles), side="right", method="compare_all")
        return cls(experts, tile_ends[-1], rows, _pairs(rows, most_tiles, size))


def _tile_size(mean_rows: float, platform: Platform) -> int:
    """Padding grows with the size, and the number of tiles falls with it. Their costs are equal at this square root."""
    if mean_rows <= 1:
        return 1
    cost, unit = (_CPU_TILE_COST, 16) if platform.is_cpu else (_ACCELERATOR_TILE_COST, 64)
    return max(round(math.sqrt(cost * mean_rows) / unit), 1) * unit


def _pairs(rows: Int[Array, "T k"], tiles: int, size: int) -> Int[Array, "tiles size"]:
    padding = jnp.full(tiles * size, rows.size)
    return padding.at[rows.ravel()].set(jnp.arange(rows.size), mode="drop").reshape(tiles, size)


@jax.custom_vjp
def spread(x: Float[Array, "T D"], tiles: Tiles) -> Float[Array, "tiles size D"]:
    """Copy each token to its rows. Padding gets zeros."""
    tokens = tiles.pairs // tiles.rows.shape[1]
    return x.at[tokens].get(mode="fill", fill_value=0)


@jax.custom_vjp
def collect(y: Float[Array, "tiles size D"], tiles: Tiles) -> Float[Array, "T D"]:
    """Sum each token's rows."""
    rows = y.reshape(-1, y.shape[-1])
    return rows.at[tiles.rows].get(mode="fill", fill_value=0).sum(axis=1)


# Each is the other's transpose. Autodiff would scatter, which a GPU does in an order that varies from run to run.
spread.defvjp(lambda x, tiles: (spread(x, tiles), tiles), lambda tiles, d_y: (collect(d_y, tiles), None))
collect.defvjp(lambda y, tiles: (collect(y, tiles), tiles), lambda tiles, d_x: (spread(d_x, tiles), None))


def of_experts(values: Float[Array, "E ..."], tiles: Tiles) -> Float[Array, "tiles ..."]:
    """Pick, for each tile, the entry of its expert."""
    if tiles.experts is None:
        return values
    return values.at[tiles.experts].get(mode="promise_in_bounds", indices_are_sorted=True)


def grouped_product(
    x: Float[Array, "tiles size K"], weights: Float[Array, "E K N"], tiles: Tiles, arithmetic: Arithmetic
) -> Float[Array, "tiles size N"]:
    """Multiply each tile by its expert's matrix, as `project` does."""
    if arithmetic.platform.is_cpu:
        return _tile_by_tile(arithmetic, x, weights, tiles)
    # An accelerator would wait for the host in a loop over the filled tiles, so it takes all in one batched product.
    return project(x, of_experts(weights, tiles), _for_tiles(x, arithmetic))


def _for_tiles(x: Float[Array, "tiles size K"], arithmetic: Arithmetic) -> Arithmetic:
    """For a single row, copying its matrix out for a matrix kernel would cost more than the product."""
    return dataclasses.replace(arithmetic, elementwise=x.shape[1] == 1)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _tile_by_tile(arithmetic: Arithmetic, x: Array, weights: Array, tiles: Tiles) -> Array:
    experts = tiles.experts
    assert experts is not None

    def multiply(tile: Array, y: Array) -> Array:
        return y.at[tile].set(project(x[tile], weights[experts[tile]], _for_tiles(x, arithmetic)))

    return lax.fori_loop(0, tiles.filled, multiply, jnp.zeros((*x.shape[:2], weights.shape[-1])))


def _forward(arithmetic: Arithmetic, x: Array, weights: Array, tiles: Tiles) -> tuple[Array, tuple]:
    return _tile_by_tile(arithmetic, x, weights, tiles), (x, weights, tiles)


def _backward(arithmetic: Arithmetic, saved: tuple, d_y: Array) -> tuple[Array, Array, None]:
    """Each gradient has its own loop, so that the compiler drops that of frozen weights."""
    x, weights, tiles = saved

    def pull_rows(tile: Array, d_x: Array) -> Array:
        return d_x.at[tile].set(project(d_y[tile], weights[tiles.experts[tile]], arithmetic, transpose_b=True))

    def pull_matrix(tile: Array, d_weights: Array) -> Array:
        expert = tiles.experts[tile]
        total = d_weights[expert] + product(transposed(x[tile], arithmetic), d_y[tile], arithmetic)
        return lax.dynamic_update_index_in_dim(d_weights, total, expert, axis=0)

    d_x = lax.fori_loop(0, tiles.filled, pull_rows, jnp.zeros_like(x))
    d_weights = lax.fori_loop(0, tiles.filled, pull_matrix, jnp.zeros(weights.shape))
    return d_x, d_weights.astype(weights.dtype), None


_tile_by_tile.defvjp(_forward, _backward)
