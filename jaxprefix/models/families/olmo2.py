"""OLMo 2: a norm after each branch and none before it, and norms over all heads' queries and keys together."""

from typing import Any

from jaxprefix.models.architecture import Architecture
from jaxprefix.models.attention import Attention
from jaxprefix.models.blocks import Block
from jaxprefix.models.decoder import Decoder
from jaxprefix.models.mlp import GatedMlp
from jaxprefix.models.rope import Rope

DEFAULTS = {"max_position_embeddings": 2048, "rms_norm_eps": 1e-5}
HF_NAMES = {"input_layernorm_2": "post_attention_layernorm", "post_attention_layernorm_2": "post_feedforward_layernorm"}


def build(config: dict[str, Any]) -> Decoder:
    config = DEFAULTS | config
    block = Block(attention(config), GatedMlp(), Rope.from_config(config))
    return decoder(config, {"full_attention": block}, pattern=["full_attention"])


def attention(config: dict[str, Any]) -> Attention:
    has_bias = bool(config.get("attention_bias"))
    return Attention(qkv_bias=has_bias, output_bias=has_bias, qk_norm="all")


def decoder(config: dict[str, Any], blocks: dict[str, Block], pattern: list[str]) -> Decoder:
    arch = Architecture.from_config(config, blocks, pattern, first_norms=False, second_norms="branch")
    return Decoder(arch, hf_names=HF_NAMES)
