"""Non-negative numbers with float32's precision and no practical limit on their range.

Probabilities that are rescaled once a frame underflow on ordinary inputs, and logarithms lose a digit each time they
grow tenfold. A mantissa with an exponent of its own does neither, and adds without `exp` or `log`.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxprefix.automata.indexing import IN_BOUNDS, segment_sum, shift, take

__all__ = ["Wide", "add", "exp", "finite_peak", "where"]

# The exponent of zero. It is finite, so that a difference of two exponents is never NaN.
ZERO_EXPONENT = -1e30
# ln 2 in three parts, the first two so short that their products with an exponent below 2**16 are exact.
_LN2_PARTS = (0.69140625, 0.001739501953125, math.log(2) - 0.69140625 - 0.001739501953125)
_MANTISSA_BITS, _BIAS = 23, 127


class Wide(NamedTuple):
    """The number `mantissa * 2**exponent`; the exponent is a whole number held in a float, exact up to 2**24."""

    mantissa: Float[Array, "..."]
    exponent: Float[Array, "..."]

    def take(self, indices: Int[Array, "..."]) -> "Wide":
        return Wide(take(self.mantissa, indices), take(self.exponent, indices))

    def times(self, other: "Wide") -> "Wide":
        return Wide(self.mantissa * other.mantissa, self.exponent + other.exponent)

    def in_units(self, exponent: Float[Array, "..."]) -> Float[Array, "..."]:
        """This number divided by `2**exponent`, as a plain float; it must be small enough for one."""
        # Adding 2**23 leaves a whole number in a float's low bits, at a fraction of the cost of a conversion.
        biased = _larger(self.exponent - exponent, -_BIAS) + (2**_MANTISSA_BITS + _BIAS)
        power = jax.lax.bitcast_convert_type(biased, jnp.int32) << _MANTISSA_BITS
        return self.mantissa * jax.lax.bitcast_convert_type(power, jnp.float32)

    def share_of(self, total: "Wide") -> Float[Array, "..."]:
        """This number divided by `total`, as a plain float."""
        return self.in_units(total.exponent) / total.mantissa

    def normalized(self) -> "Wide":
        """The same number with its mantissa in [1, 2), which a recursion needs once a step."""
        bits = jax.lax.bitcast_convert_type(self.mantissa, jnp.int32)
        fraction = bits & (2**_MANTISSA_BITS - 1) | _BIAS << _MANTISSA_BITS
        carried = ((bits >> _MANTISSA_BITS) - _BIAS).astype(jnp.float32)
        return Wide(jax.lax.bitcast_convert_type(fraction, jnp.float32), self.exponent + carried)

    def shifted(self, by: int) -> "Wide":
        """This vector moved `by` places up, with zeros moved in."""
        return Wide(shift(self.mantissa, by, 1.0), shift(self.exponent, by, ZERO_EXPONENT))

    def sum(self) -> "Wide":
        top = jnp.max(self.exponent)
        return Wide(jnp.sum(self.in_units(top)), top)

    def segment_sum(self, segments: Int[Array, " n"], count: int) -> "Wide":
        top = jnp.full(count, ZERO_EXPONENT, jnp.float32).at[segments].max(self.exponent, **IN_BOUNDS)
        return Wide(segment_sum(self.in_units(take(top, segments)), segments, count), top)

    def is_zero(self) -> Bool[Array, "..."]:
        return self.exponent < ZERO_EXPONENT / 2

    def log(self) -> Float[Array, "..."]:
        value = jnp.log(self.mantissa) + self.exponent * math.log(2)
        return jnp.where(self.is_zero(), -jnp.inf, value)


def exp(x: Float[Array, "..."]) -> Wide:
    """`e**x`, taking anything at or below -1e30 for `-inf`. So is NaN, which callers must look for themselves."""
    x = x.astype(jnp.float32)
    exponent = _larger(jnp.floor(x * math.log2(math.e)), ZERO_EXPONENT)
    for part in _LN2_PARTS:
        x = x - exponent * part
    return Wide(jnp.exp(jnp.where(jnp.abs(x) < 1, x, 0)), exponent)


def add(*terms: Wide) -> Wide:
    top = functools.reduce(_larger, [term.exponent for term in terms])
    return Wide(functools.reduce(jnp.add, [term.in_units(top) for term in terms]), top)


def where(condition: Bool[Array, "..."], x: Wide, y: Wide) -> Wide:
    return Wide(jnp.where(condition, x.mantissa, y.mantissa), jnp.where(condition, x.exponent, y.exponent))


def finite_peak(x: Float[Array, "*rest n"]) -> Float[Array, "*rest"]:
    """A scale to take out before exponentiating: the maximum over the last axis, or 0 where that is not finite."""
    peak = jnp.max(x, -1)
    return jnp.where(jnp.isfinite(peak), peak, 0)


def _larger(x: Float[Array, "..."], y: Float[Array, "..."] | float) -> Float[Array, "..."]:
    """One instruction, where `jnp.maximum` takes several to propagate NaN."""
    return jnp.where(x > y, x, y)
