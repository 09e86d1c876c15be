"""A short causal convolution over each token's nearest ancestors, and LFM2's mixer, which is built on it."""

import dataclasses
from collections.abc import Sequence

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxprefix.models.architecture import Architecture
from jaxprefix.models.blocks import Runner
from jaxprefix.models.leaves import Linear
from jaxprefix.models.rope import RopeTables
from jaxprefix.sharding import split_features

__all__ = ["Depthwise", "GatedConvolution"]

Channels = Float[Array, "*tokens C"]


class Depthwise(nn.Module):
    """Convolves each channel alone. The weight has PyTorch's layout, in which the token's own factor is the last."""

    arch: Architecture
    bias: bool

    @nn.compact
    def __call__(self, x: Channels, taps: Sequence[Channels]) -> Channels:
        """Weigh `x`, and the `taps` that `Runner.preceding` gave for it."""
        channels = x.shape[-1]
        weight = self.param("weight", nn.initializers.normal(self.arch.initializer_range), (channels, 1, 1 + len(taps)))
        own_factors, *tap_factors = weight[:, 0, ::-1].T
        y = x * jnp.broadcast_to(own_factors, x.shape)
        for tap, factors in zip(taps, tap_factors, strict=True):
            y += tap * jnp.broadcast_to(factors, x.shape)
        if self.bias:
            y += jnp.broadcast_to(self.param("bias", nn.initializers.zeros, (channels,)), x.shape)
        return y


@dataclasses.dataclass(frozen=True)
class GatedConvolution:
    """Computes `out_proj(c * conv(b * x))`, where `in_proj` gives `b`, `c` and `x`.

    Attributes:
        reach: How many ancestors the convolution reads, which is one less than its width.
        bias: Whether the linear maps and the convolution have a bias.
    """

    reach: int
    bias: bool = False

    def inputs(
        self, arch: Architecture, module: nn.Module, x: Channels, rope_tables: RopeTables | None
    ) -> tuple[Channels, Channels]:
        projected = Linear(arch, 3 * arch.hidden_size, self.bias, name="in_proj")(x)
        input_gate, output_gate, signal = split_features(projected, 3)
        return input_gate * signal, output_gate

    def mix(self, arch: Architecture, runner: Runner, inputs: tuple[Channels, Channels]) -> tuple:
        signal, output_gate = inputs
        return signal, runner.preceding(signal, self.reach), output_gate

    def output(self, arch: Architecture, module: nn.Module, mixed: tuple) -> Float[Array, "*tokens D"]:
        signal, taps, output_gate = mixed
        convolved = Depthwise(arch, self.bias, name="conv")(signal, taps)
        return Linear(arch, arch.hidden_size, self.bias, name="out_proj")(output_gate * convolved)
