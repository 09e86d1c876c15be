"""A small encoder to train from scratch: dilated residual convolutions over filter banks, 50 frames a second."""

import json
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxprefix.models.acoustic.model import AcousticModel, Acoustics, frame_mask
from jaxprefix.models.architecture import positive

_DILATIONS = (1, 2, 4, 8)


class TDNN(AcousticModel):
    hidden_size: int
    num_hidden_layers: int

    @nn.compact
    def __call__(self, inputs: Float[Array, "B N bins"], lengths: Int[Array, " B"]) -> Float[Array, "B T V"]:
        def convolve(x: Array, lengths: Array, name: str, size: int, stride: int = 1, dilation: int = 1) -> Array:
            reach = size // 2 * dilation
            padded = jnp.pad(jnp.where(frame_mask(x, lengths), x, 0), ((0, 0), (reach, reach), (0, 0)))
            return nn.relu(nn.Dense(self.hidden_size, name=name)(_windows(padded, size, stride, dilation)))

        x = convolve(inputs, lengths, "stem", size=5, stride=self.arch.hop)
        for layer in range(self.num_hidden_layers):
            normed, dilation = nn.LayerNorm(name=f"norm_{layer}")(x), _DILATIONS[layer % len(_DILATIONS)]
            mixed = convolve(normed, self.frames(lengths), f"conv_{layer}", size=3, dilation=dilation)
            x += nn.Dense(self.hidden_size, name=f"projection_{layer}")(mixed)
        return nn.Dense(self.arch.vocab_size, name="head")(nn.LayerNorm(name="norm")(x))

    @nn.nowrap
    def frames(self, lengths: Any) -> Any:
        return (lengths + self.arch.hop - 1) // self.arch.hop


def _windows(x: Float[Array, "B T C"], size: int, stride: int = 1, dilation: int = 1) -> Float[Array, "B T2 size*C"]:
    """Lay each whole window's frames side by side, which makes a convolution one matrix product."""
    span = (x.shape[1] - (size - 1) * dilation - 1) // stride * stride + 1
    return jnp.concatenate([x[:, tap * dilation : tap * dilation + span : stride] for tap in range(size)], axis=-1)


def build(config: dict[str, Any]) -> AcousticModel:
    columns, rate, bins = (positive(config, key) for key in ("vocab_size", "sampling_rate", "num_mel_bins"))
    arch = Acoustics(columns, rate, bins, hop=2, hf_config=json.dumps(config, sort_keys=True))
    return TDNN(arch, positive(config, "hidden_size"), positive(config, "num_hidden_layers"))
