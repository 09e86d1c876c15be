"""Draw a token from logits."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from jaxprefix.errors import InputError

__all__ = ["Sampler", "sample"]

_RUN = 256  # Words.


@dataclasses.dataclass(frozen=True)
class Sampler:
    """A temperature and the filters that follow it, in transformers' order. See `sample`."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0

    @classmethod
    def of(cls, temperature: float, top_k: int, top_p: float, min_p: float) -> "Sampler":
        """Also takes scalar arrays, such as a schedule gives."""
        return cls(float(temperature), int(top_k), float(top_p), float(min_p))

    def __post_init__(self) -> None:
        for name, allowed, is_allowed in (
            ("temperature", "finite and at least 0", 0 <= self.temperature < math.inf),
            ("top_k", "at least 0", self.top_k >= 0),
            ("top_p", "above 0 and at most 1", 0 < self.top_p <= 1),
            ("min_p", "from 0 to 1", 0 <= self.min_p <= 1),
        ):
            if not is_allowed:
                raise InputError(f"{name} must be {allowed}, got {getattr(self, name)}.")

    @functools.partial(jax.jit, static_argnums=0)
    def draw(self, logits: Float[Array, "... V"], uniform: Float[Array, "..."]) -> Int[Array, "..."]:
        """Invert the cumulative distribution at `uniform`, which may be anything from 0 to 1 inclusive."""
        if self.temperature == 0:
            return logits.argmax(axis=-1)
        # Finding a run of words, and then one of them, spares a prefix sum over the whole vocabulary.
        weights, size = self._weights(logits), min(_RUN, logits.shape[-1])
        padded = jnp.pad(weights, [(0, 0)] * uniform.ndim + [(0, -weights.shape[-1] % size)])
        runs = padded.reshape(*uniform.shape, padded.shape[-1] // size, size)
        run, within = _invert(runs.sum(axis=-1), uniform)
        return run * size + _invert(jnp.take_along_axis(runs, run[..., None, None], axis=-2)[..., 0, :], within)[0]

    def entropy(self, logits: Float[Array, "... V"]) -> Float[Array, "..."]:
        """In nats, before any filter. Greedy decoding reports it at the temperature 1."""
        weights = jnp.exp(scaled := self._scaled(logits))
        total = weights.sum(axis=-1)
        return jnp.log(total) - (weights * scaled).sum(axis=-1) / total

    def _scaled(self, logits: Float[Array, "... V"]) -> Float[Array, "... V"]:
        return (logits - logits.max(axis=-1, keepdims=True)) / (self.temperature or 1)

    def _weights(self, logits: Float[Array, "... V"]) -> Float[Array, "... V"]:
        """Unnormalised probabilities: 1 for the likeliest token, and 0 for those that are filtered out."""
        logits = logits.astype(jnp.float32)
        weights = jnp.exp(self._scaled(logits))
        if 0 < self.top_k < logits.shape[-1]:
            weights = jnp.where(logits >= lax.top_k(logits, self.top_k)[0][..., -1:], weights, 0)
        if self.top_p < 1:
            weights = jnp.where(weights >= _nucleus_floor(weights, self.top_p), weights, 0)
        return jnp.where(weights >= self.min_p, weights, 0)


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
        temperature: Divides the logits; 0 takes the likeliest token.
        top_k: Keep the `top_k` likeliest tokens; 0 keeps all.
        top_p: Then keep the fewest that hold this share of what is left. Like `top_k`, it keeps ties together.
        min_p: Then keep those at least this many times as likely as the likeliest.
    """
    logits = jnp.asarray(logits)
    return Sampler.of(temperature, top_k, top_p, min_p).draw(logits, jax.random.uniform(key, logits.shape[:-1]))


def _invert(weights: Float[Array, "... n"], share: Float[Array, "..."]) -> tuple[Int[Array, "..."], Array]:
    """The entry that lies at `share` of the total weight, and at which share of its own weight that point is."""
    # A parallel prefix sum rounds unevenly, and can step up at an entry of weight 0, so those are ruled out.
    cumulative = jnp.where(weights > 0, jnp.cumsum(weights, axis=-1), -1)
    point = share * cumulative.max(axis=-1)
    index = (cumulative >= point[..., None]).argmax(axis=-1)
    end, weight = (jnp.take_along_axis(x, index[..., None], axis=-1)[..., 0] for x in (cumulative, weights))
    return index, jnp.clip(1 - (end - point) / weight, 0, 1)


def _nucleus_floor(weights: Float[Array, "... V"], share: float) -> Float[Array, "... 1"]:
    """Find the largest weight such that those at least as large hold `share` of the total.

    Positive floats order as their bits do, so it is found a bit at a time, which is far cheaper than a sort.
    """
    wanted = share * weights.sum(axis=-1, keepdims=True)

    def try_bit(floor: Array, bit: Array) -> tuple[Array, None]:
        held = jnp.where(weights >= (floor | bit).view(jnp.float32), weights, 0).sum(axis=-1, keepdims=True)
        return jnp.where(held >= wanted, floor | bit, floor), None

    bits = 1 << jnp.arange(29, -1, -1, dtype=jnp.int32)  # No weight exceeds 1, whose top two bits are 0.
    return lax.scan(try_bit, jnp.zeros(wanted.shape, jnp.int32), bits)[0].view(jnp.float32)
