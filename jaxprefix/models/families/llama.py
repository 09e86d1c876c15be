"""Llama, and the models that share its config, such as SmolLM2."""

from typing import Any

from jaxprefix.models.architecture import Architecture
from jaxprefix.models.attention import Attention
from jaxprefix.models.blocks import Block
from jaxprefix.models.decoder import Decoder
from jaxprefix.models.mlp import GatedMlp
from jaxprefix.models.rope import Rope


def build(config: dict[str, Any]) -> Decoder:
    config = {"max_position_embeddings": 2048, **config}
    return Decoder(Architecture.from_config(config, {"full_attention": block(config)}))


def block(config: dict[str, Any], **switches: Any) -> Block:
    """Make Llama's block, with the biases that the config asks for, and with these `switches` on its attention."""
    has_bias = bool(config.get("attention_bias"))
    attention = Attention(qkv_bias=has_bias, output_bias=has_bias, **switches)
    return Block(attention, GatedMlp(bias=bool(config.get("mlp_bias"))), Rope.from_config(config))
