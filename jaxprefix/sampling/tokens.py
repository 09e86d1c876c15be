"""Draw a token from logits."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from jaxprefix.compiling import is_traced
from jaxprefix.errors import InputError
from jaxprefix.kernels.filters import Filters

__all__ = ["as_temperature", "draw", "sample"]

_RUN = 256  # Entries of the vocabulary.


def sample(
    key: PRNGKeyArray,
    logits: Float[ArrayLike, "... V"],
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
) -> Int[Array, "..."]:
    """Draw a token for each row of `logits`. A token of probability zero is never drawn.

    Args:
        key: The source of the randomness.
        logits: One for each entry of the vocabulary, on the last axis.
        temperature: Divides the logits; 0 takes the likeliest token.
        top_k: Keep the `top_k` likeliest tokens; 0 keeps all.
        top_p: Then keep the fewest that hold this share of what is left. Like `top_k`, it keeps ties together.
        min_p: Then keep those at least this many times as likely as the likeliest.

    Example:
        >>> jp.sample(jax.random.key(0), [[0.0, 9.0, 1.0]], top_k=1).tolist()
        [1]
    """
    logits = jnp.asarray(logits)
    uniform = jax.random.uniform(key, logits.shape[:-1])
    return _sample(logits, uniform, as_temperature(temperature), Filters.of(top_k, top_p, min_p))


def as_temperature(temperature: ArrayLike) -> Any:
    """Check a caller's temperature, and make it array data, so that another value compiles nothing."""
    if is_traced(temperature):
        return jnp.asarray(temperature, jnp.float32)
    value = np.float32(temperature)  # type: ignore[arg-type]
    if not 0 <= value < math.inf:
        raise InputError(f"temperature must be finite and at least 0, got {temperature}.")
    return value


@functools.partial(jax.jit, static_argnums=3)
def _sample(logits: Array, uniform: Array, temperature: Float[Array, ""], filters: Filters) -> Array:
    is_greedy = temperature == 0
    logits = logits.astype(jnp.float32)
    shifted = (logits - logits.max(axis=-1, keepdims=True)) / jnp.where(is_greedy, 1, temperature)
    weights = jnp.where(filters.kept(shifted), jnp.exp(shifted), 0)
    return draw(weights, shifted == 0, uniform[..., None], is_greedy)[..., 0]


def draw(
    weights: Float[Array, "... V"],
    is_likeliest: Bool[Array, "... V"],
    uniform: Float[Array, "... n"],
    is_greedy: Bool[Array, ""],
) -> Int[Array, "... n"]:
    """Invert the cumulative distribution of `weights` at each `uniform`, which may be anything from 0 to 1 inclusive.

    A greedy draw is the first of the likeliest tokens.
    """
    weights = jnp.where(is_greedy, is_likeliest.astype(weights.dtype), weights)
    uniform = jnp.where(is_greedy, 0, uniform)
    # Finding a run of words, and then one of them, spares a prefix sum over the whole vocabulary.
    *batch, words = weights.shape
    size = min(_RUN, words)
    padded = jnp.pad(weights, [(0, 0)] * len(batch) + [(0, -words % size)])
    runs = padded.reshape(*batch, padded.shape[-1] // size, size)
    run, within = _invert(runs.sum(axis=-1)[..., None, :], uniform)
    word, _ = _invert(jnp.take_along_axis(runs, run[..., None], axis=-2), within)
    return run * size + word


def _invert(weights: Float[Array, "... #n k"], share: Float[Array, "... n"]) -> tuple[Int[Array, "... n"], Array]:
    """The entry that lies at `share` of the total weight, and at which share of its own weight that point is."""
    # A parallel prefix sum rounds unevenly, and can step up at an entry of weight 0, so those are ruled out.
    cumulative = jnp.where(weights > 0, jnp.cumsum(weights, axis=-1), -1)
    point = share * cumulative.max(axis=-1)
    index = (cumulative >= point[..., None]).argmax(axis=-1)
    end = jnp.take_along_axis(cumulative, index[..., None], axis=-1)[..., 0]
    weight = jnp.take_along_axis(weights, index[..., None], axis=-1)[..., 0]
    return index, jnp.clip(1 - (end - point) / weight, 0, 1)
