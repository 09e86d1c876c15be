"""Attention over packed trees, a tile at a time, visiting only the tiles that hold a query's ancestors.

Tokens are packed in depth-first order, so key `j`'s descendants are the slots from `j` up to `ends[j]`. A query names
its deepest ancestor among the keys, its anchor, and sees key `j` exactly when `j <= anchor < ends[j]`.

An accelerator waits for the host at each iteration of a loop of unknown length. So where it has no fused kernel, it
visits every one of a few large tiles, with no loop at all.

A *source* is one buffer of keys and values: a microbatch's own, or those of an earlier microbatch.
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

# The largest numbers of queries and of keys in a tile.
_TILE = (256, 128)
_SHORT_TILE = (32, 32)  # If sequences are short, most of a large tile would pair unrelated tokens.
_ACCELERATOR_TILE = (2048, 2048)


class TreeMask(NamedTuple):
    """Which keys of one source each query sees. It is the same for every layer.

    Attributes:
        anchors: Each query's deepest ancestor among the keys, or -1 if it has none.
        ends: For each key, the slot after its last descendant.
        tiles: For each block of queries, the numbers of all blocks of keys. The blocks that it needs come first.
        counts: For each block of queries, how many blocks of keys it needs.
    """

    anchors: Int[Array, " T"]
    ends: Int[Array, " K"]
    tiles: Int[Array, "query_blocks key_blocks"]
    counts: Int[Array, " query_blocks"]

    @classmethod
    def of(cls, anchors: Int[Array, " T"], ends: Int[Array, " K"], platform: Platform, *, short: bool = False) -> Self:
        """Choose the size of a tile, and list the tiles that each block of queries needs."""
        if platform.is_cpu:
            most_queries, most_keys = _SHORT_TILE if short else _TILE
            queries = block_size(len(anchors), most_queries)
            keys = block_size(len(ends), most_keys)
        else:
            most_queries, most_keys = _ACCELERATOR_TILE
            queries = _largest_part(len(anchors), most_queries)
            keys = _largest_part(len(ends), most_keys)

        # The intervals of a block's keys together cover the slots from the block's start up to their greatest end. So
        # a block of keys can be tested as if it were one key with that interval.
        block_starts = jnp.arange(0, len(ends), keys)
        block_ends = ends.reshape(-1, keys).max(axis=1)
        needed_by_query = sees(anchors, block_starts, block_ends)
        needed = needed_by_query.reshape(-1, queries, len(block_starts)).any(axis=1)
        return cls(anchors, ends, tiles=jnp.argsort(~needed, axis=1), counts=needed.sum(axis=1))

    @property
    def tile(self) -> tuple[int, int]:
        """The numbers of queries and of keys in a tile."""
        return len(self.anchors) // self.tiles.shape[0], len(self.ends) // self.tiles.shape[1]

    def mask(self) -> Bool[Array, "T K"]:
        """Build the full mask, which a fused kernel needs."""
        return sees(self.anchors, jnp.arange(len(self.ends)), self.ends)


def _largest_part(length: int, most: int) -> int:
    """Find the largest divisor of `length` that is at most `most`."""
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
    key_counts = [keys.shape[1] for keys, _ in sources]
    kernel = fused.kernel_for(arithmetic, q.shape[-1], [len(q), *key_counts])
    if kernel:
        return fused.attend(kernel, q, sources, [tree_mask.mask() for tree_mask in masks])
    return _attend_tiles(arithmetic, q, sources, masks, span, known)


def _over_blocks(arithmetic: Arithmetic, tree_mask: TreeMask, span: Span, body: Callable, state: PyTree) -> PyTree:
    """Fold `body(block, state)` over the blocks of queries."""
    if arithmetic.platform.is_cpu:
        queries, _ = tree_mask.tile
        return for_blocks(span, queries, body, state)
    for block in range(tree_mask.tiles.shape[0]):
        state = body(block, state)
    return state


def _over_tiles(arithmetic: Arithmetic, tree_mask: TreeMask, block: Array, body: Callable, state: PyTree) -> PyTree:
    """Fold `body(tile, state)` over the blocks of keys that one block of queries visits."""

    def visit(index: Array, state: PyTree) -> PyTree:
        return body(tree_mask.tiles[block, index], state)

    if arithmetic.platform.is_cpu:
        return lax.fori_loop(0, tree_mask.counts[block], visit, state)
    for tile in range(tree_mask.tiles.shape[1]):
        state = body(tile, state)
    return state


def _tile(
    queries: Array, source: KeysValues, tree_mask: TreeMask, block: Array, tile: Array, arithmetic: Arithmetic
) -> tuple[Array, ...]:
    """Read the keys and values of the key block `tile`, and compute their scores for the query block `block`."""
    height, width = tree_mask.tile
    k, v = get_block(source, tile, width, axis=1)
    starts = tile * width + jnp.arange(width)
    visible = sees(get_block(tree_mask.anchors, block, height), starts, get_block(tree_mask.ends, tile, width))
    return k, v, scores(queries, k, visible, arithmetic)


def _key_heads(sources: Sequence[KeysValues]) -> int:
    keys, _ = sources[0]
    return len(keys)


def _computed(
    arithmetic: Arithmetic, q: Array, sources: Sequence[KeysValues], masks: Sequence[TreeMask], span: Span
) -> Attended:
    """Run the forward pass. Each block of queries has one running softmax over the tiles of all sources."""
    size, _ = masks[0].tile
    groups = _key_heads(sources)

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
    if known is not None:
        return known.output
    return _computed(arithmetic, q, sources, masks, span).output


def _attend_forward(
    arithmetic: Arithmetic,
    q: Array,
    sources: list[KeysValues],
    masks: list[TreeMask],
    span: Span,
    known: Attended | None,
) -> tuple[Array, tuple]:
    attended = known
    if attended is None:
        attended = checkpoint_name(_computed(arithmetic, q, sources, masks, span), ATTENDED)
    return attended.output, (q, sources, masks, span, attended)


def _attend_backward(arithmetic: Arithmetic, saved: tuple, d_output: Float[Array, "T H d"]) -> tuple:
    """Visit the same tiles again, as FlashAttention does. The saved normaliser gives each tile's softmax weights."""
    q, sources, masks, span, attended = saved
    size, _ = masks[0].tile
    groups = _key_heads(sources)

    def pull_block(block: Array, sums: tuple[Array, list[KeysValues]]) -> tuple[Array, list[KeysValues]]:
        d_q, d_sources = sums
        rows = get_block((q, d_output, attended.output, attended.normaliser), block, size)
        queries, d_out, out, normaliser = (by_group(x, groups) for x in rows)
        queries = scaled(queries)
        # The softmax's derivative subtracts the weighted mean of `d_weights` over all keys, which equals this.
        baseline = (out * d_out).sum(axis=-1, keepdims=True)
        # The sources' gradients are summed in transposed form. These two arrays are then transposed once for the block,
        # where otherwise every tile's scores would be.
        queries_t = transposed(queries, arithmetic)
        d_out_t = transposed(d_out, arithmetic)

        def pull_tile(source: KeysValues, tree_mask: TreeMask, tile: Array, state: tuple) -> tuple:
            d_queries, d_source = state
            k, v, logits = _tile(queries, source, tree_mask, block, tile, arithmetic)
            weights = jnp.exp(logits - normaliser)
            d_weights = product(d_out, v, arithmetic, transpose_b=True)
            d_logits = weights * (d_weights - baseline)
            d_k = product(queries_t, d_logits, arithmetic)
            d_v = product(d_out_t, weights, arithmetic)
            d_queries += product(d_logits, k, arithmetic)
            return d_queries, add_block(d_source, tile, (d_k, d_v), axis=2)

        d_queries = jnp.zeros_like(queries)
        new_d_sources = []
        for source, tree_mask, d_source in zip(sources, masks, d_sources, strict=True):
            pull = functools.partial(pull_tile, source, tree_mask)
            d_queries, d_source = _over_tiles(arithmetic, tree_mask, block, pull, (d_queries, d_source))
            new_d_sources.append(d_source)
        return set_block(d_q, block, by_token(scaled(d_queries), size)), new_d_sources

    d_q = jnp.zeros_like(q)
    d_sources = jax.tree.map(lambda x: jnp.zeros_like(x.mT), sources)
    d_q, d_sources = _over_blocks(arithmetic, masks[0], span, pull_block, (d_q, d_sources))
    return d_q, jax.tree.map(jnp.matrix_transpose, d_sources), None, None, None


_attend_tiles.defvjp(_attend_forward, _attend_backward)
