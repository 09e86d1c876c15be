import numpy as np
import pytest

import jaxprefix as jp
from tests.models.families import tiny_config
from tests.tiny import tiny_model

TOKENS = np.arange(12)[None]


def test_both_spellings_of_rope_theta_mean_the_same():
    old = tiny_model(rope_theta=1e6)
    new = tiny_model(rope_parameters={"rope_type": "default", "rope_theta": 1e6})
    np.testing.assert_array_equal(old.logits(TOKENS), new.logits(TOKENS))
    assert not np.allclose(old.logits(TOKENS), tiny_model().logits(TOKENS), atol=1e-3)


@pytest.mark.parametrize(
    ("option", "named"),
    [
        ({"model_type": "gemma3_text", "attn_logit_softcapping": 30.0}, "attn_logit_softcapping"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"model_type": "gemma2", "hidden_activation": "gelu"}, "hidden_activation"),
        ({"model_type": "granitemoehybrid"}, "num_local_experts=8"),
        ({"model_type": "granitemoehybrid", "num_local_experts": 0}, "mamba"),
        ({"model_type": "qwen3_5_text", "attn_output_gate": False}, "attn_output_gate"),
        ({"model_type": "qwen3_5_text", "output_gate_type": "sigmoid"}, "output_gate_type"),
        ({"layer_types": ["sliding_attention"] * 2}, "sliding_attention"),
        ({"attn_logit_softcapping": 30.0}, "attn_logit_softcapping"),
        ({"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_scaling": {"rope_type": "spiral"}}, "spiral"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"layer_types": ["linear_attention"] * 2}, "linear_attention"),
        ({"model_type": "gpt2"}, "gpt2"),
    ],
)
def test_an_option_that_is_not_implemented_is_refused_by_name(option, named):
    with pytest.raises(jp.UnsupportedError, match=named):
        tiny_model(**option)


def test_dropout_is_left_out_with_one_warning(caplog):
    for _ in range(2):
        tiny_model(attention_dropout=0.123)
    assert caplog.text.count("attention_dropout=0.123 is not applied") == 1


@pytest.mark.parametrize(
    ("config", "most", "named"),
    [
        ({"max_position_embeddings": 8, "rope_scaling": {"type": "yarn", "factor": 4.0}}, 32, "YaRN lengthens to 32"),
        (tiny_config("phi3"), 256, "original_max_position_embeddings=256.*set short_factor"),
    ],
)
def test_a_scaled_rope_sets_the_longest_sequence(config, most, named):
    arch = tiny_model(**config).module.arch
    arch.check_length(most, "The row")
    with pytest.raises(jp.UnsupportedError, match=named):
        arch.check_length(most + 1, "The row")


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("llama", "model_type", ["llama"]),
        ("llama", "max_position_embeddings", None),
        ("mistral", "sliding_window", 0),
        ("gemma2", "final_logit_softcapping", 0),
        ("gemma2", "query_pre_attn_scalar", None),
        ("granite", "attention_multiplier", None),
        ("granite", "logits_scaling", "4"),
        ("lfm2", "conv_L_cache", 0),
        ("qwen3_5_text", "linear_conv_kernel_dim", None),
    ],
)
def test_a_key_with_an_impossible_value_is_named(family, key, value):
    with pytest.raises(jp.InputError, match=f"{key} must be"):
        tiny_model(**tiny_config(family) | {key: value})
