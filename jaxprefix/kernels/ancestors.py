"""Find the nearest ancestors of tokens that are packed in depth-first order, as a short convolution needs them.

A *tap* is what a convolution reads of one earlier token. In a tree that token is an ancestor, and seldom a neighbour.
`ends`, anchors and sources are those of `tree_attention`.
"""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

__all__ = ["parents_of", "rows_at", "shifted_taps", "tree_taps"]


def parents_of(ends: Int[Array, " K"]) -> Int[Array, " K"]:
    """Find each token's parent within its buffer. A root, and a slot that holds no token, get -1."""
    slots = jnp.arange(len(ends))
    is_token = ends > slots
    # A token's ancestors are the subtrees that have begun before it and have not ended.
    ending = jnp.bincount(jnp.where(is_token, ends, len(ends)), length=len(ends))
    depths = jnp.where(is_token, slots - jnp.cumsum(ending), 0)

    # A first child follows its parent. Among the tokens of its depth, its siblings follow it.
    is_first_child = depths > jnp.roll(depths, 1)
    by_depth = jnp.argsort(depths, stable=True)
    first_siblings = by_depth[lax.cummax(jnp.where(is_first_child[by_depth], slots, 0))]
    parents = jnp.zeros_like(ends).at[by_depth].set(first_siblings - 1, unique_indices=True)
    return jnp.where(depths > 0, parents, -1)


def rows_at(x: Float[Array, "K C"], slots: Int[Array, " T"]) -> Float[Array, "T C"]:
    """Read the rows `slots` of `x`. The slot -1 gives zeros."""
    return x.at[slots].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def shifted_taps(x: Float[Array, "B S C"], reach: int) -> list[Float[Array, "B S C"]]:
    """Give what stands 1 to `reach` positions before each token of a dense row, with zeros before the row's start."""
    padded = jnp.pad(x, ((0, 0), (reach, 0), (0, 0)))
    return [padded[:, reach - distance : -distance] for distance in range(1, reach + 1)]


def tree_taps(
    sources: Sequence[Float[Array, "_ C"]],
    anchors: Sequence[Int[Array, " T"]],
    parents: Sequence[Int[Array, " _"]],
    reach: int,
) -> list[Float[Array, "T C"]]:
    """Give the rows of each token's ancestors, from its parent to the one `reach` above it, with zeros above a root.

    Args:
        sources: The buffers that hold the ancestors, the root's first. The last one holds the tokens themselves.
        anchors: For each source, each token's deepest ancestor there. In the last source that is the token itself.
        parents: The result of `parents_of` for each source.
    """
    # Each token climbs its path. It stands in the last source in which it still has an ancestor.
    places = jnp.stack(anchors)
    numbers = jnp.arange(len(sources))[:, None]

    def is_standing(places: Array) -> Array:
        return numbers == jnp.where(places >= 0, numbers, -1).max(axis=0, keepdims=True)

    taps = []
    for _ in range(reach):
        above = jnp.stack([own[place] for own, place in zip(parents, places, strict=True)])
        places = jnp.where(is_standing(places), above, places)
        first, *others = map(rows_at, sources, jnp.where(is_standing(places), places, -1))
        taps.append(sum(others, first))
    return taps
