"""Granite 4, for the models that have neither Mamba layers nor experts, such as granite-4.0-350m."""

import dataclasses
from typing import Any

from jaxprefix.models.architecture import Architecture
from jaxprefix.models.config_keys import positive, positive_number, refuse_unless
from jaxprefix.models.decoder import Decoder
from jaxprefix.models.families import granite, llama
from jaxprefix.models.mlp import GatedMlp
from jaxprefix.models.rope import Rope

CLASS_NAME = "GraniteMoeHybridForCausalLM"
DEFAULTS = {**granite.DEFAULTS, "num_local_experts": 8, "shared_intermediate_size": 1024}
HF_NAMES = {"gate_up_proj": "shared_mlp.input_linear", "down_proj": "shared_mlp.output_linear"}


def build(config: dict[str, Any]) -> Decoder:
    config = DEFAULTS | config
    refuse_unless(config, num_local_experts=(0,))
    has_rope = config.get("position_embedding_type") == "rope"
    block = dataclasses.replace(
        llama.block(config, scale=positive_number(config, "attention_multiplier")),
        feed_forward=GatedMlp(fused=True, width=positive(config, "shared_intermediate_size")),
        rope=Rope.from_config(config) if has_rope else None,
    )
    blocks = {"attention": block, "full_attention": block}
    # A config that lists no layer_types has only Mamba layers, which are refused.
    arch = Architecture.from_config(config, blocks, pattern=["mamba"], **granite.factors(config))
    return Decoder(arch, hf_names=HF_NAMES)
