"""Qwen3: a norm on each head's queries and keys."""

from typing import Any

from jaxprefix.models.architecture import Architecture
from jaxprefix.models.decoder import Decoder
from jaxprefix.models.families import qwen2


def build(config: dict[str, Any]) -> Decoder:
    arch = Architecture.from_config(
        {**qwen2.DEFAULTS, "head_dim": 128, **config},
        qk_norm=True,
        qkv_bias=bool(config.get("attention_bias")),
        output_bias=bool(config.get("attention_bias")),
        sliding_window=qwen2.sliding_window(config),
    )
    return Decoder(arch)
