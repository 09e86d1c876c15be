"""Wide numbers: non-negative numbers with the precision of float32 and no practical limit on their range.

Probabilities that are rescaled once in each frame underflow on ordinary inputs, and logarithms lose a digit each time
they grow tenfold. A mantissa with a separate exponent does neither, and it can be added without `exp` or `log`.

An exponent is piecewise constant, so a number's derivative lies in its mantissa. Every operation therefore changes a
mantissa by arithmetic alone, and never through its bits, which JAX would differentiate as a constant.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxprefix.automata.indexing import IN_BOUNDS, segment_sum, shift, take

__all__ = ["Wide", "add", "exp", "finite_peak", "plain_exp", "where"]

# The exponent that stands for zero. It is finite, so that the difference of two exponents is never NaN.
ZERO_EXPONENT = -1e30
# These parts sum to ln 2. The first two have so few bits that their products with an exponent below 2**16 are exact.
_LN2_PARTS = (0.69140625, 0.001739501953125, math.log(2) - 0.69140625 - 0.001739501953125)
# A float32 stores its exponent plus the bias above the bits of its mantissa.
_MANTISSA_BITS = 23
_BIAS = 127
# The series of the exponential reaches the precision of float32 at this degree, for arguments up to half of ln 2.
_SERIES_DEGREE = 7


class Wide(NamedTuple):
    """The number `mantissa * 2**exponent`. The exponent is an integer held in a float, which is exact up to 2**24."""

    mantissa: Float[Array, "..."]
    exponent: Float[Array, "..."]

    def take(self, indices: Int[Array, "..."]) -> "Wide":
        return Wide(take(self.mantissa, indices), take(self.exponent, indices))

    def times(self, other: "Wide") -> "Wide":
        return Wide(self.mantissa * other.mantissa, self.exponent + other.exponent)

    def in_units(self, exponent: Float[Array, "..."]) -> Float[Array, "..."]:
        """Divide by `2**exponent` and return a plain float. The result must be small enough for a float32."""
        return self.mantissa * _power_of_two(_larger(self.exponent - exponent, -_BIAS))

    def share_of(self, total: "Wide") -> Float[Array, "..."]:
        """Divide by `total` and return a plain float."""
        return self.in_units(total.exponent) / total.mantissa

    def normalized(self) -> "Wide":
        """Return the same number with its mantissa in [1, 2). A recursion needs this to keep mantissas in range."""
        # The mantissa is itself a float. Its own exponent is divided out of it, and added to `exponent`.
        biased = jax.lax.bitcast_convert_type(self.mantissa, jnp.int32) >> _MANTISSA_BITS
        inverse_power = jax.lax.bitcast_convert_type((2 * _BIAS - biased) << _MANTISSA_BITS, jnp.float32)
        return Wide(self.mantissa * inverse_power, self.exponent + (biased - _BIAS).astype(jnp.float32))

    def shifted(self, by: int) -> "Wide":
        """Move a vector by `by` places towards higher indices, and fill the gap with zeros."""
        return Wide(shift(self.mantissa, by, 1.0), shift(self.exponent, by, ZERO_EXPONENT))

    def sum(self) -> "Wide":
        largest = jnp.max(self.exponent)
        return Wide(jnp.sum(self.in_units(largest)), largest)

    def segment_sum(self, segments: Int[Array, " n"], count: int) -> "Wide":
        """Sum a vector into `count` segments, each in units of its own largest exponent."""
        largest = jnp.full(count, ZERO_EXPONENT, jnp.float32).at[segments].max(self.exponent, **IN_BOUNDS)
        terms = self.in_units(take(largest, segments))
        sums = segment_sum(terms, segments, count)
        # The exponent alone marks an empty segment as zero, so that every mantissa can be divided by.
        return Wide(jnp.where(sums > 0, sums, 1), largest)

    def is_zero(self) -> Bool[Array, "..."]:
        return self.exponent < ZERO_EXPONENT / 2

    def log(self) -> Float[Array, "..."]:
        value = jnp.log(self.mantissa) + self.exponent * math.log(2)
        return jnp.where(self.is_zero(), -jnp.inf, value)


def exp(x: Float[Array, "..."]) -> Wide:
    """Compute `e**x`. The result is zero if `x` is at most -1e30, and also if `x` is NaN, which callers must check.

    The mantissa is within a factor of the square root of two from one.
    """
    x = x.astype(jnp.float32)
    exponent = _larger(_nearest_exponent(x), ZERO_EXPONENT)
    remainder = _remainder(x, exponent)
    # The remainder is out of range only if `x` is huge or not finite, and then the exponent alone is the result.
    remainder = jnp.where(jnp.abs(remainder) < 1, remainder, 0)
    return Wide(jnp.exp(remainder), exponent)


def plain_exp(x: Float[Array, "..."]) -> Float[Array, "..."]:
    """Compute `e**x` as a plain float, for `x` up to 88. On a CPU this keeps up with memory, unlike `jnp.exp`."""
    underflows = x < -_BIAS * math.log(2)
    x = jnp.where(underflows, 0, x)
    exponent = _nearest_exponent(x)
    remainder = _remainder(x, exponent)
    series = jnp.float32(1 / math.factorial(_SERIES_DEGREE))
    for power in reversed(range(_SERIES_DEGREE)):
        series = series * remainder + 1 / math.factorial(power)
    # If the result ended in a product, XLA would merge it into a following sum, and store each of the factors.
    return jnp.where(underflows, 0, series * _power_of_two(exponent))


def add(*terms: Wide) -> Wide:
    """Add wide numbers elementwise."""
    largest = functools.reduce(_larger, [term.exponent for term in terms])
    mantissa = functools.reduce(jnp.add, [term.in_units(largest) for term in terms])
    return Wide(mantissa, largest)


def where(condition: Bool[Array, "..."], x: Wide, y: Wide) -> Wide:
    """Select between wide numbers, like `jnp.where`."""
    return Wide(jnp.where(condition, x.mantissa, y.mantissa), jnp.where(condition, x.exponent, y.exponent))


def finite_peak(x: Float[Array, "*rest n"]) -> Float[Array, "*rest"]:
    """Return a scale to subtract before `exp`: the maximum over the last axis, or 0 where that is not finite."""
    peak = jnp.max(jax.lax.stop_gradient(x), axis=-1)
    return jnp.where(jnp.isfinite(peak), peak, 0)


def _nearest_exponent(x: Float[Array, "..."]) -> Float[Array, "..."]:
    """Return the exponent of the power of two that is nearest to `e**x`."""
    return jnp.floor(x * math.log2(math.e) + 0.5)


def _remainder(x: Float[Array, "..."], exponent: Float[Array, "..."]) -> Float[Array, "..."]:
    """Subtract `exponent * ln 2` in parts, which keeps the low bits (Cody and Waite's range reduction)."""
    for part in _LN2_PARTS:
        x = x - exponent * part
    return x


def _power_of_two(exponent: Float[Array, "..."]) -> Float[Array, "..."]:
    """Assemble `2**exponent` from its bits. At the lowest exponent, `-_BIAS`, those bits are the float 0."""
    # Adding 2**23 leaves an integer in a float's low bits, at a fraction of the cost of a conversion.
    biased = exponent + (2**_MANTISSA_BITS + _BIAS)
    bits = jax.lax.bitcast_convert_type(biased, jnp.int32) << _MANTISSA_BITS
    return jax.lax.bitcast_convert_type(bits, jnp.float32)


def _larger(x: Float[Array, "..."], y: Float[Array, "..."] | float) -> Float[Array, "..."]:
    """Take the maximum in one instruction. `jnp.maximum` takes several, because it propagates NaN."""
    return jnp.where(x > y, x, y)
