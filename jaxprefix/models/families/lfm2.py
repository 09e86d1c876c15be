"""LFM2: most layers mix tokens by a short gated convolution, and the others attend with norms on queries and keys."""

from typing import Any

from jaxprefix.models.architecture import Architecture
from jaxprefix.models.attention import Attention
from jaxprefix.models.blocks import Block
from jaxprefix.models.config_keys import positive
from jaxprefix.models.convolution import GatedConvolution
from jaxprefix.models.decoder import Decoder
from jaxprefix.models.mlp import GatedMlp
from jaxprefix.models.rope import Rope

DEFAULTS = {
    "intermediate_size": 12_288,
    "num_key_value_heads": 8,
    "max_position_embeddings": 128_000,
    "rope_theta": 1_000_000.0,
    "norm_eps": 1e-5,
    "tie_word_embeddings": True,
    "conv_L_cache": 3,
    "block_auto_adjust_ff_dim": True,
    "block_ffn_dim_multiplier": 1.0,
    "block_multiple_of": 256,
}
HF_NAMES = {
    "input_layernorm": "operator_norm",
    "post_attention_layernorm": "ffn_norm",
    "in_proj": "conv.in_proj",
    "conv": "conv.conv",
    "out_proj": "conv.out_proj",
    "q_norm": "self_attn.q_layernorm",
    "k_norm": "self_attn.k_layernorm",
    "o_proj": "self_attn.out_proj",
    "gate_proj": "feed_forward.w1",
    "up_proj": "feed_forward.w3",
    "down_proj": "feed_forward.w2",
    "norm": "embedding_norm",
}


def build(config: dict[str, Any]) -> Decoder:
    config = DEFAULTS | config
    config["rms_norm_eps"] = config["norm_eps"]
    config["tie_word_embeddings"] = config.get("tie_embedding", config["tie_word_embeddings"])
    mlp = GatedMlp(width=_mlp_width(config))
    convolution = GatedConvolution(reach=positive(config, "conv_L_cache") - 1, bias=bool(config.get("conv_bias")))
    blocks = {
        "conv": Block(convolution, mlp),
        "full_attention": Block(Attention(qk_norm="head"), mlp, Rope.from_config(config)),
    }
    layers = range(positive(config, "num_hidden_layers"))
    attending = layers if config.get("full_attn_idxs") is None else config["full_attn_idxs"]
    pattern = ["full_attention" if layer in attending else "conv" for layer in layers]
    return Decoder(Architecture.from_config(config, blocks, pattern), hf_names=HF_NAMES)


def _mlp_width(config: dict[str, Any]) -> int:
    width = positive(config, "block_ff_dim" if "block_ff_dim" in config else "intermediate_size")
    if not config["block_auto_adjust_ff_dim"]:
        return width
    width = int(2 * width / 3)
    if config["block_ffn_dim_multiplier"] is None:
        return width
    unit = positive(config, "block_multiple_of")
    return unit * -(-int(config["block_ffn_dim_multiplier"] * width) // unit)
