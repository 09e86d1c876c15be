"""Attention from new tokens to keys and values that lie anywhere in a pool of slots. It has no gradient.

The new tokens come in groups. A group has one table of all its tokens' ancestors, so a prefix that they share is read
once for all of them. In an accelerator's decoding step, what only one token sees is left out of that table, and is read
where it lies.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Shaped

from jaxprefix.kernels import fused
from jaxprefix.kernels.attention import Attended, KeysValues, Softmax, by_group, scaled, scores, sees
from jaxprefix.kernels.blocks import block_size, for_blocks, get_block
from jaxprefix.kernels.products import Arithmetic, narrowed
from jaxprefix.kernels.slots import take_visit

__all__ = ["TILE", "Tables", "attend"]

TILE = 256  # Keys.

Stored = tuple[Shaped[Array, "visits G slots d"], Shaped[Array, "visits G slots d"]]


class Tables(NamedTuple):
    """What the `M` tokens of each group see. They are in depth-first order, and numbered within their group.

    Attributes:
        slots: Where the group's ancestors are stored. Only the first `sizes` entries are used.
        starts, ends: The interval of the group's tokens that descend from each of those ancestors.
        own_ends: For each of the group's tokens, where the interval of its own descendants ends.
        private: For each of the group's tokens, where its further ancestors are stored, and then -1.
    """

    slots: Int[Array, "groups W"]
    starts: Int[Array, "groups W"]
    ends: Int[Array, "groups W"]
    sizes: Int[Array, " groups"]
    own_ends: Int[Array, "groups M"]
    private: Int[Array, "groups M length"] | None = None


def attend(
    q: Float[Array, "T H d"],
    k: Float[Array, "T G d"],
    v: Float[Array, "T G d"],
    stored: Stored,
    visit: Int[Array, ""],
    tables: Tables,
    arithmetic: Arithmetic,
) -> Attended:
    """Attend to the new tokens' own keys, and to those that one `visit` to a layer has `stored`.

    The normaliser is NaN if a fused kernel was used.
    """
    attend_group: Callable[..., Attended] = functools.partial(_attend_group, stored, visit, arithmetic)
    if len(tables.sizes) == 1:
        return attend_group(q, k, v, jax.tree.map(lambda x: x[0], tables))
    grouped: list[Any] = [x.reshape(*tables.own_ends.shape, *x.shape[1:]) for x in (q, k, v)]
    if arithmetic.platform.is_cpu:
        attended = lax.map(lambda group: attend_group(*group), [*grouped, tables])
    else:
        attended = jax.vmap(attend_group)(*grouped, tables)
    return jax.tree.map(lambda x: x.reshape(len(q), *x.shape[2:]), attended)


def _attend_group(
    stored: Stored, visit: Array, arithmetic: Arithmetic, q: Array, k: Array, v: Array, table: Tables
) -> Attended:
    tokens = jnp.arange(len(q))
    own = k.swapaxes(0, 1), v.swapaxes(0, 1)
    sees_own = sees(tokens, tokens, table.own_ends)
    # A CPU visits only the tiles that are used. An accelerator takes the whole table, and so needs no loop.
    size = block_size(len(table.slots), TILE) if arithmetic.platform.is_cpu else len(table.slots)

    def tile(index: Array | int) -> tuple[KeysValues, Bool[Array, "M size"]]:
        slots, starts, ends = get_block((table.slots, table.starts, table.ends), index, size)
        is_used = index * size + jnp.arange(size) < table.sizes
        source = take_visit(stored[0], visit, slots), take_visit(stored[1], visit, slots)
        return source, sees(tokens, starts, jnp.where(is_used, ends, 0))

    kernel = fused.kernel_for(arithmetic, q.shape[-1], [len(q), size])
    if kernel and table.private is None:
        ancestors, sees_ancestors = tile(0)
        output = fused.attend(kernel, q, [own, ancestors], [sees_own, sees_ancestors])
        return Attended(output, jnp.full_like(q[..., :1], jnp.nan))

    queries = scaled(by_group(q, k.shape[1]))

    def absorb(softmax: Softmax, source: KeysValues, visible: Array) -> Softmax:
        keys, values = source
        return softmax.absorb(scores(queries, keys, visible, arithmetic), values, arithmetic)

    if table.private is None:
        softmax = absorb(Softmax.empty(queries), own, sees_own)
    else:
        by_token = jax.vmap(functools.partial(_attend_privately, stored, visit, arithmetic))(q, k, v, table.private)
        softmax = jax.tree.map(lambda x: by_group(x.reshape(*q.shape[:2], -1), k.shape[1]), by_token)
    if arithmetic.platform.is_cpu:
        softmax = for_blocks((0, table.sizes), size, lambda index, softmax: absorb(softmax, *tile(index)), softmax)
    else:
        softmax = absorb(softmax, *tile(0))
    return softmax.result(len(q))


def _attend_privately(
    stored: Stored, visit: Array, arithmetic: Arithmetic, q: Array, k: Array, v: Array, slots: Int[Array, " length"]
) -> Softmax:
    """Attend from one token to itself, and to the ancestors that it shares with no other."""
    arithmetic = dataclasses.replace(arithmetic, elementwise=True)
    queries = scaled(by_group(q[None], len(k)))
    keys, values = (take_visit(x, visit, jnp.maximum(slots, 0)) for x in stored)
    softmax = Softmax.empty(queries).absorb(scores(queries, keys, slots[None] >= 0, arithmetic), values, arithmetic)
    own_key, own_value = (narrowed(x[:, None], arithmetic) for x in (k, v))
    return softmax.absorb(scores(queries, own_key, jnp.ones((1, 1), bool), arithmetic), own_value, arithmetic)
