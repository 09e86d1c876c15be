"""What all acoustic models offer."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

__all__ = ["AcousticModel", "Acoustics", "frame_mask"]


@dataclasses.dataclass(frozen=True)
class Acoustics:
    """What a model hears and what it scores.

    Attributes:
        num_mel_bins: The model reads filter banks, 100 a second, or the waveform if this is None.
        hop: How many of those inputs it moves on for each frame of scores.
        hf_config: The config that this was read from, as JSON, kept for export.
    """

    vocab_size: int
    sampling_rate: int
    num_mel_bins: int | None
    hop: int
    hf_config: str = dataclasses.field(repr=False)

    @property
    def frame_seconds(self) -> float:
        return self.hop / (100 if self.num_mel_bins else self.sampling_rate)


class AcousticModel(nn.Module):
    """A subclass's `__call__(inputs, lengths)` gives logits `[B, T, V]` that do not depend on the padding."""

    arch: Acoustics

    @nn.nowrap
    def frames(self, lengths: Any) -> Any:
        """How many frames of scores there are for inputs of these lengths."""
        raise NotImplementedError

    @nn.nowrap
    def init_params(self, key: PRNGKeyArray) -> PyTree:
        shape = (1, 4 * self.arch.hop, *filter(None, [self.arch.num_mel_bins]))
        return self.init(key, jnp.zeros(shape), jnp.array(shape[1:2]))["params"]

    @nn.nowrap
    def logits(
        self, params: PyTree, inputs: Float[Array, "B N *bins"], lengths: Int[Array, " B"] | None = None
    ) -> Float[Array, "B T V"]:
        lengths = jnp.full(len(inputs), inputs.shape[1]) if lengths is None else jnp.asarray(lengths)
        return jnp.asarray(self.apply({"params": params}, jnp.asarray(inputs), lengths))

    @nn.nowrap
    def tensor_name(self, path: Sequence[str]) -> str:
        return ".".join(path)

    @nn.nowrap
    def usual_name(self, stored: str) -> str | None:
        return stored

    @nn.nowrap
    def buffers(self, params: PyTree) -> dict[str, Array]:
        return {}


def frame_mask(x: Float[Array, "B T C"], lengths: Int[Array, " B"]) -> Bool[Array, "B T 1"]:
    return (jnp.arange(x.shape[1])[None] < lengths[:, None])[..., None]
