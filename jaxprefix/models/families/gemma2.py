"""Gemma 2: a window in every second layer, four norms in each, and soft caps on scores and logits."""

import dataclasses
from typing import Any

from jaxprefix.models.architecture import Architecture
from jaxprefix.models.attention import Attention
from jaxprefix.models.blocks import Block
from jaxprefix.models.config_keys import positive, positive_number, refuse_unless, sliding_window, soft_cap
from jaxprefix.models.decoder import Decoder
from jaxprefix.models.mlp import GatedMlp
from jaxprefix.models.rope import Rope

DEFAULTS = {
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
}
HF_NAMES = {
    "input_layernorm_2": "post_attention_layernorm",
    "post_attention_layernorm": "pre_feedforward_layernorm",
    "post_attention_layernorm_2": "post_feedforward_layernorm",
}


def build(config: dict[str, Any]) -> Decoder:
    config = {**DEFAULTS, "attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0, **config}
    full = block(config, Rope.from_config(config), soft_cap=soft_cap(config, "attn_logit_softcapping"))
    sliding = dataclasses.replace(full, window=sliding_window(config))
    return Decoder(architecture(config, full, sliding, period=2), hf_names=HF_NAMES)


def block(config: dict[str, Any], rope: Rope, **switches: Any) -> Block:
    """Make Gemma's block, with these `switches` on its attention."""
    refuse_unless(config, hidden_activation=("gelu_pytorch_tanh",))
    has_bias = bool(config.get("attention_bias"))
    scale = positive_number(config, "query_pre_attn_scalar") ** -0.5
    attention = Attention(qkv_bias=has_bias, output_bias=has_bias, scale=scale, **switches)
    return Block(attention, GatedMlp(activation="gelu_tanh"), rope)


def architecture(config: dict[str, Any], full: Block, sliding: Block, period: int) -> Architecture:
    """Unless the config lists the layers, the last of every `period` is `full`, and the others are `sliding`."""
    return Architecture.from_config(
        config,
        blocks={"full_attention": full, "sliding_attention": sliding},
        pattern=["sliding_attention"] * (period - 1) + ["full_attention"],
        implemented=["hidden_act", "attn_logit_softcapping", "final_logit_softcapping"],
        second_norms="branch",
        norm_offset=True,
        embedding_scale=positive(config, "hidden_size") ** 0.5,
        logit_cap=soft_cap(config, "final_logit_softcapping"),
    )
