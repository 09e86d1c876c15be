"""Stable reductions and `permute`, with the semantics of the WebNN operators of the same names.

A reduction takes `axes=None` for every axis and `axes=()` for none, in which case its elementwise steps still apply.
As in NumPy, an axis may also be a bare integer or count from the end. Floats keep their dtype, and half precision
is accumulated in float32.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Shaped

from jaxprefix.errors import InputError

__all__ = ["permute", "reduce_log_sum", "reduce_log_sum_exp", "reduce_sum_square"]

Axes = int | Sequence[int] | None


def reduce_log_sum(x: Float[Array, "..."], axes: Axes = None, keepdims: bool = False) -> Float[Array, "..."]:
    """The logarithm of the sum of `x` over `axes`.

    Decomposition: `log(sum(x, axes))`. A sum of zero gives `-inf` with zero gradient.
    """
    x, dtype = _widen(x)
    return _log(jnp.sum(x, _checked_axes(axes, x.ndim), keepdims=keepdims)).astype(dtype)


def reduce_log_sum_exp(x: Float[Array, "..."], axes: Axes = None, keepdims: bool = False) -> Float[Array, "..."]:
    """The logarithm of the sum of the exponentials of `x` over `axes`.

    Decomposition: `m + log(sum(exp(x - m), axes))` with `m = max(x, axes)`, so that no exponential overflows.
    A slice that is empty or all `-inf` gives `-inf` with zero gradient.
    """
    x, dtype = _widen(x)
    axes = _checked_axes(axes, x.ndim)
    peak = jnp.max(jax.lax.stop_gradient(x), axes, keepdims=True, initial=-jnp.inf)
    peak = jnp.where(jnp.isfinite(peak), peak, 0.0)
    result = peak + _log(jnp.sum(jnp.exp(x - peak), axes, keepdims=True))
    return (result if keepdims else result.squeeze(axes)).astype(dtype)


def reduce_sum_square(x: Float[Array, "..."], axes: Axes = None, keepdims: bool = False) -> Float[Array, "..."]:
    """The sum of the squares of `x` over `axes`.

    Decomposition: `sum(x * x, axes)`. The result has the dtype of `x`, so cast float16 first if it may pass 65504.
    """
    x, dtype = _widen(x)
    return jnp.sum(jnp.square(x), _checked_axes(axes, x.ndim), keepdims=keepdims).astype(dtype)


def permute(x: Shaped[Array, "..."], permutation: Sequence[int] | None = None) -> Shaped[Array, "..."]:
    """Reorder the axes of `x`, so that axis `i` of the result is axis `permutation[i]`; by default, reverse them.

    This is WebNN's `transpose`: the permutation must hold each of `0 .. ndim - 1` once.
    """
    x = jnp.asarray(x)
    if permutation is not None and sorted(permutation) != list(range(x.ndim)):
        raise InputError(f"permutation must hold each of the axes {list(range(x.ndim))} once, got {list(permutation)}")
    return jnp.transpose(x, permutation)


def _widen(x: Array) -> tuple[Float[Array, "..."], jnp.dtype]:
    """`x` in at least float32, and the dtype of a result computed from it."""
    x = jnp.asarray(x)
    dtype = x.dtype if jnp.issubdtype(x.dtype, jnp.floating) else jnp.dtype(jnp.float32)
    return x.astype(dtype if dtype.itemsize >= 4 else jnp.float32), dtype


def _log(x: Float[Array, "..."]) -> Float[Array, "..."]:
    """`log(x)`, with a gradient of zero in place of infinity at zero."""
    is_zero = x == 0
    return jnp.where(is_zero, -jnp.inf, jnp.log(jnp.where(is_zero, 1.0, x)))


def _checked_axes(axes: Axes, ndim: int) -> tuple[int, ...]:
    if axes is None:
        return tuple(range(ndim))
    given = [axes] if isinstance(axes, int) else list(axes)
    distinct = {axis % ndim for axis in given if -ndim <= axis < ndim}
    if len(distinct) != len(given):
        raise InputError(f"axes must be distinct axes of an array with {ndim} dimensions, got {given}")
    return tuple(sorted(distinct))
