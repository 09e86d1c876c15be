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
    """The angle per position of each pair of channels, and a factor on the rotated vectors.

    Attributes:
        adjacent: Pair `j` is the channels `(2j, 2j + 1)`, and not `(j, j + d/2)`.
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
        # In float32, as transformers computes them: at long positions the rounding shows in the logits.
        exponents = np.arange(0, head_dim, 2, dtype=np.float32) / head_dim
        unscaled = 1 / (float(settings["rope_theta"]) ** exponents.astype(float)).astype(np.float32)
        try:
            frequencies, gain = _SCALINGS[kind](unscaled, settings)
        except KeyError as missing:
            raise InputError(f"rope_type {kind!r} needs the setting {missing}.") from None
        return cls(tuple(frequencies.tolist()), gain)

    def tables(self, positions: Int[Array, "*tokens"]) -> Float[Array, "*tokens 2 pairs"]:
        """The cosine and sine of each position's angles."""
        # A matrix product would allow an accelerator to round the positions.
        frequencies = jnp.broadcast_to(
            np.array(self.frequencies, np.float32), (*positions.shape, len(self.frequencies))
        )
        angles = positions.astype(jnp.float32)[..., None] * frequencies
        return self.gain * jnp.stack([jnp.cos(angles), jnp.sin(angles)], axis=-2)

    def rotate(
        self, x: Float[Array, "*tokens H d"], rope_tables: Float[Array, "*tokens 2 pairs"]
    ) -> Float[Array, "..."]:
        """Rotate each pair of channels of every head. The pairs come out in split halves, which no score can tell."""
        a, b = (x[..., ::2], x[..., 1::2]) if self.adjacent else jnp.split(x, 2, axis=-1)
        cos, sin = jnp.split(rope_tables, 2, axis=-2)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)


def _llama3(frequencies: np.ndarray, settings: Settings) -> tuple[np.ndarray, float]:
    """Slow the pairs that turn few times within the original context, and blend in between."""
    cycles = settings["original_max_position_embeddings"] * frequencies / (2 * math.pi)
    low, high = settings["low_freq_factor"], settings["high_freq_factor"]
    kept = np.clip((cycles - low) / (high - low), 0, 1)
    return frequencies * (kept + (1 - kept) / settings["factor"]), 1.0


def _yarn(frequencies: np.ndarray, settings: Settings) -> tuple[np.ndarray, float]:
    """YaRN (Peng et al., 2023): blend over pair indices, and sharpen attention."""
    pairs, factor = len(frequencies), float(settings["factor"])

    def pair_with(cycles: float) -> float:
        positions_per_radian = settings["original_max_position_embeddings"] / (2 * math.pi * cycles)
        return pairs * math.log(positions_per_radian, settings["rope_theta"])

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    low, high = pair_with(settings.get("beta_fast") or 32), pair_with(settings.get("beta_slow") or 1)
    if settings.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * pairs - 1)
    slowed = np.clip((np.arange(pairs) - low) / (high - low or 1e-3), 0, 1)
    weights = settings.get("mscale"), settings.get("mscale_all_dim")
    default_gain = gain(weights[0]) / gain(weights[1]) if weights[0] and weights[1] else gain(1)
    return frequencies * (1 - slowed + slowed / factor), settings.get("attention_factor") or default_gain


_SCALINGS: dict[str, Callable[[np.ndarray, Settings], tuple[np.ndarray, float]]] = {
    "default": lambda frequencies, _: (frequencies, 1.0),
    # Dynamic scaling only begins past max_position_embeddings, where sequences are refused.
    "dynamic": lambda frequencies, _: (frequencies, 1.0),
    "linear": lambda frequencies, settings: (frequencies / settings["factor"], 1.0),
    "llama3": _llama3,
    "yarn": _yarn,
}
