"""Granite 3: Llama with factors on its embeddings, scores, branches and logits."""

from typing import Any

from jaxprefix.models.architecture import Architecture
from jaxprefix.models.config_keys import positive_number
from jaxprefix.models.decoder import Decoder
from jaxprefix.models.families import llama

DEFAULTS = {
    "max_position_embeddings": 2048,
    "embedding_multiplier": 1.0,
    "attention_multiplier": 1.0,
    "residual_multiplier": 1.0,
    "logits_scaling": 1.0,
}


def build(config: dict[str, Any]) -> Decoder:
    config = DEFAULTS | config
    block = llama.block(config, scale=positive_number(config, "attention_multiplier"))
    return Decoder(Architecture.from_config(config, {"full_attention": block}, **factors(config)))


def factors(config: dict[str, Any]) -> dict[str, Any]:
    """Read the factors that are switches of the `Architecture`."""
    return {
        "embedding_scale": positive_number(config, "embedding_multiplier"),
        "branch_scale": positive_number(config, "residual_multiplier"),
        "logit_scale": 1 / positive_number(config, "logits_scaling"),
    }
