"""Matrix products in float32, or with operands rounded to bfloat16 in both directions and sums in float32."""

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


@dataclasses.dataclass(frozen=True)
class Arithmetic:
    """Where products are computed, and whether their operands are rounded to bfloat16.

    Attributes:
        elementwise: Multiply and sum, with no matrix kernel. That is slow for many rows, but the compiler can then
            gather the right operand as it goes, where a matrix kernel would need a copy of it.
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
    """`a @ b`, or `a @ b.mT`. Where `b` is one matrix, `a` may have any leading axes. `b` may have been `narrowed`.

    Do not transpose the result: on a CPU, XLA then swaps the operands into a bfloat16 product that it cannot run.
    """
    if arithmetic.elementwise:
        return _elementwise_product(widened(narrowed(a, arithmetic)), widened(b), transpose_b)
    if not arithmetic.bf16:
        return a @ widened(b.mT if transpose_b else b)
    rows = a.reshape(-1, a.shape[-1]) if b.ndim == 2 else a
    columns = b.shape[-2 if transpose_b else -1]
    return _rounded_product(rows, b, transpose_b, arithmetic).reshape(*a.shape[:-1], columns)


def _elementwise_product(a: Float[Array, "*batch M K"], b: Float[Array, "*batch K N"], transpose_b: bool) -> Array:
    """One reduction has a sum for each row of `a`, so that all are taken in one pass over `b`."""
    rows = jnp.unstack(a, axis=-2)
    terms = [(row[..., None, :] if transpose_b else row[..., None]) * b for row in rows]
    summed = b.ndim - (1 if transpose_b else 2)
    sums = lax.reduce(terms, [np.float32(0)] * len(terms), lambda x, y: list(map(lax.add, x, y)), [summed])
    return jnp.stack(sums, axis=-2)


def project(
    x: Float[Array, "*tokens K"],
    weights: Float[Array, "K N"] | Prepared,
    arithmetic: Arithmetic,
    *,
    transpose_b: bool = False,
) -> Float[Array, "*tokens N"]:
    """`product` with a matrix of parameters, which is rounded without bias. A `Prepared` one knows its own layout."""
    if isinstance(weights, Prepared):
        return _prepared_product(x, weights, arithmetic)
    if arithmetic.bf16 and weights.dtype == jnp.float32:
        weights = dithered(weights)
    return product(x, weights, arithmetic, transpose_b=transpose_b)


def prepared(weights: Float[Array, "K N"], arithmetic: Arithmetic, *, transpose_b: bool = False) -> Prepared:
    """Do once what `project` would do to `weights` at every decoding step. The result cannot be differentiated."""
    if arithmetic.bf16:
        # These are not `narrowed`: a CPU would copy the bits at every step, to read them as bfloat16.
        weights = rounded_weights(weights) if weights.dtype == jnp.float32 else weights
    return Prepared(weights if transpose_b else weights.T)


@compiled(gives="frozen weights")
def rounded_weights(weights: Float[Array, "..."]) -> Float[Array, "..."]:
    """The bfloat16 values that `project` multiplies by in place of float32 `weights`."""
    return dithered(weights).astype(jnp.bfloat16)


def _prepared_product(x: Float[Array, "*tokens K"], weights: Prepared, arithmetic: Arithmetic) -> Array:
    if arithmetic.bf16 or not arithmetic.platform.is_cpu:
        return product(x, weights.matrix, arithmetic, transpose_b=True)
    # For a few rows in float32, a CPU is fastest with the weights as the left operand. The barriers keep them there.
    rows = lax.optimization_barrier(x.reshape(-1, x.shape[-1]))
    columns = lax.dot_general(weights.matrix, rows, (((1,), (1,)), ((), ())))
    return lax.optimization_barrier(columns).T.reshape(*x.shape[:-1], -1)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _rounded_product(a: Array, b: Array, transpose_b: bool, arithmetic: Arithmetic) -> Array:
    # On a CPU, XLA would multiply by an explicit `b.mT` in float32.
    summed = (a.ndim - 1,), (b.ndim - (1 if transpose_b else 2),)
    batch = tuple(range(a.ndim - 2))
    return lax.dot_general(_as_bf16(a), _as_bf16(b), (summed, (batch, batch)), preferred_element_type=jnp.float32)


def _rounded_product_forward(a: Array, b: Array, transpose_b: bool, arithmetic: Arithmetic) -> tuple[Array, tuple]:
    return _rounded_product(a, b, transpose_b, arithmetic), (a, b)


def _rounded_product_backward(
    transpose_b: bool, arithmetic: Arithmetic, operands: tuple[Array, Array], cotangent: Array
) -> tuple[Array, Array]:
    """Autodiff would multiply by a float32 cotangent, and round the results."""
    a, b = operands
    left, right = (cotangent, a) if transpose_b else (a, cotangent)
    d_a = _rounded_product(cotangent, b, not transpose_b, arithmetic)
    d_b = _rounded_product(transposed(left, arithmetic), right, False, arithmetic)
    return d_a, d_b.astype(b.dtype)


_rounded_product.defvjp(_rounded_product_forward, _rounded_product_backward)


@jax.custom_jvp
def dithered(weights: Float[Array, "..."]) -> Float[Array, "..."]:
    """Round each weight to one of its two neighbours in bfloat16, so that the mean over many is right.

    A published checkpoint lies on bfloat16's grid, and an update is far smaller than the grid's spacing: rounding to
    the nearest would hide a run's first updates from its products. The choice is a hash of the weight's own bits, so it
    is the same in every pass, slice and shard.
    """
    return _with_bits_dropped(weights, 16)


dithered.defjvps(lambda tangent, _, __: tangent)


@compiled(static=["dtype"])
def rounded_without_bias(weights: Float[Array, "..."], dtype: str) -> Float[Array, "..."]:
    """Round float32 to a narrower `dtype` as `dithered` does. Its subnormal numbers are rounded to the nearest."""
    return _with_bits_dropped(weights, jnp.finfo(jnp.float32).nmant - jnp.finfo(dtype).nmant).astype(dtype)


def _with_bits_dropped(weights: Float[Array, "..."], count: int) -> Float[Array, "..."]:
    bits = weights.view(jnp.uint32)
    noise = bits * jnp.uint32(0x79B19E37) >> (32 - count)
    return jnp.where(jnp.isnan(weights), weights, ((bits + noise) >> count << count).view(jnp.float32))


def narrowed(x: Float[Array, "..."], arithmetic: Arithmetic) -> Shaped[Array, "..."]:
    """`x` at the precision that products read it in, for storing. This cannot be differentiated.

    On a CPU bfloat16 is held as bits, because XLA would widen a whole array of bfloat16 to take one slice of it.
    """
    if not arithmetic.bf16:
        return x
    rounded = x.astype(jnp.bfloat16)
    return rounded.view(jnp.uint16) if arithmetic.platform.is_cpu else rounded


def widened(x: Shaped[Array, "..."]) -> Float[Array, "..."]:
    """The float32 value of an array that may have been `narrowed`."""
    return (_as_bf16(x) if x.dtype == jnp.uint16 else x).astype(jnp.float32)


def _as_bf16(x: Shaped[Array, "..."]) -> Float[Array, "..."]:
    return x.view(jnp.bfloat16) if x.dtype == jnp.uint16 else x.astype(jnp.bfloat16)


def transposed(a: Float[Array, "*batch K M"], arithmetic: Arithmetic) -> Float[Array, "*batch M K"]:
    """`a.mT`, as the left operand of a `product` that is not differentiated.

    On a CPU, XLA folds a transpose into its product, and has no bfloat16 kernel for the result. Strips that are
    transposed one by one are left alone, and stay in the cache.
    """
    if not (arithmetic.bf16 and arithmetic.platform.is_cpu):
        return a.mT
    # The barrier keeps whatever computes `a` from running in the transposed order.
    bits = lax.optimization_barrier(narrowed(a, arithmetic))
    strips = jnp.array_split(bits, min(max(a.shape[-2] // 64, 2), 16), axis=-2)
    return jnp.concatenate([strip.mT for strip in strips], axis=-1).view(jnp.bfloat16)
