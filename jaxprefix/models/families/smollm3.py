"""SmolLM3: Llama in which some layers, by default every fourth, have no RoPE."""

import dataclasses
from typing import Any

from jaxprefix.errors import InputError
from jaxprefix.models.architecture import Architecture
from jaxprefix.models.config_keys import positive, sliding_window
from jaxprefix.models.decoder import Decoder
from jaxprefix.models.families import llama

CLASS_NAME = "SmolLM3ForCausalLM"
DEFAULTS = {
    "max_position_embeddings": 32_768,
    "num_key_value_heads": 4,
    "tie_word_embeddings": True,
    "rope_theta": 2_000_000.0,
    "no_rope_layer_interval": 4,
}


def build(config: dict[str, Any]) -> Decoder:
    config = DEFAULTS | config
    full = llama.block(config)
    sliding = dataclasses.replace(full, window=sliding_window(config))
    uses_rope = _uses_rope(config)
    # If the window is switched on, it is in the layers that have no RoPE.
    without_rope = "sliding_attention" if config.get("use_sliding_window") else "full_attention"
    pattern = ["full_attention" if flag else without_rope for flag in uses_rope]
    arch = Architecture.from_config(config, {"full_attention": full, "sliding_attention": sliding}, pattern)

    blocks = []
    for block, flag in zip(arch.blocks, uses_rope, strict=False):
        blocks.append(block if flag else dataclasses.replace(block, rope=None))
    return Decoder(dataclasses.replace(arch, blocks=tuple(blocks)))


def _uses_rope(config: dict[str, Any]) -> list[bool]:
    """Tell for each layer whether it has RoPE. In spite of the name, a 1 in `no_rope_layers` says that it does."""
    count = positive(config, "num_hidden_layers")
    flags = config.get("no_rope_layers")
    if flags is None:
        interval = positive(config, "no_rope_layer_interval")
        flags = [(layer + 1) % interval for layer in range(count)]
    if len(flags) < count:
        raise InputError(f"no_rope_layers lists {len(flags)} layers, but num_hidden_layers is {count}.")
    return [bool(flag) for flag in flags]
