"""Carry a gradient's stamp through `jax.tree.map` and `jax.jit`, as one more leaf that counts for nothing.

A stamp must be array data, or every step would recompile a function that takes a gradient. But a tree's leaves are
scaled, summed and measured together. So the stamp's bits are written as the signs of numbers so small that their
squares are 0 in float32. No norm sees them. Scaling, clipping and adding gradients of one model state keep the signs
readable, while adding gradients of two states leaves numbers of unequal size.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxprefix.binding.stamp import Identity, Stamp
from jaxprefix.compiling import compiled

__all__ = ["Opened", "opened", "sealed"]

_SIZE = 2.0**-80
_LARGEST = 2.0**-40  # A larger number was not scaled from a seal.
_SHIFTS = np.arange(32, dtype=np.uint32)[None]
_HEADER = 3  # A positive and a negative number to compare the others with, and `Stamp.valid`.


class Opened(NamedTuple):
    """What a seal says after arithmetic has been done on it.

    Attributes:
        stamp: It is `valid` only if the seal could be read.
        is_erased: Whether the seal was overwritten, for example with zeros or noise, and so says nothing at all.
    """

    stamp: Stamp
    is_erased: Bool[Array, ""]


@compiled()
def sealed(stamp: Stamp) -> Float[Array, " bits"]:
    """Write `stamp` as a leaf."""
    words = jnp.concatenate([stamp.lineage, stamp.versions, stamp.fingerprints.ravel()])
    bits = (words[:, None] >> _SHIFTS) & 1 == 1
    header = jnp.stack([jnp.array(True), jnp.array(False), stamp.valid])
    return jnp.where(jnp.concatenate([header, bits.ravel()]), np.float32(_SIZE), np.float32(-_SIZE))


@compiled(static=["identity"])
def opened(identity: Identity, seal: Float[Array, " bits"]) -> Opened:
    """Read the stamp of a model of this `identity` back."""
    seal = seal.astype(jnp.float32)
    sizes = jnp.abs(seal)
    bits = seal == seal[0]
    is_readable = (sizes == sizes[0]).all() & (sizes[0] > 0) & ~bits[1]
    is_erased = ~is_readable & ((seal == seal[0]).all() | ~(sizes.max() < _LARGEST))

    words = (bits[_HEADER:].reshape(-1, 32).astype(jnp.uint32) << _SHIFTS).sum(axis=1, dtype=jnp.uint32)
    lineage, versions, fingerprints = jnp.split(words, [2, 2 + len(identity.leaves)])
    return Opened(Stamp(identity, lineage, versions, fingerprints.reshape(-1, 2), is_readable & bits[2]), is_erased)
