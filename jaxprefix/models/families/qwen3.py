"""Qwen3: a norm on each head's queries and keys."""

from typing import Any

from jaxprefix.models.attention import Attention
from jaxprefix.models.decoder import Decoder
from jaxprefix.models.families import qwen2


def build(config: dict[str, Any]) -> Decoder:
    has_bias = bool(config.get("attention_bias"))
    attention = Attention(qkv_bias=has_bias, output_bias=has_bias, qk_norm="head")
    return Decoder(qwen2.architecture({**qwen2.DEFAULTS, "head_dim": 128, **config}, attention))
