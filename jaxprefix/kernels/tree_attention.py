"""Attention over packed trees, a tile at a time, visiting only the tiles that hold a query's ancestors.

Tokens are packed in depth-first order, so key `j`'s descendants are the slots from `j` up to `ends[j]`. A query names
its deepest ancestor among the keys, its anchor, and sees key `j` exactly when `j <= anchor < ends[j]`.

An accelerator waits for the host at each pass of a loop of unknown length. So where it has no fused kernel, it visits
every one of a few large tiles, with no loop at all.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Bool, Float, Int, PyTree

from jaxprefix.kernels import fused
from jaxprefix.kernels.attention import (
    ATTENDED,
    Attended,
    KeysValues,
    Softmax,
    by_group,
    by_token,
    scaled,
    scores,
    sees,
)
from jaxprefix.kernels.blocks import Span, add_block, block_size, for_blocks, get_block, set_block
from jaxprefix.kernels.platform import Platform
from jaxprefix.kernels.products import Arithmetic, product, transposed

__all__ = ["TreeMask", "attend"]

_TILE = 256, 128  # Queries and keys.
_SHORT_TILE = 32, 32  # For short sequences, of which a large tile would hold mostly unrelated ones.
_ACCELERATOR_TILE = 2048, 2048


class TreeMask(NamedTuple):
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
    def of(cls, anchors: Int[Array, " T"], ends: Int[Array, " K"], platform: Platform, *, short: bool = False) -> Self:
        lengths = len(anchors), len(ends)
        if platform.is_cpu:
            queries, size = map(block_size, lengths, _SHORT_TILE if short else _TILE)
        else:
            queries, size = map(_largest_part, lengths, _ACCELERATOR_TILE)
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


def _largest_part(length: int, most: int) -> int:
    """The longest of the equal parts that `length` can be cut into, up to `most`."""
    return max(size for size in range(1, most + 1) if length % size == 0)


def attend(
    q: Float[Array, "T H d"],
    sources: list[KeysValues],
    masks: list[TreeMask],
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
        return fused.attend(kernel, q, sources, [tree_mask.mask() for tree_mask in masks])
    return _attend_tiles(arithmetic, q, sources, masks, span, known)


def _over_blocks(arithmetic: Arithmetic, tree_mask: TreeMask, span: Span, body: Callable, state: PyTree) -> PyTree:
    """Fold `body(block, state)` over the blocks of queries."""
    if arithmetic.platform.is_cpu:
        return for_blocks(span, tree_mask.tile[0], body, state)
    for block in range(tree_mask.tiles.shape[0]):
        state = body(block, state)
    return state


def _over_tiles(arithmetic: Arithmetic, tree_mask: TreeMask, block: Array, body: Callable, state: PyTree) -> PyTree:
    """Fold `body(tile, state)` over the blocks of keys that one block of queries visits."""
    if arithmetic.platform.is_cpu:
        return lax.fori_loop(
            0, tree_mask.counts[block], lambda visit, state: body(tree_mask.tiles[block, visit], state), state
        )
    for tile in range(tree_mask.tiles.shape[1]):
        state = body(tile, state)
    return state


def _tile(
    queries: Array, source: KeysValues, tree_mask: TreeMask, block: Array, tile: Array, arithmetic: Arithmetic
) -> tuple[Array, ...]:
    """The keys and values of the key block `tile`, and their scores for the query block `block`."""
    height, width = tree_mask.tile
    k, v = get_block(source, tile, width, axis=1)
    starts = tile * width + jnp.arange(width)
    visible = sees(get_block(tree_mask.anchors, block, height), starts, get_block(tree_mask.ends, tile, width))
    return k, v, scores(queries, k, visible, arithmetic)


def _computed(
    arithmetic: Arithmetic, q: Array, sources: Sequence[KeysValues], masks: Sequence[TreeMask], span: Span
) -> Attended:
    size = masks[0].tile[0]
    groups = len(sources[0][0])

    def attend_block(block: Array, results: Attended) -> Attended:
        queries = scaled(by_group(get_block(q, block, size), groups))

        def absorb(source: KeysValues, tree_mask: TreeMask, tile: Array, softmax: Softmax) -> Softmax:
            _, v, logits = _tile(queries, source, tree_mask, block, tile, arithmetic)
            return softmax.absorb(logits, v, arithmetic)

        softmax = Softmax.empty(queries)
        for source, tree_mask in zip(sources, masks, strict=True):
            softmax = _over_tiles(arithmetic, tree_mask, block, functools.partial(absorb, source, tree_mask), softmax)
        return set_block(results, block, softmax.result(size))

    zeros = Attended(jnp.zeros_like(q), jnp.zeros_like(q[..., :1]))
    return _over_blocks(arithmetic, masks[0], span, attend_block, zeros)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend_tiles(
    arithmetic: Arithmetic,
    q: Array,
    sources: list[KeysValues],
    masks: list[TreeMask],
    span: Span,
    known: Attended | None,
) -> Array:
    return (known or _computed(arithmetic, q, sources, masks, span)).output


def _attend_forward(
    arithmetic: Arithmetic,
    q: Array,
    sources: list[KeysValues],
    masks: list[TreeMask],
    span: Span,
    known: Attended | None,
) -> tuple[Array, tuple]:
    attended = known or checkpoint_name(_computed(arithmetic, q, sources, masks, span), ATTENDED)
    return attended.output, (q, sources, masks, span, attended)


def _attend_backward(arithmetic: Arithmetic, saved: tuple, d_output: Float[Array, "T H d"]) -> tuple:
    q, sources, masks, span, attended = saved
    size = masks[0].tile[0]
    groups = len(sources[0][0])

    def pull_block(block: Array, sums: tuple[Array, list[KeysValues]]) -> tuple[Array, list[KeysValues]]:
        rows = get_block((q, d_output, *attended), block, size)
        queries, d_out, out, normaliser = (by_group(x, groups) for x in rows)
        queries = scaled(queries)
        baseline = (out * d_out).sum(axis=-1, keepdims=True)
        # The sources' gradients are summed transposed, so that these two are turned once, and not each tile's scores.
        queries_t = transposed(queries, arithmetic)
        d_out_t = transposed(d_out, arithmetic)

        def pull_tile(source: KeysValues, tree_mask: TreeMask, tile: Array, state: tuple) -> tuple:
            d_queries, d_source = state
            k, v, logits = _tile(queries, source, tree_mask, block, tile, arithmetic)
            weights = jnp.exp(logits - normaliser)
            d_logits = weights * (product(d_out, v, arithmetic, transpose_b=True) - baseline)
            d_tile = product(queries_t, d_logits, arithmetic), product(d_out_t, weights, arithmetic)
            return d_queries + product(d_logits, k, arithmetic), add_block(d_source, tile, d_tile, axis=2)

        d_queries = jnp.zeros_like(queries)
        d_sources = []
        for source, tree_mask, d_source in zip(sources, masks, sums[1], strict=True):
            pull = functools.partial(pull_tile, source, tree_mask)
            d_queries, d_source = _over_tiles(arithmetic, tree_mask, block, pull, (d_queries, d_source))
            d_sources.append(d_source)
        return set_block(sums[0], block, by_token(scaled(d_queries), size)), d_sources

    zeros = jnp.zeros_like(q), jax.tree.map(lambda x: jnp.zeros_like(x.mT), sources)
    d_q, d_sources = _over_blocks(arithmetic, masks[0], span, pull_block, zeros)
    return d_q, jax.tree.map(jnp.matrix_transpose, d_sources), None, None, None


_attend_tiles.defvjp(_attend_forward, _attend_backward)
