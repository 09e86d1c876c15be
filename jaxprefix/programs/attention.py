"""Attention over packed trees, a tile at a time, visiting only the tiles that hold a query's ancestors.

Tokens are packed in depth-first order, so key `j`'s descendants are the slots from `j` up to `ends[j]`. A query names
its deepest ancestor among the keys, its anchor, and sees key `j` exactly when `j <= anchor < ends[j]`.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Bool, Float, Int

from jaxprefix.models.layout import ATTENDED
from jaxprefix.models.products import product, transposed
from jaxprefix.programs.blocks import Span, add_block, block_size, for_blocks, get_block, set_block

__all__ = ["KeysValues", "Reach", "attend", "attend_with_normaliser"]

_TILE = 256, 128  # Queries and keys.
_SHORT_TILE = 32, 32  # For short sequences, of which a large tile would hold mostly unrelated ones.

KeysValues = tuple[Float[Array, "G K d"], Float[Array, "G K d"]]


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
        starts, last_ends = jnp.arange(0, len(ends), size), ends.reshape(-1, size).max(axis=1)
        reached = _sees(anchors, starts, last_ends)
        needed = reached.reshape(-1, queries, len(starts)).any(axis=1)
        return cls(anchors, ends, jnp.argsort(~needed, axis=1), needed.sum(axis=1))

    @property
    def tile(self) -> tuple[int, int]:
        """The queries and the keys in a tile."""
        return len(self.anchors) // self.tiles.shape[0], len(self.ends) // self.tiles.shape[1]

    def mask(self) -> Bool[Array, "T K"]:
        return _sees(self.anchors, jnp.arange(len(self.ends)), self.ends)


def _sees(anchors: Int[Array, " q"], starts: Int[Array, " k"], ends: Int[Array, " k"]) -> Bool[Array, "q k"]:
    return (starts[None] <= anchors[:, None]) & (anchors[:, None] < ends[None])


def _by_group(x: Float[Array, "q H d"], groups: int) -> Float[Array, "G heads_q d"]:
    """Put the heads that read one key head into one matrix."""
    return x.swapaxes(0, 1).reshape(groups, -1, x.shape[-1])


def _by_token(x: Float[Array, "G heads_q d"], queries: int) -> Float[Array, "q H d"]:
    return x.reshape(-1, queries, x.shape[-1]).swapaxes(0, 1)


def _tile(q: Array, source: KeysValues, reach: Reach, block: Array, visit: Array, bf16: bool) -> tuple[Array, ...]:
    """The index, keys, values and masked scores of the `visit`th key block that query block `block` needs."""
    queries, size = reach.tile
    tile = reach.tiles[block, visit]
    k, v = get_block(source, tile, size, axis=1)
    sees = _sees(
        get_block(reach.anchors, block, queries), tile * size + jnp.arange(size), get_block(reach.ends, tile, size)
    )
    scores = product(q, k, bf16, transpose_b=True)
    return tile, k, v, jnp.where(jnp.tile(sees, (1, q.shape[1] // queries, 1)), scores, -jnp.inf)


def attend_with_normaliser(
    q: Float[Array, "T H d"], sources: Sequence[KeysValues], reaches: Sequence[Reach], span: Span, bf16: bool
) -> tuple[Float[Array, "T H d"], Float[Array, "T H 1"]]:
    """Attend from the queries of `span` to all `sources` under one softmax, and give its log normaliser too."""
    size, groups = reaches[0].tile[0], len(sources[0][0])

    def attend_block(block: Array, results: tuple[Array, Array]) -> tuple[Array, Array]:
        queries = _by_group(get_block(q, block, size), groups) * q.shape[-1] ** -0.5

        def absorb(source: KeysValues, reach: Reach, visit: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
            old_peak, total, output = state
            _, _, v, scores = _tile(queries, source, reach, block, visit, bf16)
            peak = jnp.maximum(old_peak, scores.max(axis=-1, keepdims=True))
            weights, decay = jnp.exp(scores - peak), jnp.exp(old_peak - peak)
            total = decay * total + weights.sum(axis=-1, keepdims=True)
            return peak, total, decay * output + product(weights, v, bf16)

        column = jnp.zeros_like(queries[..., :1])
        state = column + jnp.finfo(q.dtype).min, column, jnp.zeros_like(queries)
        for source, reach in zip(sources, reaches, strict=True):
            state = lax.fori_loop(0, reach.counts[block], functools.partial(absorb, source, reach), state)
        peak, total, output = state
        total = jnp.maximum(total, 1)  # Less only for padding, which sees no key.
        return set_block(results, block, (_by_token(output / total, size), _by_token(peak + jnp.log(total), size)))

    return for_blocks(span, size, attend_block, (jnp.zeros_like(q), jnp.zeros_like(q[..., :1])))


@functools.partial(jax.custom_vjp, nondiff_argnums=(4,))
def attend(
    q: Float[Array, "T H d"], sources: list[KeysValues], reaches: list[Reach], span: Span, bf16: bool
) -> Float[Array, "T H d"]:
    """Attend from the queries of `span` to all `sources`. The backward pass recomputes each tile's scores."""
    return attend_with_normaliser(q, sources, reaches, span, bf16)[0]


def _attend_forward(*inputs: Any) -> tuple[Array, tuple]:
    output, normaliser = (checkpoint_name(x, ATTENDED) for x in attend_with_normaliser(*inputs))
    return output, (*inputs[:-1], output, normaliser)


def _attend_backward(bf16: bool, saved: tuple, d_output: Float[Array, "T H d"]) -> tuple:
    q, sources, reaches, span, output, normaliser = saved
    size, groups, scale = reaches[0].tile[0], len(sources[0][0]), q.shape[-1] ** -0.5

    def pull_block(block: Array, sums: tuple[Array, list[KeysValues]]) -> tuple[Array, list[KeysValues]]:
        queries, out, d_out, log_total = (
            _by_group(x, groups) for x in get_block((q, output, d_output, normaliser), block, size)
        )
        queries, baseline = queries * scale, (out * d_out).sum(axis=-1, keepdims=True)
        # The sources' gradients are summed transposed, so that these two are turned once, and not each tile's scores.
        queries_t, d_out_t = transposed(queries, bf16), transposed(d_out, bf16)

        def pull_tile(source: KeysValues, reach: Reach, visit: Array, state: tuple) -> tuple:
            d_queries, d_source = state
            tile, k, v, scores = _tile(queries, source, reach, block, visit, bf16)
            weights = jnp.exp(scores - log_total)
            d_scores = weights * (product(d_out, v, bf16, transpose_b=True) - baseline)
            d_tile = product(queries_t, d_scores, bf16), product(d_out_t, weights, bf16)
            return d_queries + product(d_scores, k, bf16), add_block(d_source, tile, d_tile, axis=2)

        d_queries, d_sources = jnp.zeros_like(queries), []
        for source, reach, d_source in zip(sources, reaches, sums[1], strict=True):
            pull = functools.partial(pull_tile, source, reach)
            d_queries, d_source = lax.fori_loop(0, reach.counts[block], pull, (d_queries, d_source))
            d_sources.append(d_source)
        return set_block(sums[0], block, _by_token(d_queries * scale, size)), d_sources

    zeros = jnp.zeros_like(q), jax.tree.map(lambda x: jnp.zeros_like(x.mT), sources)
    d_q, d_sources = for_blocks(span, size, pull_block, zeros)
    return d_q, jax.tree.map(jnp.matrix_transpose, d_sources), None, None


attend.defvjp(_attend_forward, _attend_backward)
