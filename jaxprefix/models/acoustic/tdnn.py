"""A small encoder to train from scratch: dilated residual convolutions over filter banks, at 50 frames a second."""

import json
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxprefix.models.acoustic import convolutions
from jaxprefix.models.acoustic.model import AcousticModel, Acoustics, frame_mask
from jaxprefix.models.config_keys import positive

_DILATIONS = (1, 2, 4, 8)


class TDNN(AcousticModel):
    """A time-delay neural network: a strided convolution, residual blocks of dilated ones, and a linear head."""

    hidden_size: int
    num_hidden_layers: int

    @nn.compact
    def __call__(self, inputs: Float[Array, "B N bins"], lengths: Int[Array, " B"]) -> Float[Array, "B T V"]:
        windows = _windows(inputs, lengths, size=5, stride=self.arch.hop)
        x = nn.relu(nn.Dense(self.hidden_size, name="stem")(windows))
        num_frames = self.frames(lengths)

        for layer in range(self.num_hidden_layers):
            normed = nn.LayerNorm(name=f"norm_{layer}")(x)
            windows = _windows(normed, num_frames, size=3, dilation=_DILATIONS[layer % len(_DILATIONS)])
            hidden = nn.relu(nn.Dense(self.hidden_size, name=f"conv_{layer}")(windows))
            x += nn.Dense(self.hidden_size, name=f"projection_{layer}")(hidden)

        x = nn.LayerNorm(name="norm")(x)
        return nn.Dense(self.arch.vocab_size, name="head")(x)

    @nn.nowrap
    def frames(self, lengths: Any) -> Any:
        return (lengths + self.arch.hop - 1) // self.arch.hop


def _windows(
    x: Float[Array, "B T C"], lengths: Int[Array, " B"], size: int, stride: int = 1, dilation: int = 1
) -> Float[Array, "B T2 size*C"]:
    """Lay the `size` frames around each position side by side."""
    # A window must read zeros past its row's end, so that the result does not depend on the batch's padding.
    x = jnp.where(frame_mask(x, lengths), x, 0)
    margin = size // 2 * dilation
    x = jnp.pad(x, ((0, 0), (margin, margin), (0, 0)))
    return convolutions.windows(x, size, stride, dilation)


def build(config: dict[str, Any]) -> AcousticModel:
    """Build the model that a `config.json` describes."""
    arch = Acoustics(
        vocab_size=positive(config, "vocab_size"),
        sampling_rate=positive(config, "sampling_rate"),
        num_mel_bins=positive(config, "num_mel_bins"),
        hop=2,
        hf_config=json.dumps(config, sort_keys=True),
    )
    return TDNN(arch, positive(config, "hidden_size"), positive(config, "num_hidden_layers"))
