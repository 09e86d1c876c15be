import numpy as np
import pytest

import jaxprefix as jp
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
        ({"attention_dropout": 0.1}, "attention_dropout"),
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


def test_a_sliding_window_is_refused_only_once_a_sequence_passes_it():
    model = tiny_model(model_type="mistral", sliding_window=11)
    scored = TOKENS > 0
    np.testing.assert_array_equal(model.logits(TOKENS[:, :11]), tiny_model().logits(TOKENS[:, :11]))
    for run in (lambda: model.logits(TOKENS), lambda: jp.score(model, TOKENS, scored)):
        with pytest.raises(jp.UnsupportedError, match=r"12 tokens.*sliding_window=11"):
            run()


def test_a_window_that_qwen_leaves_switched_off_sets_no_limit():
    assert tiny_model(model_type="qwen2", sliding_window=3, use_sliding_window=False).module.arch.max_length == 1024
