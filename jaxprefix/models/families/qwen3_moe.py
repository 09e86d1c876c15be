"""Qwen3's mixture of experts. Some layers may have a plain MLP, and a window applies to all of them."""

from typing import Any

from jaxprefix.models.architecture import Architecture
from jaxprefix.models.attention import Attention
from jaxprefix.models.blocks import Block
from jaxprefix.models.config_keys import positive, sliding_window
from jaxprefix.models.decoder import Decoder
from jaxprefix.models.expert_files import SeparateExpertsDecoder
from jaxprefix.models.experts import Experts
from jaxprefix.models.mlp import GatedMlp
from jaxprefix.models.rope import Rope
from jaxprefix.models.routing import Router

CLASS_NAME = "Qwen3MoeForCausalLM"
DEFAULTS = {
    "num_key_value_heads": 4,
    "max_position_embeddings": 32_768,
    "sliding_window": 4096,
    "decoder_sparse_step": 1,
    "moe_intermediate_size": 768,
}


def build(config: dict[str, Any]) -> Decoder:
    config = DEFAULTS | config
    config.pop("layer_types", None)  # This family does not read it in transformers.
    has_bias = bool(config.get("attention_bias"))
    attention = Attention(qkv_bias=has_bias, output_bias=has_bias, qk_norm="head")
    experts = Experts(positive(config, "moe_intermediate_size"), renormalised=bool(config.get("norm_topk_prob")))
    rope = Rope.from_config(config)
    window = sliding_window(config) if config.get("use_sliding_window") else None
    blocks = {"dense": Block(attention, GatedMlp(), rope, window), "sparse": Block(attention, experts, rope, window)}

    pattern = [_layer_type(config, layer) for layer in range(positive(config, "num_hidden_layers"))]
    router = Router.from_config(config, experts=128, per_token=8) if "sparse" in pattern else None
    arch = Architecture.from_config(config, blocks, pattern, router=router)
    return SeparateExpertsDecoder(arch, hf_names={"router": "mlp.gate"})


def _layer_type(config: dict[str, Any], layer: int) -> str:
    is_in_step = (layer + 1) % positive(config, "decoder_sparse_step") == 0
    return "sparse" if is_in_step and layer not in (config.get("mlp_only_layers") or ()) else "dense"
