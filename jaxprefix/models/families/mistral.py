"""Mistral: Llama without biases, and with a sliding window unless the config turns it off."""

from typing import Any

from jaxprefix.models.architecture import Architecture
from jaxprefix.models.decoder import Decoder


def build(config: dict[str, Any]) -> Decoder:
    arch = Architecture.from_config(
        {"max_position_embeddings": 131_072, "num_key_value_heads": 8, **config},
        sliding_window=config.get("sliding_window", 4096),
    )
    return Decoder(arch)
