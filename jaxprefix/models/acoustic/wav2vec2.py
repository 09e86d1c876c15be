"""wav2vec 2.0 with a CTC head, in both of its layouts of norms. Its dropout and LayerDrop are not applied."""

import dataclasses
import functools
import json
import math
import re
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxprefix.models.acoustic.model import AcousticModel, Acoustics, frame_mask
from jaxprefix.models.architecture import positive, refuse_unless

_gelu = functools.partial(nn.gelu, approximate=False)
_layer_norm = functools.partial(nn.LayerNorm, use_fast_variance=False)


@dataclasses.dataclass(frozen=True)
class _Sizes:
    """transformers' config keys, with its defaults."""

    hidden_size: int = 768
    intermediate_size: int = 3072
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    layer_norm_eps: float = 1e-5
    conv_dim: tuple[int, ...] = (512,) * 7
    conv_kernel: tuple[int, ...] = (10, 3, 3, 3, 3, 2, 2)
    conv_stride: tuple[int, ...] = (5, 2, 2, 2, 2, 2, 2)
    conv_bias: bool = False
    feat_extract_norm: str = "group"
    do_stable_layer_norm: bool = False
    num_conv_pos_embeddings: int = 128
    num_conv_pos_embedding_groups: int = 16


class Wav2Vec2(AcousticModel):
    """Submodules have transformers' names, with `__` for a dot."""

    sizes: _Sizes

    @nn.compact
    def __call__(self, inputs: Float[Array, "B N"], lengths: Int[Array, " B"]) -> Float[Array, "B T V"]:
        sizes, x = self.sizes, inputs[..., None]
        for layer, (kernel, stride) in enumerate(zip(sizes.conv_kernel, sizes.conv_stride, strict=True)):
            name, lengths = f"feature_extractor__conv_layers__{layer}", (lengths - kernel) // stride + 1
            x = _Conv(sizes.conv_dim[layer], kernel, stride, sizes.conv_bias, name=f"{name}__conv")(x)
            if sizes.feat_extract_norm == "layer":
                x = _layer_norm(1e-5, name=f"{name}__layer_norm")(x)
            elif layer == 0:  # Each channel is normalised over time, so the padding must be left out.
                x = _TimeNorm(name=f"{name}__layer_norm")(x, frame_mask(x, lengths))
            x = _gelu(x)
        x = _layer_norm(sizes.layer_norm_eps, name="feature_projection__layer_norm")(x)
        mask = frame_mask(x, lengths)
        x = jnp.where(mask, nn.Dense(sizes.hidden_size, name="feature_projection__projection")(x), 0)
        x += _gelu(_Positions(sizes, name="encoder__pos_conv_embed__conv")(x))

        norm = _layer_norm(sizes.layer_norm_eps, name="encoder__layer_norm")
        layers = nn.scan(
            nn.remat(_Layer, prevent_cse=False),
            variable_axes={"params": 0},
            split_rngs={"params": True},
            in_axes=nn.broadcast,
            length=sizes.num_hidden_layers,
        )(sizes, name="layers")
        x = norm(layers(x, mask)[0]) if sizes.do_stable_layer_norm else layers(norm(x), mask)[0]
        return nn.Dense(self.arch.vocab_size, name="lm_head")(x)

    @nn.nowrap
    def frames(self, lengths: Any) -> Any:
        for kernel, stride in zip(self.sizes.conv_kernel, self.sizes.conv_stride, strict=True):
            lengths = (lengths - kernel) // stride + 1
        return (lengths + abs(lengths)) // 2  # At least 0, for numbers and arrays alike.

    @nn.nowrap
    def tensor_name(self, path: Sequence[str]) -> str:
        name = path[-1].replace("__", ".")
        return {"lm_head": name, "layers": f"wav2vec2.encoder.layers.{{}}.{name}"}.get(path[0], f"wav2vec2.{name}")

    @nn.nowrap
    def usual_name(self, stored: str) -> str | None:
        """Newer torch stores weight norm under other names. The vector that masks frames in pre-training is unused."""
        name = re.sub(r"parametrizations\.weight\.original([01])", lambda m: f"weight_{'gv'[int(m[1])]}", stored)
        return None if name.endswith("masked_spec_embed") else name


def _convolve(
    x: Array, weight: Float[Array, "out in taps"], stride: int = 1, padding: tuple[int, int] = (0, 0)
) -> Array:
    return lax.conv_general_dilated(x, weight, [stride], [padding], dimension_numbers=("NWC", "OIW", "NWC"))


def _time_sum(x: Float[Array, "B T C"]) -> Float[Array, "B 1 C"]:
    """Sum by blocks: one product over all frames loses digits, and XLA's CPU backend is slow at reducing this axis."""
    blocks = jnp.pad(x, ((0, 0), (0, -x.shape[1] % 256), (0, 0))).reshape(len(x), -1, 256, x.shape[-1])
    return jnp.einsum("t,bntc->bnc", jnp.ones(256), blocks, precision="highest").sum(axis=1, keepdims=True)


class _Conv(nn.Module):
    features: int
    size: int
    stride: int
    bias: bool

    @nn.compact
    def __call__(self, x: Float[Array, "B T C"]) -> Float[Array, "B T2 features"]:
        weight = self.param("weight", nn.initializers.he_normal(1, 0), (self.features, x.shape[-1], self.size))
        y = _convolve(x, weight, self.stride)
        return y + self.param("bias", nn.initializers.zeros, (self.features,))[None, None] if self.bias else y


class _TimeNorm(nn.Module):
    @nn.compact
    def __call__(self, x: Float[Array, "B T C"], mask: Bool[Array, "B T 1"]) -> Float[Array, "B T C"]:
        shares = mask.astype(x.dtype) / jnp.maximum(mask.sum(axis=1, keepdims=True, dtype=x.dtype), 1)
        centred = x - _time_sum(shares * x)
        scale = self.param("scale", nn.initializers.ones, x.shape[-1:])[None, None]
        bias = self.param("bias", nn.initializers.zeros, x.shape[-1:])[None, None]
        return centred * (scale * lax.rsqrt(_time_sum(shares * centred**2) + 1e-5)) + bias


class _Positions(nn.Module):
    """A wide grouped convolution, whose weight is stored as a direction and a length for each tap."""

    sizes: _Sizes

    @nn.compact
    def __call__(self, x: Float[Array, "B T D"]) -> Float[Array, "B T D"]:
        width, taps, groups = x.shape[-1], self.sizes.num_conv_pos_embeddings, self.sizes.num_conv_pos_embedding_groups
        direction = self.param("weight_v", nn.initializers.normal(), (width, width // groups, taps))
        length = self.param("weight_g", nn.initializers.ones, (1, 1, taps))
        weight = direction * (length * lax.rsqrt((direction**2).sum(axis=(0, 1), keepdims=True)))

        # One by one, since XLA's CPU backend is slow at the gradient of a grouped convolution, and at any in a loop.
        by_group = zip(jnp.split(x, groups, axis=-1), jnp.split(weight, groups), strict=True)
        y = jnp.concatenate([_convolve(*group, padding=(taps // 2, (taps - 1) // 2)) for group in by_group], axis=-1)
        return y + self.param("bias", nn.initializers.zeros, (width,))[None, None]


class _Layer(nn.Module):
    sizes: _Sizes

    @nn.compact
    def __call__(self, x: Float[Array, "B T D"], mask: Bool[Array, "B T 1"]) -> tuple[Float[Array, "B T D"], None]:
        sizes = self.sizes

        def attend(x: Array) -> Array:
            q, k, v = (
                nn.Dense(sizes.hidden_size, name=f"attention__{name}_proj")(x).reshape(
                    *x.shape[:2], sizes.num_attention_heads, -1
                )
                for name in "qkv"
            )
            attended = jax.nn.dot_product_attention(q, k, v, mask=mask.mT[:, None])
            return nn.Dense(sizes.hidden_size, name="attention__out_proj")(attended.reshape(x.shape))

        def feed_forward(x: Array) -> Array:
            inner = _gelu(nn.Dense(sizes.intermediate_size, name="feed_forward__intermediate_dense")(x))
            return nn.Dense(sizes.hidden_size, name="feed_forward__output_dense")(inner)

        for branch, name in ((attend, "layer_norm"), (feed_forward, "final_layer_norm")):
            norm = _layer_norm(sizes.layer_norm_eps, name=name)
            x = x + branch(norm(x)) if sizes.do_stable_layer_norm else norm(x + branch(x))
        return x, None


def build(config: dict[str, Any]) -> AcousticModel:
    refuse_unless(config, hidden_act=("gelu",), feat_extract_activation=("gelu",), feat_extract_norm=("group", "layer"))
    refuse_unless(config, add_adapter=(False,), adapter_attn_dim=())
    given = {field.name: config[field.name] for field in dataclasses.fields(_Sizes) if field.name in config}
    given |= {key: tuple(value) for key, value in given.items() if isinstance(value, list)}
    sizes, hf_config = _Sizes(**given), json.dumps(config | {"architectures": ["Wav2Vec2ForCTC"]}, sort_keys=True)
    return Wav2Vec2(
        Acoustics(positive(config, "vocab_size"), 16_000, None, math.prod(sizes.conv_stride), hf_config), sizes
    )
