"""The families that tests are generated for. They come from the package's own table, so a new one is tested at once."""

from jaxprefix.models.families import FAMILIES, build_module
from tests.marks import long
from tests.tiny import CONFIG

_DECODERS = {name: family for name, family in FAMILIES.items() if ".acoustic." not in family.__name__}

PLAIN = [name for name, family in _DECODERS.items() if not hasattr(family, "sized")]
"""These are compared with transformers."""

LOOPED = sorted({family.__name__.rpartition(".")[2] for family in _DECODERS.values() if hasattr(family, "sized")})
"""These are compared with the results of their makers' code, in `tests/fixtures`. Aliases are listed only once."""

ACOUSTIC = [name for name in FAMILIES if name not in _DECODERS]

WITH_EXPERTS = ["qwen3_moe", "gpt_oss"]

WINDOW = 5

_GRANITE = {"embedding_multiplier": 3, "attention_multiplier": 0.2, "residual_multiplier": 0.6, "logits_scaling": 2}
_GEMMA = {"sliding_window": WINDOW, "query_pre_attn_scalar": 20}
_QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1}
_EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 2}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
_LONGROPE = {"type": "longrope", "short_factor": [1.0, 1.5, 3.0], "long_factor": [2.0, 4.0, 8.0]}

SWITCHES = {
    "mistral": {"sliding_window": WINDOW},
    "qwen2": {"tie_word_embeddings": True, **_QWEN_WINDOW},
    "qwen3": _QWEN_WINDOW,
    "gemma2": {**_GEMMA, "num_hidden_layers": 3, "attn_logit_softcapping": 1.5, "final_logit_softcapping": 3.0},
    "gemma3_text": {**_GEMMA, "sliding_window_pattern": 2, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "granite": _GRANITE,
    "granitemoehybrid": {
        **_GRANITE,
        "layer_types": ["attention", "attention"],
        "num_local_experts": 0,
        "shared_intermediate_size": 20,
        "position_embedding_type": "rope",
        "mamba_n_heads": 4,
    },
    "lfm2": {"num_hidden_layers": 4, "full_attn_idxs": [1, 3], "conv_bias": True, "block_multiple_of": 5},
    "olmo3": {"sliding_window": WINDOW, "num_hidden_layers": 5, "rope_scaling": _YARN},
    "phi3": {
        "hidden_size": 32,
        "sliding_window": WINDOW,
        "partial_rotary_factor": 0.75,
        "original_max_position_embeddings": 256,
        "rope_scaling": _LONGROPE,
    },
    "qwen3_5_text": {
        "num_hidden_layers": 4,
        "full_attention_interval": 2,
        "partial_rotary_factor": 0.5,
        "linear_num_key_heads": 2,
        "linear_key_head_dim": 6,
        "linear_num_value_heads": 4,
        "linear_value_head_dim": 5,
    },
    "smollm3": {"no_rope_layers": [0, 1], "use_sliding_window": True, "sliding_window": WINDOW},
    "qwen3_moe": {**_EXPERTS, "moe_intermediate_size": 12, "num_hidden_layers": 3, "mlp_only_layers": [0]},
    "gpt_oss": {**_EXPERTS, "sliding_window": WINDOW, "swiglu_limit": 1.0},
}
"""What a family's tiny config sets, so that each of its features changes the results."""

_ONE_OF_EACH_KIND = ["gemma2", "gpt_oss"]

IN_FULL = [name if name in _ONE_OF_EACH_KIND else long(name) for name in PLAIN]
"""All of `PLAIN`, for the tests that take seconds. `make test` runs those for one family of each kind of layer."""


def tiny_config(family):
    """transformers gives the padding token's embedding no gradient, and some families' default is beyond `CONFIG`."""
    return CONFIG | {"model_type": family, "pad_token_id": None} | SWITCHES.get(family, {})


HYBRID = [name for name in PLAIN if build_module(tiny_config(name)).arch.reach]
"""These have layers that convolve, and may carry a state as well."""
