"""The parts that all forms of attention share: one visibility rule, one score function and one running softmax.

Dense rows (`attend_causally`), packed trees (`tree_attention`) and the prefix cache (`cached_attention`) differ only in
where their keys lie, and in how a query is told which of them it sees.

In shapes, `H` is the number of query heads, `G` the number of key and value heads, and `d` the width of a head.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Shaped

from jaxprefix.kernels.caps import soft_capped
from jaxprefix.kernels.products import Arithmetic, product

__all__ = [
    "ATTENDED",
    "Attended",
    "AttentionSpec",
    "KeysValues",
    "Softmax",
    "attend_causally",
    "by_group",
    "by_token",
    "is_within",
    "scaled",
    "scores",
    "sees",
    "with_sinks",
]

ATTENDED = "attended"  # The `checkpoint_name` of attention's output.

KeysValues = tuple[Shaped[Array, "G K d"], Shaped[Array, "G K d"]]


class AttentionSpec(struct.PyTreeNode):
    """How one layer attends, in every layout.

    Attributes:
        soft_cap: If it is set, a score `s` becomes `soft_cap * tanh(s / soft_cap)`.
        window: If it is set, a query sees only this many of its nearest ancestors, of which the first is itself. It is
            array data, so that one scan can run layers whose windows differ.
        sinks: If they are set, each query's softmax has one more entry, with this logit and a value of zero.
    """

    arithmetic: Arithmetic = struct.field(pytree_node=False)
    soft_cap: float | None = struct.field(pytree_node=False, default=None)
    window: Int[Array, ""] | None = None
    sinks: Float[Array, "*tokens H"] | None = None


class Attended(NamedTuple):
    """Attention's output, and the logarithm of its softmax's denominator."""

    output: Float[Array, "*tokens H d"]
    normaliser: Float[Array, "*tokens H 1"]


def sees(anchors: Int[Array, " q"], starts: Int[Array, " k"], ends: Int[Array, " k"]) -> Bool[Array, "q k"]:
    """Tell which keys each query sees.

    In depth-first order, a key and its descendants fill the slots from `starts` up to `ends`. A query's anchor is its
    deepest ancestor among the keys, and the query sees every key whose interval holds that anchor.
    """
    return (starts[None] <= anchors[:, None]) & (anchors[:, None] < ends[None])


def is_within(
    window: Int[Array, ""] | None, query_positions: Int[Array, " q"], key_positions: Int[Array, " k"]
) -> Bool[Array, "q k"] | bool:
    """Tell which keys are near enough to each query. Positions are counted along the path, and never in slots."""
    if window is None:
        return True
    return query_positions[:, None] - key_positions[None] < window


def with_sinks(attended: Attended, sinks: Float[Array, "*tokens H"] | None) -> Float[Array, "*tokens H d"]:
    """Give attention's output. A sink only adds to the softmax's denominator, so it scales the output down."""
    if sinks is None:
        return attended.output
    return attended.output * jax.nn.sigmoid(attended.normaliser - sinks[..., None])


def scaled(q: Float[Array, "... d"]) -> Float[Array, "... d"]:
    """Divide queries by the square root of their width, as `scores` expects them."""
    return q * q.shape[-1] ** -0.5


def by_group(x: Float[Array, "*batch q H d"], groups: int) -> Float[Array, "*batch G heads_q d"]:
    """Put all the query heads that read the same key head into one matrix."""
    return x.swapaxes(-3, -2).reshape(*x.shape[:-3], groups, -1, x.shape[-1])


def by_token(x: Float[Array, "*batch G heads_q d"], queries: int) -> Float[Array, "*batch q H d"]:
    """Undo `by_group`."""
    return x.reshape(*x.shape[:-3], -1, queries, x.shape[-1]).swapaxes(-3, -2)


def scores(
    queries: Float[Array, "*batch G heads_q d"],
    keys: Shaped[Array, "*batch G k d"],
    visible: Bool[Array, "q k"],
    spec: AttentionSpec,
) -> Float[Array, "*batch G heads_q k"]:
    """Compute the attention logits of `scaled` queries. A key that a query does not see gets minus infinity."""
    logits = soft_capped(product(queries, keys, spec.arithmetic, transpose_b=True), spec.soft_cap)
    heads_per_group = queries.shape[-2] // len(visible)
    for_each_head = jnp.tile(visible, (heads_per_group, 1))
    return jnp.where(jnp.broadcast_to(for_each_head, logits.shape), logits, -jnp.inf)


class Softmax(NamedTuple):
    """A softmax-weighted sum of values that takes its keys a tile at a time (Milakov and Gimelshein, 2018).

    Attributes:
        peak: The greatest score so far.
        total: The sum of `exp(score - peak)` over the keys so far.
        weighted: The sum of `exp(score - peak) * value` over the keys so far.
    """

    peak: Float[Array, "*batch G heads_q 1"]
    total: Float[Array, "*batch G heads_q 1"]
    weighted: Float[Array, "*batch G heads_q d"]

    @classmethod
    def empty(cls, queries: Float[Array, "*batch G heads_q d"]) -> Self:
        """Start with no keys. The peak is finite, so that a tile in which a query sees nothing gives no NaN."""
        zeros = jnp.zeros_like(queries[..., :1])
        return cls(zeros + jnp.finfo(queries.dtype).min, zeros, jnp.zeros_like(queries))

    def absorb(
        self, logits: Float[Array, "*batch G heads_q k"], values: Shaped[Array, "*batch G k d"], arithmetic: Arithmetic
    ) -> Self:
        """Add one tile of keys, and rescale the earlier sums to the new peak."""
        peak = lax.stop_gradient(jnp.maximum(self.peak, logits.max(axis=-1, keepdims=True)))
        weights = jnp.exp(logits - peak)
        decay = jnp.exp(self.peak - peak)
        total = decay * self.total + weights.sum(axis=-1, keepdims=True)
        weighted = decay * self.weighted + product(weights, values, arithmetic)
        return type(self)(peak, total, weighted)

    def result(self, queries: int) -> Attended:
        """Normalise the sums, and arrange them by token. `queries` is the number of tokens."""
        total = jnp.where(self.total == 0, 1, self.total)  # Padding sees no key.
        output = by_token(self.weighted / total, queries)
        normaliser = by_token(self.peak + jnp.log(total), queries)
        return Attended(output, normaliser)


def attend_causally(
    q: Float[Array, "B S H d"], k: Float[Array, "B S G d"], v: Float[Array, "B S G d"], spec: AttentionSpec
) -> Float[Array, "B S H d"]:
    """Attend causally within each dense row. The entire row is one tile, and autodiff takes the gradient."""
    length = q.shape[1]
    queries = scaled(by_group(q, k.shape[2]))
    positions = jnp.arange(length)
    visible = jnp.tri(length, dtype=bool) & is_within(spec.window, positions, positions)
    logits = scores(queries, k.swapaxes(1, 2), visible, spec)
    softmax = Softmax.empty(queries).absorb(logits, v.swapaxes(1, 2), spec.arithmetic)
    return with_sinks(softmax.result(length), spec.sinks)
