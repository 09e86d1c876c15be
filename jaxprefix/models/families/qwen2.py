"""Qwen2 and Qwen2.5: biases on queries, keys and values."""

from typing import Any

from jaxprefix.models.architecture import Architecture
from jaxprefix.models.decoder import Decoder

DEFAULTS = {"max_position_embeddings": 32_768, "num_key_value_heads": 32}


def build(config: dict[str, Any]) -> Decoder:
    arch = Architecture.from_config(DEFAULTS | config, qkv_bias=True, sliding_window=sliding_window(config))
    return Decoder(arch)


def sliding_window(config: dict[str, Any]) -> int | None:
    """Give the size of the window if it is switched on and any layer uses it, and otherwise None."""
    if config.get("layer_types"):
        is_used = "sliding_attention" in config["layer_types"]
    else:
        is_used = config.get("max_window_layers", 28) < config.get("num_hidden_layers", 0)
    if is_used and config.get("use_sliding_window"):
        return config.get("sliding_window", 4096)
    return None
