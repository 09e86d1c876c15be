"""What every form of attention is made of: one visibility rule, one score function and one running softmax.

Dense rows (`attend_causally`), packed trees (`tree_attention`) and the prefix cache (`cached_attention`) differ only in
where their keys lie, and in how a query is told which of them it sees.
"""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Shaped

from jaxprefix.kernels.products import Arithmetic, product

__all__ = [
    "ATTENDED",
    "Attended",
    "KeysValues",
    "Softmax",
    "attend_causally",
    "by_group",
    "by_token",
    "scaled",
    "scores",
    "sees",
]

ATTENDED = "attended"  # The `checkpoint_name` of attention's output.

KeysValues = tuple[Shaped[Array, "G K d"], Shaped[Array, "G K d"]]


class Attended(NamedTuple):
    """Attention's output, and the logarithm of its softmax's denominator."""

    output: Float[Array, "*tokens H d"]
    normaliser: Float[Array, "*tokens H 1"]


def sees(anchors: Int[Array, " q"], starts: Int[Array, " k"], ends: Int[Array, " k"]) -> Bool[Array, "q k"]:
    """In depth-first order a key's descendants are one interval. A query sees the keys whose interval holds it."""
    return (starts[None] <= anchors[:, None]) & (anchors[:, None] < ends[None])


def scaled(q: Float[Array, "... d"]) -> Float[Array, "... d"]:
    """Divide queries by the square root of their width, as `scores` expects them."""
    return q * q.shape[-1] ** -0.5


def by_group(x: Float[Array, "*batch q H d"], groups: int) -> Float[Array, "*batch G heads_q d"]:
    """Put the query heads that read one key head into one matrix."""
    return x.swapaxes(-3, -2).reshape(*x.shape[:-3], groups, -1, x.shape[-1])


def by_token(x: Float[Array, "*batch G heads_q d"], queries: int) -> Float[Array, "*batch q H d"]:
    """Undo `by_group`."""
    return x.reshape(*x.shape[:-3], -1, queries, x.shape[-1]).swapaxes(-3, -2)


def scores(
    queries: Float[Array, "*batch G heads_q d"],
    keys: Shaped[Array, "*batch G k d"],
    visible: Bool[Array, "q k"],
    arithmetic: Arithmetic,
) -> Float[Array, "*batch G heads_q k"]:
    """The attention logits of `scaled` queries, which are minus infinity for the keys that a query does not see."""
    logits = product(queries, keys, arithmetic, transpose_b=True)
    for_each_head = jnp.tile(visible, (queries.shape[-2] // len(visible), 1))
    return jnp.where(jnp.broadcast_to(for_each_head, logits.shape), logits, -jnp.inf)


class Softmax(NamedTuple):
    """A softmax-weighted sum of values that takes its keys a tile at a time (Milakov and Gimelshein, 2018).

    Attributes:
        peak: The greatest score so far. `total` and `weighted` are sums of `exp(score - peak)`.
    """

    peak: Float[Array, "*batch G heads_q 1"]
    total: Float[Array, "*batch G heads_q 1"]
    weighted: Float[Array, "*batch G heads_q d"]

    @classmethod
    def empty(cls, queries: Float[Array, "*batch G heads_q d"]) -> Self:
        zeros = jnp.zeros_like(queries[..., :1])
        return cls(zeros + jnp.finfo(queries.dtype).min, zeros, jnp.zeros_like(queries))

    def absorb(
        self, logits: Float[Array, "*batch G heads_q k"], values: Shaped[Array, "*batch G k d"], arithmetic: Arithmetic
    ) -> Self:
        peak = lax.stop_gradient(jnp.maximum(self.peak, logits.max(axis=-1, keepdims=True)))
        weights = jnp.exp(logits - peak)
        decay = jnp.exp(self.peak - peak)
        total = decay * self.total + weights.sum(axis=-1, keepdims=True)
        return type(self)(peak, total, decay * self.weighted + product(weights, values, arithmetic))

    def result(self, queries: int) -> Attended:
        total = jnp.where(self.total == 0, 1, self.total)  # Padding sees no key.
        return Attended(by_token(self.weighted / total, queries), by_token(self.peak + jnp.log(total), queries))


def attend_causally(
    q: Float[Array, "B S H d"], k: Float[Array, "B S G d"], v: Float[Array, "B S G d"], arithmetic: Arithmetic
) -> Float[Array, "B S H d"]:
    """Attend within each of some dense rows. The whole row is one tile, and autodiff takes the gradient."""
    length = q.shape[1]
    queries = scaled(by_group(q, k.shape[2]))
    logits = scores(queries, k.swapaxes(1, 2), jnp.tri(length, dtype=bool), arithmetic)
    return Softmax.empty(queries).absorb(logits, v.swapaxes(1, 2), arithmetic).result(length).output
