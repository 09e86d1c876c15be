"""gpt-oss: experts with biases and clamps, a sink for each head, and a window in every second layer."""

from typing import Any

from jaxprefix.models.architecture import Architecture
from jaxprefix.models.blocks import Block
from jaxprefix.models.config_keys import positive, positive_number, sliding_window
from jaxprefix.models.decoder import Decoder
from jaxprefix.models.expert_files import Mxfp4Decoder
from jaxprefix.models.experts import ClampedExperts
from jaxprefix.models.rope import Rope
from jaxprefix.models.routing import Router
from jaxprefix.models.sinks import SinkAttention

CLASS_NAME = "GptOssForCausalLM"
DEFAULTS = {
    "head_dim": 64,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
    "sliding_window": 128,
    "rms_norm_eps": 1e-5,
    "attention_bias": True,
    "swiglu_alpha": 1.702,
    "swiglu_limit": 7.0,
}
HF_NAMES = {"before": "self_attn", "clamped_experts": "mlp.experts"}
_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}
_THETA = 150_000.0


def build(config: dict[str, Any]) -> Decoder:
    config = DEFAULTS | config
    if (config.get("quantization_config") or {}).get("quant_method") == "mxfp4":
        del config["quantization_config"]  # The weights are expanded as they are read, and are exported so.
    has_bias = bool(config["attention_bias"])
    attention = SinkAttention(qkv_bias=has_bias, output_bias=has_bias)
    width = positive(config, "intermediate_size")
    limit = positive_number(config, "swiglu_limit")
    alpha = positive_number(config, "swiglu_alpha")
    experts = ClampedExperts(width, renormalised=True, limit=limit, alpha=alpha)
    scaling = {} if config.get("rope_parameters") or config.get("rope_scaling") else {"rope_parameters": _YARN}
    rope = Rope.from_config({"rope_theta": _THETA, **config, **scaling})
    blocks = {
        "sliding_attention": Block(attention, experts, rope, sliding_window(config)),
        "full_attention": Block(attention, experts, rope),
    }
    router = Router.from_config(config, experts=128, per_token=4)
    return Mxfp4Decoder(Architecture.from_config(config, blocks, list(blocks), router=router), hf_names=HF_NAMES)
