"""The two halves of a transformer layer. Each acts on every token alone; attention runs between them."""

import flax.linen as nn
from jaxtyping import Array, Float

from jaxprefix.models.architecture import Architecture
from jaxprefix.models.rope import rotate

__all__ = ["AfterAttention", "BeforeAttention", "rms_norm"]


def rms_norm(arch: Architecture, name: str) -> nn.RMSNorm:
    return nn.RMSNorm(epsilon=arch.rms_norm_eps, name=name)


def _linear(arch: Architecture, name: str, features: int, bias: bool) -> nn.Dense:
    return nn.Dense(features, use_bias=bias, kernel_init=nn.initializers.normal(arch.initializer_range), name=name)


class BeforeAttention(nn.Module):
    """From the residual stream to rotated queries and keys, and values."""

    arch: Architecture

    @nn.compact
    def __call__(
        self, x: Float[Array, "*tokens D"], turns: Float[Array, "*tokens 2 pairs"]
    ) -> tuple[Float[Array, "*tokens H d"], Float[Array, "*tokens G d"], Float[Array, "*tokens G d"]]:
        arch = self.arch
        x = rms_norm(arch, "input_layernorm")(x)

        def heads(name: str, count: int) -> Float[Array, "*tokens count d"]:
            projected = _linear(arch, name, count * arch.head_dim, arch.qkv_bias)(x)
            return projected.reshape(*x.shape[:-1], count, arch.head_dim)

        q = heads("q_proj", arch.num_attention_heads)
        k, v = heads("k_proj", arch.num_key_value_heads), heads("v_proj", arch.num_key_value_heads)
        if arch.qk_norm:
            q, k = rms_norm(arch, "q_norm")(q), rms_norm(arch, "k_norm")(k)
        return rotate(q, turns), rotate(k, turns), v


class AfterAttention(nn.Module):
    """Add the attention's output to the residual stream, then the gated MLP's."""

    arch: Architecture

    @nn.compact
    def __call__(
        self, x: Float[Array, "*tokens D"], attended: Float[Array, "*tokens H d"]
    ) -> Float[Array, "*tokens D"]:
        arch = self.arch
        x = x + _linear(arch, "o_proj", arch.hidden_size, arch.output_bias)(attended.reshape(*x.shape[:-1], -1))
        normed = rms_norm(arch, "post_attention_layernorm")(x)
        gate = _linear(arch, "gate_proj", arch.intermediate_size, arch.mlp_bias)(normed)
        up = _linear(arch, "up_proj", arch.intermediate_size, arch.mlp_bias)(normed)
        return x + _linear(arch, "down_proj", arch.hidden_size, arch.mlp_bias)(nn.silu(gate) * up)
