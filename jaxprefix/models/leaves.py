"""The Flax modules that hold a decoder's parameters: linear maps and norms."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float

from jaxprefix.kernels.products import project
from jaxprefix.models.architecture import Architecture
from jaxprefix.models.layout import PROJECTED

__all__ = ["Linear", "known_as", "rms_norm"]


def rms_norm(arch: Architecture, name: str | None = None) -> nn.Module:
    """Make a norm. With a `name` it belongs to the Flax module that is running, and without one it stands alone."""
    norm = _OffsetRmsNorm if arch.norm_offset else nn.RMSNorm
    if name is None:
        return norm(epsilon=arch.rms_norm_eps, parent=None)
    return norm(epsilon=arch.rms_norm_eps, name=name)


class _OffsetRmsNorm(nn.Module):
    """Normalises, and multiplies by one plus the weight. The weight is stored without the one, as Gemma stores it."""

    epsilon: float

    @nn.compact
    def __call__(self, x: Float[Array, "*tokens D"]) -> Float[Array, "*tokens D"]:
        scale = self.param("scale", nn.initializers.zeros, x.shape[-1:])
        normed = nn.RMSNorm(epsilon=self.epsilon, use_scale=False)(x)
        return normed * jnp.broadcast_to(1 + scale, x.shape)


class Linear(nn.Module):
    """Computes `x W + b`, and adds a scaled `x A B` if the parameters hold a LoRA adapter.

    The Flax collection "products" lets a backward pass reuse the outputs that sampling computed. The module writes its
    result there as "output", and if it finds a "known" value there, it returns that value in place of computing one.
    """

    arch: Architecture
    features: int
    bias: bool

    @nn.compact
    def __call__(self, x: Float[Array, "*tokens inputs"]) -> Float[Array, "*tokens features"]:
        arch = self.arch
        # `self.param` would check the kernel's shape at every call, and a kernel that is `Prepared` has another.
        if self.is_initializing():
            self.param("kernel", nn.initializers.normal(arch.initializer_range), (x.shape[-1], self.features))
        y = project(x, self.get_variable("params", "kernel"), arch.arithmetic)
        if self.bias:
            bias = self.param("bias", nn.initializers.zeros, (self.features,))
            y += jnp.broadcast_to(bias, y.shape)
        if arch.lora and self.has_variable("params", "lora_A"):
            low_rank = project(x, self.get_variable("params", "lora_A"), arch.arithmetic) * arch.lora.scale
            y += project(low_rank, self.get_variable("params", "lora_B"), arch.arithmetic)

        if self.has_variable("products", "known"):
            y = known_as(y, self.get_variable("products", "known"))
        if self.is_mutable_collection("products") and not self.is_initializing():
            self.put_variable("products", "output", y)
        return checkpoint_name(y, PROJECTED)


@jax.custom_jvp
def known_as(y: Array, value: Array) -> Array:
    """Return `value` with the derivative of `y`. The compiler then drops the product that would have computed `y`."""
    return value


known_as.defjvps(lambda tangent, *_: tangent, None)
