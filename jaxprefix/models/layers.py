"""The two halves of a transformer layer. Each acts on every token alone; attention runs between them."""

from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, PyTree

from jaxprefix.models.architecture import Architecture
from jaxprefix.models.layout import PROJECTED
from jaxprefix.models.products import dithered, project, rounded

__all__ = ["AfterAttention", "BeforeAttention", "Linear", "rms_norm", "with_rounded_kernels"]


def rms_norm(arch: Architecture, name: str | None) -> nn.RMSNorm:
    """A norm of the module being run or, with no `name`, one that stands alone."""
    return nn.RMSNorm(epsilon=arch.rms_norm_eps, name=name) if name else nn.RMSNorm(arch.rms_norm_eps, parent=None)


def with_rounded_kernels(params: PyTree) -> PyTree:
    """Round the layers' matrices once, for a loop that would otherwise read them in float32 at every step."""

    def is_kernel(path: jax.tree_util.KeyPath) -> bool:
        return len(path) > 2 and path[-3].key in ("before", "after") and path[-1].key == "kernel"

    return jax.tree.map_with_path(lambda path, x: rounded(dithered(x)) if is_kernel(path) else x, params)


class Linear(nn.Module):
    """`x W + b`, plus `x A B`, scaled, where the parameters hold a LoRA adapter."""

    arch: Architecture
    features: int
    bias: bool

    @nn.compact
    def __call__(self, x: Float[Array, "*tokens inputs"]) -> Float[Array, "*tokens features"]:
        arch = self.arch
        kernel = self.param("kernel", nn.initializers.normal(arch.initializer_range), (x.shape[-1], self.features))
        y = project(x, kernel, arch.bf16)
        if self.bias:
            y += jnp.broadcast_to(self.param("bias", nn.initializers.zeros, (self.features,)), y.shape)
        if arch.lora and self.has_variable("params", "lora_A"):
            adapter = self.variables["params"]
            y += project(project(x, adapter["lora_A"], arch.bf16) * arch.lora.scale, adapter["lora_B"], arch.bf16)
        return checkpoint_name(y, PROJECTED)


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
            projected = Linear(arch, count * arch.head_dim, arch.qkv_bias, name=name)(x)
            return projected.reshape(*x.shape[:-1], count, arch.head_dim)

        if arch.fused_projections:
            q, k, v = jnp.split(heads("qkv_proj", 3 * arch.num_attention_heads), 3, axis=-2)
        else:
            q = heads("q_proj", arch.num_attention_heads)
            k, v = heads("k_proj", arch.num_key_value_heads), heads("v_proj", arch.num_key_value_heads)
        if arch.qk_bias:
            q_bias, k_bias = self.param("qk_bias", nn.initializers.zeros, (2, 1, *q.shape[-2:]))
            q, k = q + jnp.broadcast_to(q_bias, q.shape), k + jnp.broadcast_to(k_bias, k.shape)
        if arch.qk_norm:
            q, k = rms_norm(arch, "q_norm")(q), rms_norm(arch, "k_norm")(k)
        return arch.rope.rotate(q, turns), arch.rope.rotate(k, turns), v


class AfterAttention(nn.Module):
    """Add the attention's output to the residual stream, then the gated MLP's."""

    arch: Architecture

    @nn.compact
    def __call__(
        self, x: Float[Array, "*tokens D"], attended: Float[Array, "*tokens H d"]
    ) -> Float[Array, "*tokens D"]:
        arch = self.arch

        def add(x: Array, branch: Array, name: str) -> Array:
            if arch.second_norms == "branch":
                return x + rms_norm(arch, name)(branch)
            return rms_norm(arch, name)(x + branch) if arch.second_norms == "sum" else x + branch

        def mlp(name: str, features: int) -> Callable[[Array], Array]:
            return Linear(arch, features, arch.mlp_bias, name=name)

        attention = Linear(arch, arch.hidden_size, arch.output_bias, name="o_proj")(attended.reshape(*x.shape[:-1], -1))
        x = add(x, attention, "input_layernorm_2")
        normed = rms_norm(arch, "post_attention_layernorm")(x)
        if arch.fused_projections:
            gate, up = jnp.split(mlp("gate_up_proj", 2 * arch.intermediate_size)(normed), 2, axis=-1)
        else:
            gate, up = (mlp(name, arch.intermediate_size)(normed) for name in ("gate_proj", "up_proj"))
        return add(x, mlp("down_proj", arch.hidden_size)(nn.silu(gate) * up), "post_attention_layernorm_2")
