"""Qwen2 and Qwen2.5: biases on queries, keys and values."""

from typing import Any

from jaxprefix.models.architecture import Architecture
from jaxprefix.models.decoder import Decoder

DEFAULTS = {"max_position_embeddings": 32_768, "num_key_value_heads": 32}


def build(config: dict[str, Any]) -> Decoder:
    arch = Architecture.from_config(DEFAULTS | config, qkv_bias=True, sliding_window=sliding_window(config))
    return Decoder(arch)


def sliding_window(config: dict[str, Any]) -> int | None:
    """The window, if it is switched on and any layer uses it."""
    if config.get("layer_types"):
        used = "sliding_attention" in config["layer_types"]
    else:
        used = config.get("max_window_layers", 28) < config.get("num_hidden_layers", 0)
    return config.get("sliding_window", 4096) if used and config.get("use_sliding_window") else None
