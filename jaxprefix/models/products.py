"""Matrix products that round their operands to bfloat16, in both directions, and accumulate in float32."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, UInt16

__all__ = ["dithered", "product", "project", "rounded", "transposed"]


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _rounded_product(a: Array, b: Array, transpose_b: bool) -> Array:
    a, b = a.astype(jnp.bfloat16), b.view(jnp.bfloat16) if b.dtype == jnp.uint16 else b.astype(jnp.bfloat16)
    # On a CPU, XLA would multiply by an explicit `b.mT` in float32.
    batch = tuple(range(a.ndim - 2))
    axes = ((a.ndim - 1,), (b.ndim - (1 if transpose_b else 2),)), (batch, batch)
    return lax.dot_general(a, b, axes, preferred_element_type=jnp.float32)


def _pull_back(transpose_b: bool, operands: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    """Autodiff would multiply by a float32 cotangent, and round the results."""
    a, b = operands
    left, right = (cotangent, a) if transpose_b else (a, cotangent)
    return _rounded_product(cotangent, b, not transpose_b), _rounded_product(transposed(left, True), right, False)


_rounded_product.defvjp(lambda a, b, transpose_b: (_rounded_product(a, b, transpose_b), (a, b)), _pull_back)


def product(
    a: Float[Array, "*batch M K"], b: Float[Array, "*batch K N"], bf16: bool, *, transpose_b: bool = False
) -> Float[Array, "*batch M N"]:
    """`a @ b`, or `a @ b.mT`. Where `b` is one matrix, `a` may have any leading axes.

    Do not transpose the result: on a CPU, XLA then swaps the operands into a bfloat16 product that it cannot run.
    """
    if not bf16:
        return a @ (b.mT if transpose_b else b)
    rows = a.reshape(-1, a.shape[-1]) if b.ndim == 2 else a
    return _rounded_product(rows, b, transpose_b).reshape(*a.shape[:-1], b.shape[-2 if transpose_b else -1])


def project(
    x: Float[Array, "*tokens K"], weights: Float[Array, "K N"], bf16: bool, *, transpose_b: bool = False
) -> Float[Array, "*tokens N"]:
    """`product` with a matrix of parameters, which may have been `rounded` already."""
    dithers = bf16 and weights.dtype == jnp.float32
    return product(x, dithered(weights) if dithers else weights, bf16, transpose_b=transpose_b)


@jax.custom_jvp
def dithered(weights: Float[Array, "..."]) -> Float[Array, "..."]:
    """Round each weight to one of its two neighbours in bfloat16, so that the mean over many is right.

    A published checkpoint lies on bfloat16's grid, and an update is far smaller than the grid's spacing: rounding to
    the nearest would hide a run's first updates from its products. The choice is a hash of the weight's own bits, so it
    is the same in every pass, slice and shard.
    """
    bits = weights.view(jnp.uint32)
    noise = bits * jnp.uint32(0x79B19E37) >> 16
    return jnp.where(jnp.isnan(weights), weights, ((bits + noise) >> 16 << 16).view(jnp.float32))


dithered.defjvps(lambda tangent, _, __: tangent)


def rounded(b: Float[Array, "..."]) -> UInt16[Array, "..."]:
    """`b` at half its size, as the right operand of many a `product` in bfloat16 that is not differentiated.

    It is held as bits: on a CPU, XLA widens a whole array of bfloat16 to take one slice of it.
    """
    return b.astype(jnp.bfloat16).view(jnp.uint16)


def transposed(a: Float[Array, "*batch K M"], bf16: bool) -> Float[Array, "*batch M K"]:
    """`a.mT`, as the left operand of a `product` that is not differentiated.

    On a CPU, XLA folds a transpose into its product, and has no bfloat16 kernel for the result. Strips that are
    transposed one by one are left alone, and stay in the cache.
    """
    if not bf16 or jax.default_backend() != "cpu":
        return a.mT
    # The barrier keeps whatever computes `a` from running in the transposed order.
    bits = lax.optimization_barrier(rounded(a))
    strips = jnp.array_split(bits, min(max(a.shape[-2] // 64, 2), 16), axis=-2)
    return jnp.concatenate([strip.mT for strip in strips], axis=-1).view(jnp.bfloat16)
