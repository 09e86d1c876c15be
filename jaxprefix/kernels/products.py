"""Matrix products in float32, or with bfloat16 operands and float32 sums in both the forward and the backward pass."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Shaped

from jaxprefix.compiling import compiled
from jaxprefix.kernels.platform import Platform

__all__ = [
    "Arithmetic",
    "Prepared",
    "dithered",
    "narrowed",
    "prepared",
    "product",
    "project",
    "rounded_weights",
    "rounded_without_bias",
    "transposed",
    "widened",
]

# With more rows, XLA does not fuse a sum over an inner axis with its terms, and would write them all out in float32.
_MOST_FUSED_ROWS = 2


@dataclasses.dataclass(frozen=True)
class Arithmetic:
    """Where products are computed, and whether their operands are rounded to bfloat16.

    Attributes:
        elementwise: Whether to multiply and sum without a matrix kernel. That is slow for many rows, but the compiler
            can then gather the right operand as it goes, where a matrix kernel would need a copy of it.
    """

    platform: Platform
    bf16: bool
    elementwise: bool = False


class Prepared(NamedTuple):
    """A matrix of weights that has been rounded and laid out once, for many products with a few rows each."""

    matrix: Shaped[Array, "N K"]


def product(
    a: Float[Array, "*batch M K"], b: Shaped[Array, "*batch K N"], arithmetic: Arithmetic, *, transpose_b: bool = False
) -> Float[Array, "*batch M N"]:
    """Compute `a @ b`, or `a @ b.mT` with `transpose_b`.

    If `b` is a single matrix, `a` may have any leading axes. `b` may have been `narrowed`.

    Do not transpose the result: on a CPU, XLA then swaps the operands into a bfloat16 product that it cannot run.
    """
    if arithmetic.elementwise and (transpose_b or a.shape[-2] <= _MOST_FUSED_ROWS):
        return _elementwise_product(widened(narrowed(a, arithmetic)), widened(b), transpose_b)
    if not arithmetic.bf16:
        return a @ widened(b.mT if transpose_b else b)
    rows = a.reshape(-1, a.shape[-1]) if b.ndim == 2 else a
    columns = b.shape[-2] if transpose_b else b.shape[-1]
    return _rounded_product(rows, b, transpose_b, arithmetic).reshape(*a.shape[:-1], columns)


def _elementwise_product(a: Float[Array, "*batch M K"], b: Float[Array, "*batch K N"], transpose_b: bool) -> Array:
    """Take the sums for all rows of `a` in one reduction, so that `b` is read only once."""
    rows = jnp.unstack(a, axis=-2)
    column_axis = -2 if transpose_b else -1
    terms = [jnp.expand_dims(row, column_axis) * b for row in rows]

    def add_each(left: list[Array], right: list[Array]) -> list[Array]:
        return [lax.add(x, y) for x, y in zip(left, right, strict=True)]

    zeros = [np.float32(0)] * len(terms)
    sums = lax.reduce(terms, zeros, add_each, [_summed_axis(b, transpose_b)])
    return jnp.stack(sums, axis=-2)


def _summed_axis(b: Array, transpose_b: bool) -> int:
    return b.ndim - 1 if transpose_b else b.ndim - 2


def project(
    x: Float[Array, "*tokens K"],
    weights: Float[Array, "K N"] | Prepared,
    arithmetic: Arithmetic,
    *,
    transpose_b: bool = False,
) -> Float[Array, "*tokens N"]:
    """Multiply by a matrix of parameters, which is rounded without bias. A `Prepared` one ignores `transpose_b`."""
    if isinstance(weights, Prepared):
        return _prepared_product(x, weights, arithmetic)
    if arithmetic.bf16 and weights.dtype == jnp.float32:
        weights = dithered(weights)
    return product(x, weights, arithmetic, transpose_b=transpose_b)


def prepared(weights: Float[Array, "K N"], arithmetic: Arithmetic, *, transpose_b: bool = False) -> Prepared:
    """Do once what `project` would do to `weights` at every decoding step. The result cannot be differentiated."""
    if arithmetic.bf16 and weights.dtype == jnp.float32:
        # The weights are not `narrowed`, because a CPU would then copy them at every step to read them as bfloat16.
        weights = rounded_weights(weights)
    return Prepared(weights if transpose_b else weights.T)


@compiled(gives="frozen weights")
def rounded_weights(weights: Float[Array, "..."]) -> Float[Array, "..."]:
    """Compute the bfloat16 values that `project` multiplies by in place of float32 `weights`."""
    return dithered(weights).astype(jnp.bfloat16)


def _prepared_product(x: Float[Array, "*tokens K"], weights: Prepared, arithmetic: Arithmetic) -> Array:
    if arithmetic.bf16 or not arithmetic.platform.is_cpu:
        return product(x, weights.matrix, arithmetic, transpose_b=True)
    # For a few rows in float32, a CPU is fastest with the weights as the left operand. The barriers keep them there.
    rows = lax.optimization_barrier(x.reshape(-1, x.shape[-1]))
    summed_axes = ((1,), (1,))
    batch_axes = ((), ())
    columns = lax.dot_general(weights.matrix, rows, (summed_axes, batch_axes))
    return lax.optimization_barrier(columns).T.reshape(*x.shape[:-1], -1)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _rounded_product(a: Array, b: Array, transpose_b: bool, arithmetic: Arithmetic) -> Array:
    # On a CPU, XLA would multiply by an explicit `b.mT` in float32.
    summed_axes = ((a.ndim - 1,), (_summed_axis(b, transpose_b),))
    leading = tuple(range(a.ndim - 2))
    batch_axes = (leading, leading)
    return lax.dot_general(_as_bf16(a), _as_bf16(b), (summed_axes, batch_axes), preferred_element_type=jnp.float32)


def _rounded_product_forward(a: Array, b: Array, transpose_b: bool, arithmetic: Arithmetic) -> tuple[Array, tuple]:
    return _rounded_product(a, b, transpose_b, arithmetic), (a, b)


def _rounded_product_backward(
    transpose_b: bool, arithmetic: Arithmetic, operands: tuple[Array, Array], cotangent: Array
) -> tuple[Array, Array]:
    """Round the cotangent and sum in float32. Autodiff would keep the cotangent in float32 and round the results."""
    a, b = operands
    d_a = _rounded_product(cotangent, b, not transpose_b, arithmetic)
    if transpose_b:
        d_b = _rounded_product(transposed(cotangent, arithmetic), a, False, arithmetic)
    else:
        d_b = _rounded_product(transposed(a, arithmetic), cotangent, False, arithmetic)
    return d_a, d_b.astype(b.dtype)


_rounded_product.defvjp(_rounded_product_forward, _rounded_product_backward)


@jax.custom_jvp
def dithered(weights: Float[Array, "..."]) -> Float[Array, "..."]:
    """Round each weight to one of its two neighbours in bfloat16, so that the mean error over many weights is zero.

    A published checkpoint lies on bfloat16's grid, and an update is far smaller than the grid's spacing: rounding to
    the nearest would hide a run's first updates from its products. The choice is a hash of the weight's own bits, so it
    is the same in every pass, slice and shard.
    """
    return _with_bits_dropped(weights, 16)


dithered.defjvps(lambda tangent, _, __: tangent)


@compiled(static=["dtype"])
def rounded_without_bias(weights: Float[Array, "..."], dtype: str) -> Float[Array, "..."]:
    """Round float32 to a narrower `dtype` as `dithered` does. Values that are subnormal in it round to the nearest."""
    lost_bits = jnp.finfo(jnp.float32).nmant - jnp.finfo(dtype).nmant
    return _with_bits_dropped(weights, lost_bits).astype(dtype)


def _with_bits_dropped(weights: Float[Array, "..."], count: int) -> Float[Array, "..."]:
    """Clear the last `count` bits of the mantissa, rounding stochastically."""
    bits = weights.view(jnp.uint32)
    # The top bits of a multiplicative hash are close to uniform. Adding them carries into the bits that remain with a
    # probability that is proportional to the part that is dropped.
    noise = (bits * jnp.uint32(0x79B19E37)) >> (32 - count)
    is_nan = jnp.isnan(weights)
    rounded = ((bits + noise) >> count) << count
    return jnp.where(is_nan, weights, rounded.view(jnp.float32))


def narrowed(x: Float[Array, "..."], arithmetic: Arithmetic) -> Shaped[Array, "..."]:
    """Round `x` for storage, to the precision that products read it in. This cannot be differentiated.

    On a CPU, bfloat16 is stored as uint16, because XLA would widen a whole array of bfloat16 to take one slice of it.
    """
    if not arithmetic.bf16:
        return x
    rounded = x.astype(jnp.bfloat16)
    return rounded.view(jnp.uint16) if arithmetic.platform.is_cpu else rounded


def widened(x: Shaped[Array, "..."]) -> Float[Array, "..."]:
    """Convert an array that may have been `narrowed` to float32."""
    if x.dtype == jnp.uint16:
        x = _as_bf16(x)
    return x.astype(jnp.float32)


def _as_bf16(x: Shaped[Array, "..."]) -> Float[Array, "..."]:
    return x.view(jnp.bfloat16) if x.dtype == jnp.uint16 else x.astype(jnp.bfloat16)


def transposed(a: Float[Array, "*batch K M"], arithmetic: Arithmetic) -> Float[Array, "*batch M K"]:
    """Compute `a.mT`, for use as the left operand of a `product` that is not differentiated.

    On a CPU, XLA folds a transpose into its product, and has no bfloat16 kernel for the result. So `a` is cut into
    strips that are transposed one by one, which XLA leaves alone, and which fit in the processor's cache.
    """
    if not (arithmetic.bf16 and arithmetic.platform.is_cpu):
        return a.mT
    # The barrier keeps whatever computes `a` from running in the transposed order.
    bits = lax.optimization_barrier(narrowed(a, arithmetic))
    strip_count = min(max(a.shape[-2] // 64, 2), 16)
    strips = jnp.array_split(bits, strip_count, axis=-2)
    return jnp.concatenate([strip.mT for strip in strips], axis=-1).view(jnp.bfloat16)
