"""Attention over packed trees, a tile at a time, visiting only the tiles that hold a query's ancestors.

Tokens are packed in depth-first order, so key `j`'s descendants are the slots from `j` up to `ends[j]`. A query names
its deepest ancestor among the keys, its anchor, and sees key `j` exactly when `j <= anchor < ends[j]`.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Bool, Float, Int

from jaxprefix.kernels import fused
from jaxprefix.kernels.attention import Attended, KeysValues, Softmax, by_group, by_token, scaled, scores, sees
from jaxprefix.kernels.blocks import Span, add_block, block_size, for_blocks, get_block, set_block
from jaxprefix.kernels.products import Arithmetic, product, transposed

__all__ = ["ATTENDED", "Reach", "attend"]

ATTENDED = "attended"  # The `checkpoint_name` of attention's output.

_TILE = 256, 128  # Queries and keys.
_SHORT_TILE = 32, 32  # For short sequences, of which a large tile would hold mostly unrelated ones.


class Reach(NamedTuple):
    """Which keys of one buffer each query sees; the same for every layer.

    Attributes:
        anchors: -1 for a query that sees none.
        tiles: For each block of queries, the blocks of keys to visit first; `counts` says how many they are.
    """

    anchors: Int[Array, " T"]
    ends: Int[Array, " K"]
    tiles: Int[Array, "query_blocks key_blocks"]
    counts: Int[Array, " query_blocks"]

    @classmethod
    def of(cls, anchors: Int[Array, " T"], ends: Int[Array, " K"], *, short: bool = False) -> Self:
        queries, size = map(block_size, (len(anchors), len(ends)), _SHORT_TILE if short else _TILE)
        # A key block holds an ancestor of `anchor` if one of its subtrees, all begun by then, is still open there.
        starts = jnp.arange(0, len(ends), size)
        last_ends = ends.reshape(-1, size).max(axis=1)
        needed = sees(anchors, starts, last_ends).reshape(-1, queries, len(starts)).any(axis=1)
        return cls(anchors, ends, jnp.argsort(~needed, axis=1), needed.sum(axis=1))

    @property
    def tile(self) -> tuple[int, int]:
        """The queries and the keys in a tile."""
        return len(self.anchors) // self.tiles.shape[0], len(self.ends) // self.tiles.shape[1]

    def mask(self) -> Bool[Array, "T K"]:
        return sees(self.anchors, jnp.arange(len(self.ends)), self.ends)


def attend(
    q: Float[Array, "T H d"],
    sources: list[KeysValues],
    reaches: list[Reach],
    span: Span,
    arithmetic: Arithmetic,
    known: Attended | None = None,
) -> Float[Array, "T H d"]:
    """Attend from the queries of `span` to all `sources` under one softmax. The backward pass recomputes the scores.

    Args:
        known: The result, if it has been computed before. The forward pass then does nothing.
    """
    kernel = fused.kernel_for(arithmetic, q.shape[-1], [len(q), *(k.shape[1] for k, _ in sources)])
    if kernel:
        return fused.attend(kernel, q, sources, [reach.mask() for reach in reaches])
    return _attend_tiles(arithmetic, q, sources, reaches, span, known)


def _tile(
    queries: Array, source: KeysValues, reach: Reach, block: Array, visit: Array, arithmetic: Arithmetic
) -> tuple[Array, ...]:
    """The index, keys, values and scores of the `visit`th key block that query block `block` needs."""
    height, width = reach.tile
    tile = reach.tiles[block, visit]
    k, v = get_block(source, tile, width, axis=1)
    starts = tile * width + jnp.arange(width)
    visible = sees(get_block(reach.anchors, block, height), starts, get_block(reach.ends, tile, width))
    return tile, k, v, scores(queries, k, visible, arithmetic)


def _computed(
    arithmetic: Arithmetic, q: Array, sources: Sequence[KeysValues], reaches: Sequence[Reach], span: Span
) -> Attended:
    size = reaches[0].tile[0]
    groups = len(sources[0][0])

    def attend_block(block: Array, results: Attended) -> Attended:
        queries = scaled(by_group(get_block(q, block, size), groups))

        def absorb(source: KeysValues, reach: Reach, visit: Array, softmax: Softmax) -> Softmax:
            _, _, v, logits = _tile(queries, source, reach, block, visit, arithmetic)
            return softmax.absorb(logits, v, arithmetic)

        softmax = Softmax.empty(queries)
        for source, reach in zip(sources, reaches, strict=True):
            softmax = lax.fori_loop(0, reach.counts[block], functools.partial(absorb, source, reach), softmax)
        return set_block(results, block, softmax.result(size))

    return for_blocks(span, size, attend_block, Attended(jnp.zeros_like(q), jnp.zeros_like(q[..., :1])))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend_tiles(
    arithmetic: Arithmetic,
    q: Array,
    sources: list[KeysValues],
    reaches: list[Reach],
    span: Span,
    known: Attended | None,
) -> Array:
    return (known or _computed(arithmetic, q, sources, reaches, span)).output


def _attend_forward(
    arithmetic: Arithmetic,
    q: Array,
    sources: list[KeysValues],
    reaches: list[Reach],
    span: Span,
    known: Attended | None,
) -> tuple[Array, tuple]:
    attended = known or checkpoint_name(_computed(arithmetic, q, sources, reaches, span), ATTENDED)
    return attended.output, (q, sources, reaches, span, attended)


def _attend_backward(arithmetic: Arithmetic, saved: tuple, d_output: Float[Array, "T H d"]) -> tuple:
    q, sources, reaches, span, attended = saved
    size = reaches[0].tile[0]
    groups = len(sources[0][0])

    def pull_block(block: Array, sums: tuple[Array, list[KeysValues]]) -> tuple[Array, list[KeysValues]]:
        rows = get_block((q, d_output, *attended), block, size)
        queries, d_out, out, normaliser = (by_group(x, groups) for x in rows)
        queries = scaled(queries)
        baseline = (out * d_out).sum(axis=-1, keepdims=True)
        # The sources' gradients are summed transposed, so that these two are turned once, and not each tile's scores.
        queries_t = transposed(queries, arithmetic)
        d_out_t = transposed(d_out, arithmetic)

        def pull_tile(source: KeysValues, reach: Reach, visit: Array, state: tuple) -> tuple:
            d_queries, d_source = state
            tile, k, v, logits = _tile(queries, source, reach, block, visit, arithmetic)
            weights = jnp.exp(logits - normaliser)
            d_logits = weights * (product(d_out, v, arithmetic, transpose_b=True) - baseline)
            d_tile = product(queries_t, d_logits, arithmetic), product(d_out_t, weights, arithmetic)
            return d_queries + product(d_logits, k, arithmetic), add_block(d_source, tile, d_tile, axis=2)

        d_queries = jnp.zeros_like(queries)
        d_sources = []
        for source, reach, d_source in zip(sources, reaches, sums[1], strict=True):
            pull = functools.partial(pull_tile, source, reach)
            d_queries, d_source = lax.fori_loop(0, reach.counts[block], pull, (d_queries, d_source))
            d_sources.append(d_source)
        return set_block(sums[0], block, by_token(scaled(d_queries), size)), d_sources

    zeros = jnp.zeros_like(q), jax.tree.map(lambda x: jnp.zeros_like(x.mT), sources)
    d_q, d_sources = for_blocks(span, size, pull_block, zeros)
    return d_q, jax.tree.map(jnp.matrix_transpose, d_sources), None, None, None


_attend_tiles.defvjp(_attend_forward, _attend_backward)
