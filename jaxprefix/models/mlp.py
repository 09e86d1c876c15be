"""The gated MLP, as a layer's feed-forward part."""

import dataclasses
from typing import Literal

import flax.linen as nn
from jaxtyping import Array, Float

from jaxprefix.models.architecture import Architecture
from jaxprefix.models.leaves import Linear
from jaxprefix.sharding import split_features

__all__ = ["GatedMlp"]

_ACTIVATIONS = {"silu": nn.silu, "gelu_tanh": nn.gelu}


@dataclasses.dataclass(frozen=True)
class GatedMlp:
    """Computes `down(activation(gate(x)) * up(x))`. With no switch set, it is Llama's.

    Attributes:
        bias: Whether the linear maps have a bias.
        fused: Whether one matrix gives `gate(x)` and `up(x)`, in this order.
        width: The number of hidden units. The default is the config's `intermediate_size`.
    """

    bias: bool = False
    fused: bool = False
    activation: Literal["silu", "gelu_tanh"] = "silu"
    width: int | None = None

    def __call__(
        self, arch: Architecture, module: nn.Module, x: Float[Array, "*tokens D"]
    ) -> Float[Array, "*tokens D"]:
        width = self.width or arch.intermediate_size
        if self.fused:
            gate_and_up = Linear(arch, 2 * width, self.bias, name="gate_up_proj")(x)
            gate, up = split_features(gate_and_up, 2)
        else:
            gate = Linear(arch, width, self.bias, name="gate_proj")(x)
            up = Linear(arch, width, self.bias, name="up_proj")(x)
        hidden = _ACTIVATIONS[self.activation](gate) * up
        return Linear(arch, arch.hidden_size, self.bias, name="down_proj")(hidden)
