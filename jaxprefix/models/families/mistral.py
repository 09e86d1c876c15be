"""Mistral: Llama without biases, and with a sliding window unless the config turns it off."""

import dataclasses
from typing import Any

from jaxprefix.models.architecture import Architecture
from jaxprefix.models.attention import Attention
from jaxprefix.models.blocks import Block
from jaxprefix.models.config_keys import sliding_window
from jaxprefix.models.decoder import Decoder
from jaxprefix.models.mlp import GatedMlp
from jaxprefix.models.rope import Rope

DEFAULTS = {"max_position_embeddings": 131_072, "num_key_value_heads": 8}


def build(config: dict[str, Any]) -> Decoder:
    config = DEFAULTS | config
    full = Block(Attention(), GatedMlp(), Rope.from_config(config))
    sliding = dataclasses.replace(full, window=sliding_window({"sliding_window": 4096, **config}))
    blocks = {"full_attention": full, "sliding_attention": sliding}
    return Decoder(Architecture.from_config(config, blocks, pattern=["sliding_attention"]))
