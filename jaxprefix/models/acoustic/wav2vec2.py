"""wav2vec 2.0 with a CTC head, with norms before or after each block. Its dropout and LayerDrop are not applied."""

import dataclasses
import functools
import json
import math
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxprefix.models.acoustic import convolutions
from jaxprefix.models.acoustic.model import AcousticModel, Acoustics, frame_mask
from jaxprefix.models.config_keys import positive, refuse_unless

_layer_norm = functools.partial(nn.LayerNorm, use_fast_variance=False)

_SAMPLING_RATE = 16_000
# In transformers, the feature encoder's norms have torch's default epsilon, whatever `layer_norm_eps` is.
_FEATURE_NORM_EPSILON = 1e-5
# This is finite, so that a row without frames gives no NaN.
_MASKED_SCORE = -1e30


@dataclasses.dataclass(frozen=True)
class _Sizes:
    """The keys of transformers' `Wav2Vec2Config` and `HubertConfig` that shape the model, with the same defaults."""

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
    feat_proj_layer_norm: bool = True


class Wav2Vec2(AcousticModel):
    """A convolutional feature encoder, a transformer and a linear head.

    Submodules have the names that they have in transformers, with `__` in place of a dot.

    Attributes:
        base_name: What the names of all tensors but the head's begin with.
    """

    sizes: _Sizes
    base_name: str

    @nn.compact
    def __call__(self, inputs: Float[Array, "B N"], lengths: Int[Array, " B"]) -> Float[Array, "B T V"]:
        sizes = self.sizes
        x, num_frames = self._encode_features(inputs, lengths)
        mask = frame_mask(x, num_frames)

        if sizes.feat_proj_layer_norm:
            x = _layer_norm(sizes.layer_norm_eps, name="feature_projection__layer_norm")(x)
        x = nn.Dense(sizes.hidden_size, name="feature_projection__projection")(x)
        # The positional convolution reaches past a row's end, where it must read zeros.
        x = jnp.where(mask, x, 0)
        x += _gelu(_PositionalConv(sizes, name="encoder__pos_conv_embed__conv")(x))

        norm = _layer_norm(sizes.layer_norm_eps, name="encoder__layer_norm")
        layers = nn.scan(
            nn.remat(_Layer, prevent_cse=False),
            variable_axes={"params": 0},
            split_rngs={"params": True},
            in_axes=nn.broadcast,
            length=sizes.num_hidden_layers,
        )(sizes, name="layers")
        if sizes.do_stable_layer_norm:
            x, _ = layers(x, mask)
            x = norm(x)
        else:
            x, _ = layers(norm(x), mask)
        return nn.Dense(self.arch.vocab_size, name="lm_head")(x)

    def _encode_features(
        self, inputs: Float[Array, "B N"], lengths: Int[Array, " B"]
    ) -> tuple[Float[Array, "B T C"], Int[Array, " B"]]:
        """Run the strided convolutions over the waveform, and return their output with each row's new length."""
        sizes = self.sizes
        x = inputs[..., None]
        for layer, (kernel, stride) in enumerate(zip(sizes.conv_kernel, sizes.conv_stride, strict=True)):
            name = f"feature_extractor__conv_layers__{layer}"
            matrix, bias = _Conv(sizes.conv_dim[layer], kernel, sizes.conv_bias, name=f"{name}__conv")(x.shape[-1])
            lengths = _convolved_length(lengths, kernel, stride)
            if sizes.feat_extract_norm == "group" and layer == 0:
                # The norm would subtract the convolution's bias again.
                windows = convolutions.windows(x, kernel, stride)
                x = _TimeNorm(name=f"{name}__layer_norm")(windows, matrix, frame_mask(windows, lengths))
            else:
                x = convolutions.convolve(x, matrix, kernel, stride) + bias[None, None]
            if sizes.feat_extract_norm == "layer":
                x = _layer_norm(_FEATURE_NORM_EPSILON, name=f"{name}__layer_norm")(x)
            x = _gelu(x)
        return x, lengths

    @nn.nowrap
    def frames(self, lengths: Any) -> Any:
        for kernel, stride in zip(self.sizes.conv_kernel, self.sizes.conv_stride, strict=True):
            lengths = _convolved_length(lengths, kernel, stride)
        # This is max(lengths, 0), written so that it works on integers and on arrays alike.
        return (lengths + abs(lengths)) // 2

    @nn.nowrap
    def tensor_name(self, path: Sequence[str]) -> str:
        name = path[-1].replace("__", ".")
        if path[0] == "lm_head":
            return name
        if path[0] == "layers":
            return f"{self.base_name}.encoder.layers.{{}}.{name}"
        return f"{self.base_name}.{name}"

    @nn.nowrap
    def usual_name(self, stored: str) -> str | None:
        if stored.endswith("masked_spec_embed"):
            return None  # This vector masks frames in pre-training, and is not used here.
        # Newer versions of torch store the two factors of a normalised weight under other names.
        name = stored.replace("parametrizations.weight.original0", "weight_g")
        return name.replace("parametrizations.weight.original1", "weight_v")


def in_feature_encoder(name: str) -> bool:
    """Return whether the parameter or submodule of this name belongs to the convolutional feature encoder."""
    return name.startswith("feature_extractor")


def _convolved_length(lengths: Any, kernel: int, stride: int) -> Any:
    return (lengths - kernel) // stride + 1


def _gelu(x: Float[Array, "..."]) -> Float[Array, "..."]:
    """Compute the exact GELU. `jax.nn.gelu` goes through `erfc`, which takes twice as long on a CPU."""
    return 0.5 * x * (1 + lax.erf(x * math.sqrt(0.5)))


class _Conv(nn.Module):
    """The weights of a convolution. They are stored in torch's layout, and returned as one matrix for all taps."""

    features: int
    size: int
    use_bias: bool

    @nn.compact
    def __call__(self, channels: int) -> tuple[Float[Array, "size*C features"], Float[Array, " features"]]:
        initializer = nn.initializers.he_normal(in_axis=1, out_axis=0)
        weight = self.param("weight", initializer, (self.features, channels, self.size))
        bias = jnp.zeros(self.features)
        if self.use_bias:
            bias = self.param("bias", nn.initializers.zeros, (self.features,))
        return weight.T.reshape(-1, self.features), bias


class _TimeNorm(nn.Module):
    """Computes `windows @ matrix` with each channel normalised over time, as a group norm does, but without padding.

    A window of the waveform has far fewer samples than the product has channels. So the windows are centred and
    masked, which saves two passes over the product, the model's largest array.
    """

    @nn.compact
    def __call__(
        self, windows: Float[Array, "B T K"], matrix: Float[Array, "K C"], mask: Bool[Array, "B T 1"]
    ) -> Float[Array, "B T C"]:
        channels = matrix.shape[-1]
        scale = self.param("scale", nn.initializers.ones, (channels,))
        bias = self.param("bias", nn.initializers.zeros, (channels,))

        num_frames = jnp.maximum(mask.sum(axis=1, keepdims=True, dtype=windows.dtype), 1)
        mean_window = jnp.where(mask, windows, 0).sum(axis=1, keepdims=True) / num_frames
        centred = jnp.where(mask, windows - mean_window, 0) @ matrix
        variance = (centred**2).sum(axis=1, keepdims=True) / num_frames
        gain = scale[None, None] * lax.rsqrt(variance + _FEATURE_NORM_EPSILON)
        return centred * gain + bias[None, None]


class _PositionalConv(nn.Module):
    """A wide grouped convolution with weight norm: each tap's weight is stored as a direction and a magnitude."""

    sizes: _Sizes

    @nn.compact
    def __call__(self, x: Float[Array, "B T D"]) -> Float[Array, "B T D"]:
        width = x.shape[-1]
        taps = self.sizes.num_conv_pos_embeddings
        groups = self.sizes.num_conv_pos_embedding_groups
        direction = self.param("weight_v", nn.initializers.normal(), (width, width // groups, taps))
        magnitude = self.param("weight_g", nn.initializers.ones, (1, 1, taps))
        bias = self.param("bias", nn.initializers.zeros, (width,))

        squared_norm = (direction**2).sum(axis=(0, 1), keepdims=True)
        weight = direction * (magnitude * lax.rsqrt(squared_norm))

        # The groups are unrolled in Python, because XLA's CPU backend is slow at the gradient of a grouped
        # convolution, and at any convolution inside a compiled loop.
        padding = (taps // 2, (taps - 1) // 2)
        layouts = ("NWC", "OIW", "NWC")
        outputs = []
        for group_x, group_weight in zip(jnp.split(x, groups, axis=-1), jnp.split(weight, groups), strict=True):
            outputs.append(lax.conv_general_dilated(group_x, group_weight, [1], [padding], dimension_numbers=layouts))
        return jnp.concatenate(outputs, axis=-1) + bias[None, None]


class _Layer(nn.Module):
    """A transformer layer, written as the body of `nn.scan`."""

    sizes: _Sizes

    @nn.compact
    def __call__(self, x: Float[Array, "B T D"], mask: Bool[Array, "B T 1"]) -> tuple[Float[Array, "B T D"], None]:
        attention_norm = _layer_norm(self.sizes.layer_norm_eps, name="layer_norm")
        feed_forward_norm = _layer_norm(self.sizes.layer_norm_eps, name="final_layer_norm")
        if self.sizes.do_stable_layer_norm:
            x = x + self._attend(attention_norm(x), mask)
            x = x + self._feed_forward(feed_forward_norm(x))
        else:
            x = attention_norm(x + self._attend(x, mask))
            x = feed_forward_norm(x + self._feed_forward(x))
        return x, None

    def _attend(self, x: Float[Array, "B T D"], mask: Bool[Array, "B T 1"]) -> Float[Array, "B T D"]:
        width = self.sizes.hidden_size
        by_head = (*x.shape[:2], self.sizes.num_attention_heads, -1)
        q = nn.Dense(width, name="attention__q_proj")(x).reshape(by_head)
        k = nn.Dense(width, name="attention__k_proj")(x).reshape(by_head)
        v = nn.Dense(width, name="attention__v_proj")(x).reshape(by_head)
        q, k, v = (heads.swapaxes(1, 2) for heads in (q, k, v))

        key_mask = mask.mT[:, None]  # [B, 1, 1, T]
        scores = (q / math.sqrt(q.shape[-1])) @ k.mT + jnp.where(key_mask, 0.0, _MASKED_SCORE)
        # The softmax is normalised after its product with the values, which is the smaller array.
        weights = jnp.exp(scores - lax.stop_gradient(scores.max(axis=-1, keepdims=True)))
        attended = (weights @ v / weights.sum(axis=-1, keepdims=True)).swapaxes(1, 2)
        return nn.Dense(width, name="attention__out_proj")(attended.reshape(x.shape))

    def _feed_forward(self, x: Float[Array, "B T D"]) -> Float[Array, "B T D"]:
        hidden = _gelu(nn.Dense(self.sizes.intermediate_size, name="feed_forward__intermediate_dense")(x))
        return nn.Dense(self.sizes.hidden_size, name="feed_forward__output_dense")(hidden)


def build(config: dict[str, Any]) -> AcousticModel:
    """Build the model that a `config.json` describes."""
    return build_named(config, base_name="wav2vec2", class_name="Wav2Vec2ForCTC")


def build_named(config: dict[str, Any], base_name: str, class_name: str) -> AcousticModel:
    """Build a model of this architecture, which transformers knows under these names."""
    refuse_unless(config, hidden_act=("gelu",), feat_extract_activation=("gelu",), feat_extract_norm=("group", "layer"))
    refuse_unless(config, add_adapter=(False,), adapter_attn_dim=())

    given: dict[str, Any] = {}
    for field in dataclasses.fields(_Sizes):
        if field.name in config:
            value = config[field.name]
            # A module is a static argument of `jax.jit`, so its fields must be hashable.
            given[field.name] = tuple(value) if isinstance(value, list) else value
    sizes = _Sizes(**given)

    arch = Acoustics(
        vocab_size=positive(config, "vocab_size"),
        sampling_rate=_SAMPLING_RATE,
        num_mel_bins=None,
        hop=math.prod(sizes.conv_stride),
        hf_config=json.dumps(config | {"architectures": [class_name]}, sort_keys=True),
    )
    return Wav2Vec2(arch, sizes, base_name)
