"""Rotary position embeddings, and the ways that Hugging Face configs spell and scale them."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxprefix.errors import InputError, UnsupportedError

__all__ = ["Rope"]

Settings = Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class Rope:
    """The settings of a rotary embedding.

    Attributes:
        frequencies: For each pair of channels, the angle that it turns by from one position to the next.
        gain: A factor on the rotated vectors.
        adjacent: Whether pair `j` is the channels `(2j, 2j + 1)`. Otherwise it is `(j, j + d/2)`.
    """

    frequencies: tuple[float, ...]
    gain: float = 1.0
    adjacent: bool = False

    @classmethod
    def from_config(cls, config: Settings, head_dim: int) -> Self:
        """Read `rope_parameters` (transformers 5), or `rope_theta` and `rope_scaling` (transformers 4)."""
        settings = {
            "rope_theta": config.get("rope_theta") or 10_000.0,
            "partial_rotary_factor": config.get("partial_rotary_factor"),
            "original_max_position_embeddings": config["max_position_embeddings"],
            **(config.get("rope_scaling") or config.get("rope_parameters") or {}),
        }
        if "original_max_position_embeddings" in config:
            settings["original_max_position_embeddings"] = config["original_max_position_embeddings"]
        kind = settings.get("rope_type") or settings.get("type") or "default"
        if kind not in _SCALINGS:
            raise UnsupportedError(f"rope_type {kind!r} is not implemented; these are: {', '.join(_SCALINGS)}.")
        if settings["partial_rotary_factor"] not in (None, 1):
            raise UnsupportedError(f"partial_rotary_factor={settings['partial_rotary_factor']} is not implemented.")
        if any(isinstance(value, Mapping) for value in settings.values()):
            raise UnsupportedError("rope_parameters for each layer type are not implemented.")

        # The frequencies are rounded to float32 as in transformers, because far positions show it in the logits.
        exponents = np.arange(0, head_dim, 2, dtype=np.float32) / head_dim
        positions_per_radian = float(settings["rope_theta"]) ** exponents.astype(float)
        unscaled = 1 / positions_per_radian.astype(np.float32)
        try:
            frequencies, gain = _SCALINGS[kind](unscaled, settings)
        except KeyError as missing:
            raise InputError(f"rope_type {kind!r} needs the setting {missing}.") from None
        return cls(tuple(frequencies.tolist()), gain)

    def tables(self, positions: Int[Array, "*tokens"]) -> Float[Array, "*tokens 2 pairs"]:
        """Compute the cosine and sine of each position's angles."""
        shape = (*positions.shape, len(self.frequencies))
        frequencies = jnp.broadcast_to(np.array(self.frequencies, np.float32), shape)
        # This is not written as a matrix product, in which an accelerator might round the positions.
        angles = positions.astype(jnp.float32)[..., None] * frequencies
        return self.gain * jnp.stack([jnp.cos(angles), jnp.sin(angles)], axis=-2)

    def rotate(
        self, x: Float[Array, "*tokens H d"], rope_tables: Float[Array, "*tokens 2 pairs"]
    ) -> Float[Array, "..."]:
        """Rotate each pair of channels of every head.

        Adjacent pairs come out as split halves. Queries and keys are reordered alike, so their scores do not change.
        """
        if self.adjacent:
            a = x[..., ::2]
            b = x[..., 1::2]
        else:
            a, b = jnp.split(x, 2, axis=-1)
        cos, sin = jnp.split(rope_tables, 2, axis=-2)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)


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


_SCALINGS: dict[str, Callable[[np.ndarray, Settings], tuple[np.ndarray, float]]] = {
    "default": lambda frequencies, _: (frequencies, 1.0),
    # Dynamic scaling only begins past max_position_embeddings, where sequences are refused.
    "dynamic": lambda frequencies, _: (frequencies, 1.0),
    "linear": lambda frequencies, settings: (frequencies / settings["factor"], 1.0),
    "llama3": _llama3,
    "yarn": _yarn,
}
