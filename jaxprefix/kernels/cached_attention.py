"""Attention from new tokens to keys and values that lie anywhere in a pool of slots. It has no gradient.

The new tokens come in groups. A group has one table of all its tokens' ancestors, so a prefix that they share is read
once for all of them. In a decoding step on an accelerator, the ancestors that only one token sees are left out of that
table, and are read straight from the pool.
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
from jaxprefix.kernels.attention import (
    Attended,
    AttentionSpec,
    KeysValues,
    Softmax,
    by_group,
    is_within,
    scaled,
    scores,
    sees,
)
from jaxprefix.kernels.blocks import block_size, element, for_blocks, get_block
from jaxprefix.kernels.products import narrowed
from jaxprefix.kernels.slots import take_visit

__all__ = ["TILE", "Tables", "attend"]

TILE = 256  # The number of keys that a CPU reads at a time.

Stored = tuple[Shaped[Array, "visits G slots d"], Shaped[Array, "visits G slots d"]]


class Tables(NamedTuple):
    """Which keys the `M` new tokens of each group see. The tokens are in depth-first order, numbered within the group.

    Attributes:
        slots: Where the group's ancestors are stored.
        starts, ends: The interval of the group's tokens that descend from each of those ancestors.
        positions: The position of each of those ancestors in its row.
        sizes: How many entries of `slots` each group uses.
        own_ends: For each of the group's tokens, where the interval of its own descendants ends.
        own_positions: The position of each of the group's tokens in its row.
        private: For each of the group's tokens, the slots of its ancestors that are not in `slots`, from the root down
            and padded with -1.
    """

    slots: Int[Array, "groups W"]
    starts: Int[Array, "groups W"]
    ends: Int[Array, "groups W"]
    positions: Int[Array, "groups W"]
    sizes: Int[Array, " groups"]
    own_ends: Int[Array, "groups M"]
    own_positions: Int[Array, "groups M"]
    private: Int[Array, "groups M length"] | None = None


def attend(
    q: Float[Array, "T H d"],
    k: Float[Array, "T G d"],
    v: Float[Array, "T G d"],
    stored: Stored,
    visit: Int[Array, ""],
    tables: Tables,
    spec: AttentionSpec,
) -> Attended:
    """Attend to the new tokens' own keys, and to the `stored` keys of one `visit` to a layer.

    The sinks are left to the caller. The normaliser is NaN if a fused kernel was used.
    """
    attend_group: Callable[..., Attended] = functools.partial(_attend_group, stored, visit, spec)
    if len(tables.sizes) == 1:
        return attend_group(q, k, v, element(tables, 0))
    grouped: list[Any] = [x.reshape(*tables.own_ends.shape, *x.shape[1:]) for x in (q, k, v)]
    if spec.arithmetic.platform.is_cpu:
        attended = lax.map(lambda group: attend_group(*group), [*grouped, tables])
    else:
        attended = jax.vmap(attend_group)(*grouped, tables)
    return jax.tree.map(lambda x: x.reshape(len(q), *x.shape[2:]), attended)


def _attend_group(
    stored: Stored, visit: Array, spec: AttentionSpec, q: Array, k: Array, v: Array, table: Tables
) -> Attended:
    arithmetic = spec.arithmetic
    stored_keys, stored_values = stored
    tokens = jnp.arange(len(q))
    own = (k.swapaxes(0, 1), v.swapaxes(0, 1))
    sees_own = sees(tokens, tokens, table.own_ends) & is_within(spec.window, table.own_positions, table.own_positions)
    # A CPU visits only the tiles that are used. An accelerator takes the whole table, and so needs no loop.
    size = block_size(len(table.slots), TILE) if arithmetic.platform.is_cpu else len(table.slots)

    def gathered(index: Array | int) -> KeysValues:
        """Gather one tile of the ancestors' keys and values."""
        slots = get_block(table.slots, index, size)
        return take_visit(stored_keys, visit, slots), take_visit(stored_values, visit, slots)

    def sees_tile(index: Array | int) -> Bool[Array, "M size"]:
        starts, ends, positions = get_block((table.starts, table.ends, table.positions), index, size)
        is_used = index * size + jnp.arange(size) < table.sizes
        is_ancestor = sees(tokens, starts, jnp.where(is_used, ends, 0))
        return is_ancestor & is_within(spec.window, table.own_positions, positions)

    kernel = fused.kernel_for(spec, q.shape[-1], [len(q), size])
    if kernel and table.private is None:
        output = fused.attend(kernel, q, [own, gathered(0)], [sees_own, sees_tile(0)])
        return Attended(output, jnp.full_like(q[..., :1], jnp.nan))

    queries = scaled(by_group(q, k.shape[1]))

    def absorb(softmax: Softmax, source: KeysValues, visible: Array) -> Softmax:
        keys, values = source
        return softmax.absorb(scores(queries, keys, visible, spec), values, arithmetic)

    def absorb_tile(index: Array | int, softmax: Softmax) -> Softmax:
        return absorb(softmax, gathered(index), sees_tile(index))

    def absorb_tile_if_seen(index: Array, softmax: Softmax) -> Softmax:
        return lax.cond(sees_tile(index).any(), absorb_tile, lambda _, softmax: softmax, index, softmax)

    if table.private is None:
        softmax = absorb(Softmax.empty(queries), own, sees_own)
    else:
        attend_one_token = functools.partial(_attend_privately, stored, visit, spec)
        by_token = jax.vmap(attend_one_token)(q, k, v, table.private)
        # The shared ancestors are then added to the same softmax, for all of the group's tokens at once.
        softmax = jax.tree.map(lambda x: by_group(x.reshape(*q.shape[:2], -1), k.shape[1]), by_token)
    if arithmetic.platform.is_cpu:
        body = absorb_tile if spec.window is None else absorb_tile_if_seen
        softmax = for_blocks((0, table.sizes), size, body, softmax)
    else:
        softmax = absorb_tile(0, softmax)
    return softmax.result(len(q))


def _attend_privately(
    stored: Stored, visit: Array, spec: AttentionSpec, q: Array, k: Array, v: Array, slots: Int[Array, " length"]
) -> Softmax:
    """Attend from one token to itself, and to the ancestors that it shares with no other token."""
    arithmetic = dataclasses.replace(spec.arithmetic, elementwise=True)
    spec = spec.replace(arithmetic=arithmetic)
    queries = scaled(by_group(q[None], len(k)))
    stored_keys, stored_values = stored
    keys = take_visit(stored_keys, visit, jnp.maximum(slots, 0))
    values = take_visit(stored_values, visit, jnp.maximum(slots, 0))
    softmax = Softmax.empty(queries)
    is_used = slots[None] >= 0
    # The token follows the last of these ancestors, so positions can be counted from the first.
    is_near = is_within(spec.window, is_used.sum(axis=1), jnp.arange(len(slots)))
    logits = scores(queries, keys, is_used & is_near, spec)
    softmax = softmax.absorb(logits, values, arithmetic)

    own_key = narrowed(k[:, None], arithmetic)
    own_value = narrowed(v[:, None], arithmetic)
    own_logit = scores(queries, own_key, jnp.ones((1, 1), bool), spec)
    return softmax.absorb(own_logit, own_value, arithmetic)
