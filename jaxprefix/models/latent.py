"""Huginn's initial latent state, which is as much a part of a prefix as its tokens."""

import functools
import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from jaxprefix.errors import InputError
from jaxprefix.models.architecture import Architecture

__all__ = ["Latent", "as_latent", "initial_state", "is_key"]

Latent = Array | None
"""One key for all rows, `[B, 1]` keys, the states `[B, S, D]` themselves, or None for a model that has none."""


def is_key(latent: Array) -> bool:
    return jnp.issubdtype(latent.dtype, jax.dtypes.prng_key)


def as_latent(arch: Architecture, given: ArrayLike | None, shape: tuple[int, ...]) -> Latent:
    """Check the `latent` argument for tokens of `shape`, `[B, S]`. By default it is the key of seed 0."""
    if not arch.has_latent:
        if given is not None:
            raise InputError("This model has no latent state, so it takes no `latent`.")
        return None
    latent = jax.random.key(0) if given is None else jnp.asarray(given)
    latent = jax.random.wrap_key_data(latent) if latent.dtype == jnp.uint32 else latent
    if is_key(latent) and latent.shape in ((), shape[:1]):
        return latent[:, None] if latent.ndim else latent
    if not is_key(latent) and latent.shape == (*shape, arch.hidden_size):
        return latent.astype(jnp.float32)
    raise InputError(
        f"latent must be a key, one key for each of the {shape[0]} rows, or states of the shape "
        f"{(*shape, arch.hidden_size)}; got {latent.dtype} of the shape {latent.shape}."
    )


def initial_state(latent: Array, positions: Int[Array, "*tokens"], width: int) -> Float[Array, "*tokens D"]:
    """Take the given states, or draw each from its key and position alone, so that batching cannot change it."""
    if not is_key(latent):
        return latent
    keys = jax.vmap(jax.random.fold_in)(jnp.broadcast_to(latent, positions.shape).ravel(), positions.ravel())
    draws = jax.vmap(functools.partial(jax.random.truncated_normal, lower=-3, upper=3, shape=(width,)))(keys)
    return math.sqrt(0.4) * draws.reshape(*positions.shape, width)
