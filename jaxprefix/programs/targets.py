"""Between the rows' positions and the targets of a plan's microbatches, each of which may serve many positions."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxprefix.compiling import compiled
from jaxprefix.kernels.readout import Readout
from jaxprefix.sharding import constrain

__all__ = ["from_targets", "to_targets"]


@compiled(static=["leading", "gated"])
def from_targets(readouts: list[Readout], results: Int[Array, "B S"], leading: tuple[int, ...], gated: bool) -> Readout:
    """Hand each position its target's readout. The index -1 of an unscored position finds the 0 put last."""

    def gather(*parts: Float[Array, "Z _"]) -> Array:
        return jnp.concatenate(parts, axis=1)[:, results].reshape(*leading, *results.shape)

    return constrain(jax.tree.map(gather, *readouts, _zeros(leading, 1, gated)))


@compiled()
def to_targets(cotangent: Readout, results: Int[Array, "B S"], targets: list[Int[Array, " T"]]) -> list[Readout]:
    """The transpose of `from_targets`: sum the cotangents of the positions that share a target."""
    leading = cotangent.logprobs.shape[:-2]
    gated = cotangent.exit_distribution is not None
    readouts = [_zeros(leading, len(part), gated) for part in targets]
    _, pullback = jax.vjp(lambda readouts: from_targets(readouts, results, leading, gated), readouts)
    return pullback(jax.tree.map(lambda x: x.astype(jnp.float32), cotangent))[0]


def _zeros(leading: tuple[int, ...], targets: int, gated: bool) -> Readout:
    zeros = jnp.zeros((math.prod(leading), targets))
    return Readout(zeros, zeros, zeros, zeros if gated else None)
