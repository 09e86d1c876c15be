"""Rotary position embeddings, and the ways that Hugging Face configs spell and scale them."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxprefix.errors import InputError, UnsupportedError
from jaxprefix.models.config_keys import context_length, head_size

__all__ = ["Rope", "RopeTables", "rotate"]

Settings = Mapping[str, Any]

RopeTables = Float[Array, "*tokens 2 pairs"]
"""The cosine and the sine of the angle by which each pair of channels is turned."""


@dataclasses.dataclass(frozen=True)
class Rope:
    """The settings of a rotary embedding.

    Attributes:
        frequencies: For each pair of channels, the angle that it turns by from one position to the next. If a head has
            more pairs, the others are not turned.
        gain: A factor on the rotated vectors.
        max_length: The largest number of tokens that a sequence may have.
    """

    frequencies: tuple[float, ...]
    gain: float
    max_length: int

    @classmethod
    def from_config(cls, config: Settings, *, partial: bool = False) -> Self:
        """Read `rope_parameters` (transformers 5), or `rope_theta` and `rope_scaling` (transformers 4).

        Args:
            partial: Whether the family heeds `partial_rotary_factor`. Otherwise that key is refused.
        """
        settings = {
            "rope_theta": config.get("rope_theta") or 10_000.0,
            "partial_rotary_factor": config.get("partial_rotary_factor"),
            "max_position_embeddings": context_length(config),
            "original_max_position_embeddings": context_length(config),
            **(config.get("rope_scaling") or config.get("rope_parameters") or {}),
        }
        if "original_max_position_embeddings" in config:
            settings["original_max_position_embeddings"] = config["original_max_position_embeddings"]
        kind = settings.get("rope_type") or settings.get("type") or "default"
        if kind not in _SCALINGS:
            raise UnsupportedError(f"rope_type {kind!r} is not implemented; these are: {', '.join(_SCALINGS)}.")
        fraction = settings["partial_rotary_factor"] or 1
        if fraction != 1 and not partial:
            raise UnsupportedError(f"partial_rotary_factor={fraction} is not implemented for this family.")
        if any(isinstance(value, Mapping) for value in settings.values()):
            raise UnsupportedError("rope_parameters for each layer type are not implemented for this family.")

        # The frequencies are rounded to float32 as in transformers, because far positions show it in the logits.
        channels = int(head_size(config) * fraction)
        exponents = np.arange(0, channels, 2, dtype=np.float32) / channels
        positions_per_radian = float(settings["rope_theta"]) ** exponents.astype(float)
        unscaled = 1 / positions_per_radian.astype(np.float32)
        try:
            frequencies, gain = _SCALINGS[kind](unscaled, settings)
        except KeyError as missing:
            raise InputError(f"rope_type {kind!r} needs the setting {missing}.") from None
        return cls(tuple(frequencies.tolist()), gain, _max_length(kind, settings))

    @classmethod
    def of_layer_type(cls, config: Settings, layer_type: str, theta: float) -> Self:
        """Read the rope of one type of layer, in a family where each has its own.

        `theta` is used if `rope_parameters` does not give one. `rope_scaling` acts only on "full_attention".
        """
        by_layer_type = config.get("rope_parameters") or {}
        settings = {"rope_theta": theta, **(by_layer_type.get(layer_type) or {})}
        if "rope_theta" in by_layer_type or "rope_type" in by_layer_type:
            raise InputError(f"In this family, rope_parameters holds settings for each layer type, like {layer_type}.")
        if layer_type == "full_attention":
            settings |= config.get("rope_scaling") or {}
        return cls.from_config({**config, "rope_scaling": settings})

    def tables(self, positions: Int[Array, "*tokens"]) -> RopeTables:
        """Compute the cosine and sine of each position's angles."""
        shape = (*positions.shape, len(self.frequencies))
        frequencies = jnp.broadcast_to(np.array(self.frequencies, np.float32), shape)
        # This is not written as a matrix product, in which an accelerator might round the positions.
        angles = positions.astype(jnp.float32)[..., None] * frequencies
        return self.gain * jnp.stack([jnp.cos(angles), jnp.sin(angles)], axis=-2)

    def switched_off(self) -> Self:
        """Give a rope whose tables have the same shape, and turn nothing."""
        return dataclasses.replace(self, frequencies=(0.0,) * len(self.frequencies), gain=1.0)


def rotate(x: Float[Array, "*tokens H d"], rope_tables: RopeTables, adjacent: bool) -> Float[Array, "*tokens H d"]:
    """Rotate the first channels of every head, in as many pairs as the tables have.

    Pair `j` is the channels `(j, j + pairs)`, or `(2j, 2j + 1)` if they are `adjacent`. Adjacent pairs come out as
    split halves. Queries and keys are reordered alike, so their scores do not change.
    """
    turned, unturned = jnp.split(x, [2 * rope_tables.shape[-1]], axis=-1)
    if adjacent:
        a = turned[..., ::2]
        b = turned[..., 1::2]
    else:
        a, b = jnp.split(turned, 2, axis=-1)
    cos, sin = jnp.split(rope_tables, 2, axis=-2)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin, unturned], axis=-1)


def _max_length(kind: str, settings: Settings) -> int:
    stated = settings["max_position_embeddings"]
    original = settings["original_max_position_embeddings"]
    if kind == "yarn":
        # Qwen's model cards switch YaRN on, and leave max_position_embeddings as it was.
        return max(stated, int(settings["factor"] * original))
    if kind == "longrope" and settings.get("long_factor") != settings["short_factor"]:
        return min(stated, original)
    return stated


def _llama3(frequencies: np.ndarray, settings: Settings) -> tuple[np.ndarray, float]:
    """Slow down the pairs that turn only a few times in the original context, keep the fast ones, and blend between."""
    cycles = settings["original_max_position_embeddings"] * frequencies / (2 * math.pi)
    low = settings["low_freq_factor"]
    high = settings["high_freq_factor"]
    kept = np.clip((cycles - low) / (high - low), 0, 1)
    return frequencies * (kept + (1 - kept) / settings["factor"]), 1.0


def _yarn(frequencies: np.ndarray, settings: Settings) -> tuple[np.ndarray, float]:
    """Apply YaRN (Peng et al., 2023), which blends by the index of the pair, and also sharpens attention."""
    pairs = len(frequencies)
    factor = float(settings["factor"])

    def pair_with(cycles: float) -> float:
        """Find the fractional index of the pair that turns this many times in the original context."""
        positions_per_radian = settings["original_max_position_embeddings"] / (2 * math.pi * cycles)
        return pairs * math.log(positions_per_radian, settings["rope_theta"])

    low = pair_with(settings.get("beta_fast") or 32)
    high = pair_with(settings.get("beta_slow") or 1)
    if settings.get("truncate", True):
        low = math.floor(low)
        high = math.ceil(high)
    low = max(low, 0)
    high = min(high, 2 * pairs - 1)
    ramp_length = 1e-3 if high == low else high - low
    slowed = np.clip((np.arange(pairs) - low) / ramp_length, 0, 1)
    return frequencies * (1 - slowed + slowed / factor), _yarn_gain(settings, factor)


def _yarn_gain(settings: Settings, factor: float) -> float:
    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    if settings.get("attention_factor"):
        return settings["attention_factor"]
    if settings.get("mscale") and settings.get("mscale_all_dim"):
        return gain(settings["mscale"]) / gain(settings["mscale_all_dim"])
    return gain(1)


def _longrope(frequencies: np.ndarray, settings: Settings) -> tuple[np.ndarray, float]:
    """Slow down each pair by its `short_factor`. `long_factor` is for longer sequences than `_max_length` allows."""
    slowdowns = np.array(settings["short_factor"], np.float32)
    if slowdowns.shape != frequencies.shape:
        raise InputError(f"short_factor must have {len(frequencies)} numbers, one for each rotated pair of channels.")
    original = settings["original_max_position_embeddings"]
    factor = settings.get("factor") or settings["max_position_embeddings"] / original
    gain = settings.get("attention_factor") or math.sqrt(1 + math.log(max(factor, 1), original))
    return frequencies / slowdowns, gain


_SCALINGS: dict[str, Callable[[np.ndarray, Settings], tuple[np.ndarray, float]]] = {
    "default": lambda frequencies, _: (frequencies, 1.0),
    # Dynamic scaling only begins past max_position_embeddings, where sequences are refused.
    "dynamic": lambda frequencies, _: (frequencies, 1.0),
    "linear": lambda frequencies, settings: (frequencies / settings["factor"], 1.0),
    "llama3": _llama3,
    "longrope": _longrope,
    "yarn": _yarn,
}
