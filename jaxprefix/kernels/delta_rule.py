"""The gated delta rule (Yang et al., 2024): the parts that dense rows, packed trees and the prefix cache share.

Each head has a *state* `S`, a matrix from keys to values. A token decays it, corrects it, and reads it:

    S ← exp(g) S;    u = β (v - Sᵀk);    S ← S + k uᵀ;    output = Sᵀq

So the state after a token is the sum of `k uᵀ` over its ancestors, each decayed along the path since. A token's *write*
is its `k`, its correction `u` and its `g`. Writes are what is kept for later tokens: they are far smaller than a state,
and any token's state follows from those on its path. The corrections of a *chunk* of consecutive tokens follow from the
state before the chunk by one triangular solve. Everything is computed in float32.

In shapes, `G` key heads serve `H` value heads, `k` and `v` are their widths, and there are `N` chunks of `C` tokens.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Shaped

from jaxprefix.kernels.blocks import capacity_for

__all__ = [
    "CHUNK",
    "DeltaInputs",
    "Solved",
    "Writes",
    "by_chunk",
    "decays_between",
    "for_each_value_head",
    "from_chunks",
    "path_sums",
    "recur_causally",
]

CHUNK = 64  # Tokens.


class DeltaInputs(NamedTuple):
    """What each token brings to the rule. `rates` is β, and `log_decays` is g."""

    queries: Float[Array, "*tokens G k"]
    keys: Float[Array, "*tokens G k"]
    values: Float[Array, "*tokens H v"]
    rates: Float[Array, "*tokens H"]
    log_decays: Float[Array, "*tokens H"]


class Writes(NamedTuple):
    """What each token adds to the state, laid out as attention's keys and values are."""

    keys: Shaped[Array, "*visits G T k"]
    corrections: Shaped[Array, "*visits H T v"]
    log_decays: Shaped[Array, "*visits H T 1"]

    @classmethod
    def of(cls, inputs: DeltaInputs, corrections: Float[Array, "T H v"]) -> Self:
        return cls(inputs.keys.swapaxes(0, 1), corrections.swapaxes(0, 1), inputs.log_decays.T[..., None])


def for_each_value_head(x: Float[Array, "... G C _"], heads: int) -> Float[Array, "... H C _"]:
    """Repeat each key head for the consecutive value heads that it serves."""
    return x.repeat(heads // x.shape[-3], axis=-3)


def by_chunk(x: Float[Array, "T H ..."], size: int) -> Float[Array, "N H C ..."]:
    """Cut tokens into chunks of `size`."""
    return x.reshape(-1, size, *x.shape[1:]).swapaxes(1, 2)


def from_chunks(x: Float[Array, "N H C ..."]) -> Float[Array, "T H ..."]:
    """Undo `by_chunk`."""
    return x.swapaxes(1, 2).reshape(-1, x.shape[1], *x.shape[3:])


def path_sums(log_decays: Float[Array, "N H C"], visible: Bool[Array, "#N C C"]) -> Float[Array, "N H C"]:
    """Sum over each token and its ancestors in its chunk. Sums over whole paths would be too large to subtract."""
    return jnp.where(visible[:, None], log_decays[:, :, None], 0).sum(axis=-1)


def decays_between(
    later: Float[Array, "*batch H q"], earlier: Float[Array, "*batch H C"], visible: Bool[Array, "*#batch q C"]
) -> Float[Array, "*batch H q C"]:
    """Give the decay from each ancestor to each token, from their `path_sums`, and 0 for any other pair."""
    differences = later[..., None] - earlier[..., None, :]
    return jnp.exp(jnp.where(visible[..., None, :, :], differences, -jnp.inf))


class Solved(NamedTuple):
    """All that can be computed of a chunk without the state before it.

    If `r_k` and `r_q` are what each token's key and query read of that state, decayed as far as the token, then

        corrections = mixing @ (values - r_k);    outputs = r_q + scores @ corrections

    Attributes:
        sums: The `path_sums` of the tokens' log-decays.
    """

    queries: Float[Array, "N H C k"]
    keys: Float[Array, "N H C k"]
    values: Float[Array, "N H C v"]
    sums: Float[Array, "N H C"]
    mixing: Float[Array, "N H C C"]
    scores: Float[Array, "N H C C"]

    @classmethod
    def of(cls, inputs: DeltaInputs, visible: Bool[Array, "#N C C"]) -> Self:
        """Solve each chunk of `inputs`. A token sees itself and its ancestors, which come before it."""
        size = visible.shape[-1]
        queries, keys, values, rates, log_decays = (by_chunk(x, size) for x in inputs)
        heads = values.shape[1]
        sums = path_sums(log_decays, visible)
        decays = decays_between(sums, sums, visible)
        overlaps = for_each_value_head(keys @ keys.mT, heads) * decays
        scores = for_each_value_head(queries @ keys.mT, heads) * decays

        # Each correction is β (v - r_k), less β times what the key reads of its ancestors' corrections.
        mixing = _unit_inverse(jnp.tril(rates[..., None] * overlaps, -1)) * rates[..., None, :]
        return cls(for_each_value_head(queries, heads), for_each_value_head(keys, heads), values, sums, mixing, scores)


@jax.custom_jvp
def _unit_inverse(lower: Float[Array, "N H C C"]) -> Float[Array, "N H C C"]:
    """Invert `I + lower`, where `lower` is strictly lower triangular and `C` is a power of two.

    On a CPU with few cores, two batched calls of `solve_triangular` can wait for each other's threads forever.
    """
    return _inverse_by_halves(lower)


@_unit_inverse.defjvp
def _unit_inverse_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    inverse = _unit_inverse(*primals)
    return inverse, -inverse @ tangents[0] @ inverse


def _inverse_by_halves(lower: Float[Array, "N H C C"]) -> Float[Array, "N H C C"]:
    half = lower.shape[-1] // 2
    if not half:
        return jnp.ones_like(lower)
    on_diagonal = jnp.concatenate([lower[..., :half, :half], lower[..., half:, half:]])
    first, second = jnp.split(_inverse_by_halves(on_diagonal), 2)
    corner = -second @ lower[..., half:, :half] @ first
    return jnp.block([[first, jnp.zeros_like(corner)], [corner, second]])


def recur_causally(inputs: DeltaInputs) -> Float[Array, "B S H v"]:
    """Run the rule along each dense row, carrying the state from chunk to chunk. Autodiff takes the gradient."""
    length = inputs.values.shape[1]
    capacity = capacity_for(length, CHUNK)

    def padded(x: Array) -> Array:
        return jnp.pad(x, [(0, 0), (0, capacity - length)] + [(0, 0)] * (x.ndim - 2))

    return jax.vmap(_recur_in_row)(jax.tree.map(padded, inputs))[:, :length]


def _recur_in_row(inputs: DeltaInputs) -> Float[Array, "S H v"]:
    size = min(len(inputs.values), CHUNK)
    chunks = Solved.of(inputs, jnp.tri(size, dtype=bool)[None])

    def advance(state: Float[Array, "H k v"], chunk: Solved) -> tuple[Array, Float[Array, "H C v"]]:
        since_start = jnp.exp(chunk.sums)[..., None]
        until_end = jnp.exp(chunk.sums[:, -1:] - chunk.sums)[..., None]
        corrections = chunk.mixing @ (chunk.values - since_start * (chunk.keys @ state))
        outputs = since_start * (chunk.queries @ state) + chunk.scores @ corrections
        return since_start[:, -1:] * state + (until_end * chunk.keys).mT @ corrections, outputs

    empty = jnp.zeros((inputs.values.shape[1], inputs.keys.shape[-1], inputs.values.shape[-1]))
    _, outputs = lax.scan(advance, empty, chunks)
    return from_chunks(outputs)
