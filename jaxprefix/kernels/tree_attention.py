"""Attention over packed trees, a tile at a time, visiting only the tiles that hold a query's ancestors.

Tokens are packed in depth-first order, so key `j`'s descendants are the slots from `j` up to `ends[j]`. A query names
its deepest ancestor among the keys, its anchor, and sees key `j` exactly when `j <= anchor < ends[j]`.

An accelerator waits for the host at each iteration of a loop of unknown length. So where it has no fused kernel, it
visits every one of a few large tiles, with no loop at all.

A *source* is one buffer of keys and values: a microbatch's own, or those of an earlier microbatch. Sources are
listed from the root down, and together they hold all of a query's ancestors.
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
    AttentionSpec,
    KeysValues,
    Softmax,
    by_group,
    by_token,
    is_within,
    scaled,
    scores,
    sees,
    with_sinks,
)
from jaxprefix.kernels.blocks import Span, add_block, block_size, for_blocks, get_block, set_block
from jaxprefix.kernels.caps import soft_cap_slope
from jaxprefix.kernels.platform import Platform
from jaxprefix.kernels.products import Arithmetic, product, transposed

__all__ = ["TreeMask", "attend", "within_window"]

# The largest numbers of queries and of keys in a tile.
_TILE = (256, 128)
_SHORT_TILE = (32, 32)  # If sequences are short, most of a large tile would pair unrelated tokens.
_ACCELERATOR_TILE = (2048, 2048)


class _Window(NamedTuple):
    """A window, and the positions that it is measured in. Each path counts them from its first key in the source."""

    size: Int[Array, ""]
    query_positions: Int[Array, " T"]
    key_positions: Int[Array, " K"]


class TreeMask(NamedTuple):
    """Which keys of one source each query sees.

    Attributes:
        anchors: Each query's deepest ancestor among the keys, or -1 if it has none.
        ends: For each key, the slot after its last descendant.
        tiles: For each block of queries, the numbers of all blocks of keys. The blocks that it needs come first.
        counts: For each block of queries, how many blocks of keys it needs.
        window: Hides the distant ancestors, in a layer that has a window.
    """

    anchors: Int[Array, " T"]
    ends: Int[Array, " K"]
    tiles: Int[Array, "query_blocks key_blocks"]
    counts: Int[Array, " query_blocks"]
    window: _Window | None = None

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
        return cls._tiled(anchors, ends, (queries, keys), window=None)

    @classmethod
    def _tiled(cls, anchors: Array, ends: Array, tile: tuple[int, int], window: _Window | None) -> Self:
        queries, keys = tile
        # The intervals of a block's keys together cover the slots from the block's start up to their greatest end. So
        # a block of keys can be tested as if it were one key with that interval.
        block_starts = jnp.arange(0, len(ends), keys)
        block_ends = ends.reshape(-1, keys).max(axis=1)
        needed_by_query = sees(anchors, block_starts, block_ends)
        if window is not None:
            deepest_keys = window.key_positions.reshape(-1, keys).max(axis=1)
            needed_by_query &= is_within(window.size, window.query_positions, deepest_keys)
        needed = needed_by_query.reshape(-1, queries, len(block_starts)).any(axis=1)
        return cls(anchors, ends, tiles=jnp.argsort(~needed, axis=1), counts=needed.sum(axis=1), window=window)

    @property
    def tile(self) -> tuple[int, int]:
        """The numbers of queries and of keys in a tile."""
        return len(self.anchors) // self.tiles.shape[0], len(self.ends) // self.tiles.shape[1]

    def mask(self) -> Bool[Array, "T K"]:
        """Build the full mask, which a fused kernel needs."""
        return self.visible(0, 0, (len(self.anchors), len(self.ends)))

    def visible(self, block: Array | int, tile: Array | int, shape: tuple[int, int]) -> Bool[Array, "queries keys"]:
        """Build the part of the mask that pairs the query block `block` with the key block `tile`."""
        height, width = shape
        starts = tile * width + jnp.arange(width)
        is_ancestor = sees(get_block(self.anchors, block, height), starts, get_block(self.ends, tile, width))
        if self.window is None:
            return is_ancestor
        query_positions = get_block(self.window.query_positions, block, height)
        key_positions = get_block(self.window.key_positions, tile, width)
        return is_ancestor & is_within(self.window.size, query_positions, key_positions)


def within_window(masks: Sequence[TreeMask], window: Int[Array, ""] | None) -> list[TreeMask]:
    """Narrow the masks of all sources to a window, and leave out the tiles that lie beyond it."""
    if window is None:
        return list(masks)
    narrowed = []
    ancestors = jnp.zeros_like(masks[-1].anchors)  # Of each query, in this source and the later ones, with itself.
    for tree_mask in reversed(masks):
        depths = _depths(tree_mask.ends)
        ancestors += jnp.where(tree_mask.anchors < 0, 0, depths[tree_mask.anchors])
        measured = _Window(window, query_positions=ancestors, key_positions=depths)
        narrowed.append(TreeMask._tiled(tree_mask.anchors, tree_mask.ends, tree_mask.tile, measured))
    return narrowed[::-1]


def _depths(ends: Int[Array, " K"]) -> Int[Array, " K"]:
    """Count each key's ancestors within its source, with itself: the intervals that have begun and not yet ended."""
    begins = (ends > jnp.arange(len(ends))).astype(jnp.int32)  # Padding has an empty interval.
    return begins.at[ends].add(-begins, mode="drop").cumsum()


def _largest_part(length: int, most: int) -> int:
    """Find the largest divisor of `length` that is at most `most`."""
    return max(size for size in range(1, most + 1) if length % size == 0)


def attend(
    q: Float[Array, "T H d"],
    sources: list[KeysValues],
    masks: list[TreeMask],
    span: Span,
    spec: AttentionSpec,
    known: Attended | None = None,
) -> Float[Array, "T H d"]:
    """Attend from the queries of `span` to all `sources` under one softmax. The backward pass recomputes the scores.

    Args:
        known: The result before any sinks, if it has been computed before. The forward pass then does nothing.
    """
    masks = within_window(masks, spec.window)
    key_counts = [keys.shape[1] for keys, _ in sources]
    kernel = fused.kernel_for(spec, q.shape[-1], [len(q), *key_counts])
    if kernel:
        return fused.attend(kernel, q, sources, [tree_mask.mask() for tree_mask in masks])
    # The masks now carry the window, so what is left of the spec is static.
    attended = _attend_tiles(spec.replace(window=None, sinks=None), q, sources, masks, span, known)
    return with_sinks(attended, spec.sinks)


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
    queries: Array, source: KeysValues, tree_mask: TreeMask, block: Array, tile: Array, spec: AttentionSpec
) -> tuple[Array, ...]:
    """Read the keys and values of the key block `tile`, and compute their scores for the query block `block`."""
    _, width = tree_mask.tile
    k, v = get_block(source, tile, width, axis=1)
    return k, v, scores(queries, k, tree_mask.visible(block, tile, tree_mask.tile), spec)


def _key_heads(sources: Sequence[KeysValues]) -> int:
    keys, _ = sources[0]
    return len(keys)


def _computed(
    spec: AttentionSpec, q: Array, sources: Sequence[KeysValues], masks: Sequence[TreeMask], span: Span
) -> Attended:
    """Run the forward pass. Each block of queries has one running softmax over the tiles of all sources."""
    arithmetic = spec.arithmetic
    size, _ = masks[0].tile
    groups = _key_heads(sources)

    def attend_block(block: Array, results: Attended) -> Attended:
        queries = scaled(by_group(get_block(q, block, size), groups))

        def absorb(source: KeysValues, tree_mask: TreeMask, tile: Array, softmax: Softmax) -> Softmax:
            _, v, logits = _tile(queries, source, tree_mask, block, tile, spec)
            return softmax.absorb(logits, v, arithmetic)

        softmax = Softmax.empty(queries)
        for source, tree_mask in zip(sources, masks, strict=True):
            softmax = _over_tiles(arithmetic, tree_mask, block, functools.partial(absorb, source, tree_mask), softmax)
        return set_block(results, block, softmax.result(size))

    zeros = Attended(jnp.zeros_like(q), jnp.zeros_like(q[..., :1]))
    return _over_blocks(arithmetic, masks[0], span, attend_block, zeros)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend_tiles(
    spec: AttentionSpec,
    q: Array,
    sources: list[KeysValues],
    masks: list[TreeMask],
    span: Span,
    known: Attended | None,
) -> Attended:
    if known is not None:
        return known
    return _computed(spec, q, sources, masks, span)


def _attend_forward(
    spec: AttentionSpec,
    q: Array,
    sources: list[KeysValues],
    masks: list[TreeMask],
    span: Span,
    known: Attended | None,
) -> tuple[Attended, tuple]:
    attended = known
    if attended is None:
        attended = checkpoint_name(_computed(spec, q, sources, masks, span), ATTENDED)
    return attended, (q, sources, masks, span, attended)


def _attend_backward(spec: AttentionSpec, saved: tuple, d_attended: Attended) -> tuple:
    """Visit the same tiles again, as FlashAttention does. The saved normaliser gives each tile's softmax weights."""
    q, sources, masks, span, attended = saved
    arithmetic = spec.arithmetic
    size, _ = masks[0].tile
    groups = _key_heads(sources)

    def pull_block(block: Array, sums: tuple[Array, list[KeysValues]]) -> tuple[Array, list[KeysValues]]:
        d_q, d_sources = sums
        rows = get_block((q, *d_attended, *attended), block, size)
        queries, d_out, d_normaliser, out, normaliser = (by_group(x, groups) for x in rows)
        queries = scaled(queries)
        # The softmax's derivative subtracts the weighted mean of `d_weights` over all keys, which equals this.
        baseline = (out * d_out).sum(axis=-1, keepdims=True)
        baseline -= d_normaliser  # The normaliser's derivative in a logit is that logit's weight.
        # The sources' gradients are summed in transposed form. These two arrays are then transposed once for the block,
        # where otherwise every tile's scores would be.
        queries_t = transposed(queries, arithmetic)
        d_out_t = transposed(d_out, arithmetic)

        def pull_tile(source: KeysValues, tree_mask: TreeMask, tile: Array, state: tuple) -> tuple:
            d_queries, d_source = state
            k, v, logits = _tile(queries, source, tree_mask, block, tile, spec)
            weights = jnp.exp(logits - normaliser)
            d_weights = product(d_out, v, arithmetic, transpose_b=True)
            d_logits = weights * (d_weights - baseline) * soft_cap_slope(logits, spec.soft_cap)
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
