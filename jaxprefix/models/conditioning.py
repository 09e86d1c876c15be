"""What a model reads besides its tokens. Only Huginn has any such input: its initial latent state."""

import functools
import math
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, ArrayLike, Float, Int

from jaxprefix.compiling import is_traced
from jaxprefix.errors import InputError
from jaxprefix.models.architecture import Architecture
from jaxprefix.sharding import resize_lanes

__all__ = ["Conditioning"]

_FIRST_BATCH = 2**31  # A run's key is folded with smaller numbers to sample.


class Conditioning(struct.PyTreeNode):
    """An input that is as much a part of a prefix as its tokens. Code outside the model carries it, and never opens it.

    Attributes:
        latent: One key for all rows, a key for each row or token, the states themselves, or None.
    """

    latent: Array | None = None

    @classmethod
    def of(cls, arch: Architecture, given: "ArrayLike | Conditioning | None", shape: tuple[int, ...]) -> Self:
        """Check a caller's `latent` argument for tokens of the `shape` `[B, S]`. By default it is the key of seed 0."""
        value = given.latent if isinstance(given, Conditioning) else given
        if not arch.has_latent:
            if value is not None:
                raise InputError("This model has no latent state, so it takes no `latent`.")
            return cls()
        latent = jax.random.key(0) if value is None else jnp.asarray(value)
        if latent.dtype == jnp.uint32:
            latent = jax.random.wrap_key_data(latent)
        if _is_key(latent) and latent.shape in ((), shape[:1]):
            return cls(latent[:, None] if latent.ndim else latent)
        if not _is_key(latent) and latent.shape == (*shape, arch.hidden_size):
            return cls(latent.astype(jnp.float32))
        raise InputError(
            f"latent must be a key, one key for each of the {shape[0]} rows, or states of the shape "
            f"{(*shape, arch.hidden_size)}; got {latent.dtype} of the shape {latent.shape}."
        )

    @classmethod
    def for_sampling(cls, arch: Architecture, given: "ArrayLike | Conditioning | None", rows: int) -> Self:
        """Check a caller's `latent` argument for rows that will grow, and whose states so cannot be given."""
        conditioning = cls.of(arch, given, (rows, 1))
        if not conditioning.extends:
            raise InputError("Sampling takes its latent as a key, or as one key for each row, and not as states.")
        return conditioning.at(np.arange(rows))

    @classmethod
    def of_batch(cls, arch: Architecture, seed: int, batch: int) -> Self:
        """Draw what the rows of a run's batch share."""
        if not arch.has_latent:
            return cls()
        return cls(jax.random.fold_in(jax.random.key(seed), _FIRST_BATCH + batch))

    @property
    def is_empty(self) -> bool:
        """Whether the model reads nothing but its tokens."""
        return self.latent is None

    @property
    def is_shared(self) -> bool:
        """Whether all rows have the same, so that equal tokens make equal prefixes."""
        return self.latent is None or not self.latent.ndim

    @property
    def extends(self) -> bool:
        """Whether it also covers any tokens that follow its rows."""
        return self.latent is None or _is_key(self.latent)

    def split(self, rows: int) -> Self:
        """Draw, from what all rows share, one for each of `rows`."""
        if self.latent is None:
            return self
        return self.replace(latent=jax.random.split(self.latent, rows))

    def at(self, rows: Int[np.ndarray | Array, " n"], positions: Int[np.ndarray, " n"] | int = 0) -> Self:
        """Pick that of each of some rows, or of some tokens."""
        latent = self.latent
        if latent is None or not latent.ndim:
            return self
        if latent.ndim == 1:
            return self.replace(latent=latent[rows])
        return self.replace(latent=latent[rows, 0 if _is_key(latent) else positions])

    def resized(self, slots: int) -> Self:
        """Cut that of a microbatch's tokens to the first `slots` of each lane."""
        if self.latent is None or not self.latent.ndim:
            return self
        return self.replace(latent=resize_lanes(self.latent, slots, axis=0))

    def kinds(self) -> Int[np.ndarray, "..."] | int:
        """Number the rows or the positions, so that two get the same number only if they are conditioned alike."""
        if self.latent is None or not self.latent.ndim:
            return 0
        values = np.ascontiguousarray(jax.random.key_data(self.latent) if _is_key(self.latent) else self.latent)
        as_bytes = values.view(f"V{values.shape[-1] * values.itemsize}")
        return np.unique(as_bytes, return_inverse=True)[1].reshape(values.shape[:-1])

    def first_alike(self, rows: int) -> Int[np.ndarray, " rows"]:
        """Give each row the number of the first row that is known to be conditioned as it is."""
        if self.is_shared:
            return np.zeros(rows, int)
        if is_traced(self):
            return np.arange(rows)
        kinds = np.asarray(self.kinds())
        return np.unique(kinds, return_index=True)[1][kinds]

    def initial_state(self, positions: Int[Array, "*tokens"], width: int) -> Float[Array, "*tokens D"]:
        """Take the given states, or draw each from its key and position alone, so that batching cannot change it."""
        assert self.latent is not None
        if not _is_key(self.latent):
            return self.latent
        keys = jax.vmap(jax.random.fold_in)(jnp.broadcast_to(self.latent, positions.shape).ravel(), positions.ravel())
        draws = jax.vmap(functools.partial(jax.random.truncated_normal, lower=-3, upper=3, shape=(width,)))(keys)
        return math.sqrt(0.4) * draws.reshape(*positions.shape, width)


def _is_key(latent: Array) -> bool:
    return jnp.issubdtype(latent.dtype, jax.dtypes.prng_key)
