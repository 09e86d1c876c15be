"""OLMo 3: OLMo 2 with a window in three layers of four. Only the other layers' RoPE is scaled."""

from typing import Any

from jaxprefix.models.blocks import Block
from jaxprefix.models.config_keys import sliding_window
from jaxprefix.models.decoder import Decoder
from jaxprefix.models.families import olmo2
from jaxprefix.models.mlp import GatedMlp
from jaxprefix.models.rope import Rope

DEFAULTS = {**olmo2.DEFAULTS, "sliding_window": 4096}
_THETA = 500_000.0


def build(config: dict[str, Any]) -> Decoder:
    config = DEFAULTS | config
    attention = olmo2.attention(config)
    # In transformers, `rope_theta` is only that of the layers without a window.
    full_rope = Rope.of_layer_type(config, "full_attention", config.get("rope_theta", _THETA))
    sliding_rope = Rope.of_layer_type(config, "sliding_attention", _THETA)
    blocks = {
        "full_attention": Block(attention, GatedMlp(), full_rope),
        "sliding_attention": Block(attention, GatedMlp(), sliding_rope, sliding_window(config)),
    }
    return olmo2.decoder(config, blocks, pattern=["sliding_attention"] * 3 + ["full_attention"])
