"""The two halves of a transformer layer. Each acts on every token alone; attention runs between them."""

from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, PyTree

from jaxprefix.kernels.products import project
from jaxprefix.models.architecture import Architecture
from jaxprefix.models.layout import PROJECTED, Layout, Products

__all__ = ["BRANCH_OUTPUTS", "AfterAttention", "BeforeAttention", "Linear", "rms_norm", "with_products"]

BRANCH_OUTPUTS = ("o_proj", "down_proj")  # From these products the residual stream follows with no others.


def rms_norm(arch: Architecture, name: str | None) -> nn.RMSNorm:
    """A norm of the module being run or, with no `name`, one that stands alone."""
    return nn.RMSNorm(epsilon=arch.rms_norm_eps, name=name) if name else nn.RMSNorm(arch.rms_norm_eps, parent=None)


def with_products(half: nn.Module, layout: Layout) -> Callable[..., tuple[PyTree, Products]]:
    """One half of a layer as a pure function of its parameters, the products that are known already, and its inputs.

    Beside the half's own result, the function returns the products that `layout` records.
    """

    def run(params: PyTree, known: Products, *inputs: Array) -> tuple[PyTree, Products]:
        variables = {"params": params, "products": {name: {"known": y} for name, y in known.items()}}
        result, recorded = half.apply(variables, *inputs, mutable="products")
        products = recorded["products"].items()
        return result, {name: each["output"] for name, each in products if "output" in each and layout.records(name)}

    return run


class Linear(nn.Module):
    """`x W + b`, plus `x A B`, scaled, where the parameters hold a LoRA adapter. See `with_products` too."""

    arch: Architecture
    features: int
    bias: bool

    @nn.compact
    def __call__(self, x: Float[Array, "*tokens inputs"]) -> Float[Array, "*tokens features"]:
        arch = self.arch
        if self.is_initializing():
            self.param("kernel", nn.initializers.normal(arch.initializer_range), (x.shape[-1], self.features))
        y = project(x, self.get_variable("params", "kernel"), arch.arithmetic)
        if self.bias:
            y += jnp.broadcast_to(self.param("bias", nn.initializers.zeros, (self.features,)), y.shape)
        if arch.lora and self.has_variable("params", "lora_A"):
            narrow = project(x, self.get_variable("params", "lora_A"), arch.arithmetic) * arch.lora.scale
            y += project(narrow, self.get_variable("params", "lora_B"), arch.arithmetic)
        if self.has_variable("products", "known"):
            y = _known_as(y, self.get_variable("products", "known"))
        if self.is_mutable_collection("products") and not self.is_initializing():
            self.put_variable("products", "output", y)
        return checkpoint_name(y, PROJECTED)


@jax.custom_jvp
def _known_as(y: Array, value: Array) -> Array:
    """`value`, with the derivative of `y`. The compiler then drops the product that would have given `y` itself."""
    return value


_known_as.defjvps(lambda tangent, *_: tangent, None)


class BeforeAttention(nn.Module):
    """From the residual stream to rotated queries and keys, and values."""

    arch: Architecture

    @nn.compact
    def __call__(
        self, x: Float[Array, "*tokens D"], rope_tables: Float[Array, "*tokens 2 pairs"]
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
        return arch.rope.rotate(q, rope_tables), arch.rope.rotate(k, rope_tables), v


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
