"""A content hash of arrays that costs one read of them and does not depend on their sharding."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PyTree, UInt32

from jaxprefix.compiling import compiled

__all__ = ["fingerprints"]


@compiled()
def fingerprints(tree: PyTree[Array]) -> UInt32[Array, "leaves 2"]:
    """Hash each leaf's bits to 64 bits. This guards against accidents; it is not cryptographic."""
    return jnp.stack([_fingerprint(leaf) for leaf in jax.tree.leaves(tree)])


def _fingerprint(x: Array) -> UInt32[Array, "2"]:
    if x.dtype == bool:
        x = x.astype(jnp.uint8)
    bits = lax.bitcast_convert_type(lax.stop_gradient(x), jnp.dtype(f"uint{8 * min(x.dtype.itemsize, 4)}"))
    bits = jnp.atleast_1d(bits).astype(jnp.uint32)
    place = _places(bits.shape)
    # Wrapping sums are exact in any order. One variadic reduce keeps XLA from materialising either half.
    high = _mix(bits ^ place)
    low = _mix((bits + np.uint32(0x7F4A7C15)) * np.uint32(0x9E3779B1) + place)
    zero = np.uint32(0)
    sums = lax.reduce((high, low), (zero, zero), lambda a, b: (a[0] + b[0], a[1] + b[1]), range(bits.ndim))
    return jnp.stack(sums)


def _places(shape: tuple[int, ...]) -> UInt32[Array, "..."]:
    """A pseudo-random word for each element's place; rows are mixed apart, as a flat index would wrap at 2**32."""
    row = jnp.zeros(shape, jnp.uint32)
    for axis, size in enumerate(shape[:-1]):
        row = row * np.uint32(size) + lax.broadcasted_iota(jnp.uint32, shape, axis)
    return _mix(_mix(row + np.uint32(0x9E3779B9)) + lax.broadcasted_iota(jnp.uint32, shape, len(shape) - 1))


def _mix(x: UInt32[Array, "..."]) -> UInt32[Array, "..."]:
    """MurmurHash3's 32-bit finaliser, a bijection."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
