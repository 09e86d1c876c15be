"""Phi-3, Phi-3.5, Phi-4 and Phi-4-mini: fused projections, and RoPE that may be partial or LongRoPE."""

from typing import Any

from jaxprefix.models.architecture import Architecture
from jaxprefix.models.attention import Attention
from jaxprefix.models.blocks import Block
from jaxprefix.models.config_keys import sliding_window
from jaxprefix.models.decoder import Decoder
from jaxprefix.models.mlp import GatedMlp
from jaxprefix.models.rope import Rope

DEFAULTS = {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5}


def build(config: dict[str, Any]) -> Decoder:
    config = DEFAULTS | config
    block = Block(Attention(fused=True), GatedMlp(fused=True), _rope(config), sliding_window(config))
    # Every layer has the window, whatever layer_types says.
    arch = Architecture.from_config(config, {"full_attention": block, "sliding_attention": block})
    return Decoder(arch, lora_targets=("qkv_proj",))


def _rope(config: dict[str, Any]) -> Rope:
    """The first Phi-3 configs call LongRoPE "su" or "yarn"."""
    settings = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if settings.get("rope_type", settings.get("type")) in ("su", "yarn"):
        settings = settings | {"rope_type": "longrope"}
    return Rope.from_config(config | {"rope_scaling": settings}, partial=True)
