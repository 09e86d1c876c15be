"""Gemma 3's text model: Gemma 2 with norms on queries and keys, and five layers of six with a window."""

import dataclasses
from typing import Any

from jaxprefix.models.config_keys import positive, refuse_unless, sliding_window
from jaxprefix.models.decoder import Decoder
from jaxprefix.models.families import gemma2
from jaxprefix.models.nested import TextModel
from jaxprefix.models.rope import Rope

CLASS_NAME = "Gemma3ForCausalLM"
# The published multimodal configs leave out the sizes that have their default values.
DEFAULTS = {
    **gemma2.DEFAULTS,
    "vocab_size": 262_208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "max_position_embeddings": 131_072,
    "sliding_window_pattern": 6,
}


def build(config: dict[str, Any]) -> Decoder:
    config = DEFAULTS | config
    refuse_unless(config, attn_logit_softcapping=())  # transformers reads this key here, and does not apply it.
    full_rope = Rope.of_layer_type(config, "full_attention", config.get("rope_theta", 1_000_000.0))
    sliding_rope = Rope.of_layer_type(config, "sliding_attention", config.get("rope_local_base_freq", 10_000.0))
    full = gemma2.block(config, full_rope, qk_norm="head")
    sliding = dataclasses.replace(full, rope=sliding_rope, window=sliding_window(config))
    arch = gemma2.architecture(config, full, sliding, period=positive(config, "sliding_window_pattern"))
    return TextModel(arch, hf_names=gemma2.HF_NAMES)
