"""Qwen2 and Qwen2.5: biases on queries, keys and values."""

import dataclasses
from typing import Any

from jaxprefix.models.architecture import Architecture
from jaxprefix.models.attention import Attention
from jaxprefix.models.blocks import Block
from jaxprefix.models.config_keys import positive, sliding_window
from jaxprefix.models.decoder import Decoder
from jaxprefix.models.mlp import GatedMlp
from jaxprefix.models.rope import Rope

DEFAULTS = {"max_position_embeddings": 32_768, "num_key_value_heads": 32}


def build(config: dict[str, Any]) -> Decoder:
    return Decoder(architecture(DEFAULTS | config, Attention(qkv_bias=True)))


def architecture(config: dict[str, Any], attention: Attention) -> Architecture:
    """Read a Qwen config. If it switches the window on, the layers from `max_window_layers` on have it."""
    window = sliding_window({"sliding_window": 4096, **config}) if config.get("use_sliding_window") else None
    full = Block(attention, GatedMlp(), Rope.from_config(config))
    blocks = {"full_attention": full, "sliding_attention": dataclasses.replace(full, window=window)}
    first_layers = ["full_attention"] * config.get("max_window_layers", 28)
    later_layers = ["sliding_attention"] * positive(config, "num_hidden_layers")
    return Architecture.from_config(config, blocks, pattern=first_layers + later_layers)
