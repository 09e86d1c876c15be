"""Llama, and the models that share its config, such as SmolLM2."""

from typing import Any

from jaxprefix.models.architecture import Architecture
from jaxprefix.models.decoder import Decoder


def build(config: dict[str, Any]) -> Decoder:
    arch = Architecture.from_config(
        {"max_position_embeddings": 2048, **config},
        qkv_bias=bool(config.get("attention_bias")),
        output_bias=bool(config.get("attention_bias")),
        mlp_bias=bool(config.get("mlp_bias")),
        sliding_window=config.get("sliding_window"),
    )
    return Decoder(arch)
