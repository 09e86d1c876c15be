"""Qwen3.5's text model: Gated DeltaNet in three layers of four, and gated attention with a partial RoPE in the last."""

from typing import Any

from jaxprefix.errors import InputError
from jaxprefix.models.architecture import Architecture
from jaxprefix.models.attention import Attention
from jaxprefix.models.blocks import Block
from jaxprefix.models.config_keys import positive, refuse_unless
from jaxprefix.models.decoder import Decoder
from jaxprefix.models.delta_net import GatedDeltaNet
from jaxprefix.models.mlp import GatedMlp
from jaxprefix.models.nested import TextModel
from jaxprefix.models.rope import Rope

CLASS_NAME = "Qwen3_5ForCausalLM"
DEFAULTS = {
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 32_768,
    "partial_rotary_factor": 0.25,
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 16,
    "linear_key_head_dim": 128,
    "linear_num_value_heads": 32,
    "linear_value_head_dim": 128,
}
_SAME_NAMES = ("in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "conv1d", "out_proj")
HF_NAMES = {
    **{name: f"linear_attn.{name}" for name in _SAME_NAMES},
    "decay": "linear_attn",
    "gated_norm": "linear_attn.norm",
}


def build(config: dict[str, Any]) -> Decoder:
    config = DEFAULTS | config
    refuse_unless(config, attn_output_gate=(True,), output_gate_type=("swish", "silu"))
    delta_net = GatedDeltaNet(
        key_heads=positive(config, "linear_num_key_heads"),
        key_size=positive(config, "linear_key_head_dim"),
        value_heads=positive(config, "linear_num_value_heads"),
        value_size=positive(config, "linear_value_head_dim"),
        reach=positive(config, "linear_conv_kernel_dim") - 1,
    )
    if delta_net.value_heads % delta_net.key_heads:
        raise InputError(
            f"linear_num_value_heads ({delta_net.value_heads}) must be a multiple of "
            f"linear_num_key_heads ({delta_net.key_heads})."
        )
    has_bias = bool(config.get("attention_bias"))
    attention = Attention(qkv_bias=has_bias, output_bias=has_bias, qk_norm="head", output_gate=True)
    # In text, the three axes of the multimodal RoPE have one position, so `mrope_section` changes nothing.
    blocks = {
        "linear_attention": Block(delta_net, GatedMlp()),
        "full_attention": Block(attention, GatedMlp(), Rope.from_config(config, partial=True)),
    }
    pattern = ["linear_attention"] * (positive(config, "full_attention_interval") - 1) + ["full_attention"]
    return TextModel(Architecture.from_config(config, blocks, pattern, norm_offset=True), hf_names=HF_NAMES)
