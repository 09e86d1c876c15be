"""Stable reductions and `permute`, with the semantics of the corresponding WebNN operators.

A reduction takes `axes=None` for every axis and `axes=()` for no axis, in which case its elementwise steps still apply.
As in NumPy, `axes` may also be a single integer, and a negative axis counts from the end. A float input keeps its
dtype, and half precision is accumulated in float32.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Shaped

from jaxprefix.errors import InputError

__all__ = ["permute", "reduce_log_sum", "reduce_log_sum_exp", "reduce_sum_square"]

Axes = int | Sequence[int] | None


def reduce_log_sum(x: Float[Array, "..."], axes: Axes = None, keepdims: bool = False) -> Float[Array, "..."]:
    """Compute the logarithm of the sum of `x` over `axes`.

    The decomposition is `log(sum(x, axes))`. A sum of zero gives `-inf`, with a gradient of zero.

    Args:
        x: The array to reduce. Half precision is accumulated in float32, and the result has the dtype of `x`.
        axes: The axis or axes to reduce. None reduces every axis, and `()` reduces no axis.
        keepdims: Keep each reduced axis, with size 1.

    Example:
        >>> print(numerics.reduce_log_sum(jnp.array([[0.25, 0.75], [0.0, 0.0]]), axes=1))
        [  0. -inf]
    """
    x, dtype = _widen(x)
    total = jnp.sum(x, _checked_axes(axes, x.ndim), keepdims=keepdims)
    return _log(total).astype(dtype)


def reduce_log_sum_exp(x: Float[Array, "..."], axes: Axes = None, keepdims: bool = False) -> Float[Array, "..."]:
    """Compute the logarithm of the sum of the exponentials of `x` over `axes`.

    The decomposition is `m + log(sum(exp(x - m), axes))` with `m = max(x, axes)`, so that no exponential overflows. A
    slice that is empty or all `-inf` gives `-inf`, with a gradient of zero.

    Args:
        x: The array to reduce. Half precision is accumulated in float32, and the result has the dtype of `x`.
        axes: The axis or axes to reduce. None reduces every axis, and `()` reduces no axis.
        keepdims: Keep each reduced axis, with size 1.

    Example:
        >>> print(f"{numerics.reduce_log_sum_exp(jnp.array([1000.0, 1000.0])):.2f}")  # 1000 + log(2)
        1000.69
    """
    x, dtype = _widen(x)
    axes = _checked_axes(axes, x.ndim)
    peak = jnp.max(jax.lax.stop_gradient(x), axes, keepdims=True, initial=-jnp.inf)
    peak = jnp.where(jnp.isfinite(peak), peak, 0.0)  # Subtracting an infinite peak from itself would give NaN.
    total = jnp.sum(jnp.exp(x - peak), axes, keepdims=True)
    result = peak + _log(total)
    if not keepdims:
        result = result.squeeze(axes)
    return result.astype(dtype)


def reduce_sum_square(x: Float[Array, "..."], axes: Axes = None, keepdims: bool = False) -> Float[Array, "..."]:
    """Compute the sum of the squares of `x` over `axes`.

    The decomposition is `sum(x * x, axes)`.

    Args:
        x: The array to reduce. Half precision is accumulated in float32, but the result has the dtype of `x`. Cast a
            float16 array to float32 first if the sum may exceed 65504.
        axes: The axis or axes to reduce. None reduces every axis, and `()` reduces no axis.
        keepdims: Keep each reduced axis, with size 1.

    Example:
        >>> numerics.reduce_sum_square(jnp.array([[1.0, 2.0], [3.0, 4.0]]), axes=1, keepdims=True).tolist()
        [[5.0], [25.0]]
    """
    x, dtype = _widen(x)
    total = jnp.sum(jnp.square(x), _checked_axes(axes, x.ndim), keepdims=keepdims)
    return total.astype(dtype)


def permute(x: Shaped[Array, "..."], permutation: Sequence[int] | None = None) -> Shaped[Array, "..."]:
    """Reorder the axes of `x`, as WebNN's `transpose` does.

    Args:
        x: An array of any dtype.
        permutation: Axis `i` of the result is axis `permutation[i]` of `x`. Each axis from 0 to `x.ndim - 1` must
            appear once. By default the axes are reversed.

    Example:
        >>> numerics.permute(np.zeros((2, 3, 4)), (2, 0, 1)).shape
        (4, 2, 3)
    """
    x = jnp.asarray(x)
    all_axes = list(range(x.ndim))
    if permutation is not None and sorted(permutation) != all_axes:
        raise InputError(f"permutation must hold each of the axes {all_axes} once, but it is {list(permutation)}.")
    return jnp.transpose(x, permutation)


def _widen(x: Array) -> tuple[Float[Array, "..."], jnp.dtype]:
    """Return `x` in at least float32, and the dtype that a result computed from `x` should have."""
    x = jnp.asarray(x)
    result_dtype = x.dtype if jnp.issubdtype(x.dtype, jnp.floating) else jnp.dtype(jnp.float32)
    working_dtype = result_dtype if result_dtype.itemsize >= 4 else jnp.float32
    return x.astype(working_dtype), result_dtype


def _log(x: Float[Array, "..."]) -> Float[Array, "..."]:
    """Compute `log(x)`, with a gradient of zero instead of infinity where `x` is zero."""
    is_zero = x == 0
    # `jnp.where` multiplies the gradient of the unused branch by zero, so that gradient must be finite.
    nonzero = jnp.where(is_zero, 1.0, x)
    return jnp.where(is_zero, -jnp.inf, jnp.log(nonzero))


def _checked_axes(axes: Axes, ndim: int) -> tuple[int, ...]:
    """Return `axes` as a sorted tuple of non-negative axes."""
    if axes is None:
        return tuple(range(ndim))
    given = [axes] if isinstance(axes, int) else list(axes)
    distinct = {axis % ndim for axis in given if -ndim <= axis < ndim}
    if len(distinct) != len(given):
        raise InputError(f"axes must be distinct axes of an array with {ndim} dimensions, but they are {given}.")
    return tuple(sorted(distinct))
