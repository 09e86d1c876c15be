"""Options of the configs, against transformers. `test_parity.py` has one config for each family."""

import numpy as np
import pytest

import jaxprefix as jp
from tests.marks import long
from tests.models.families import WINDOW, tiny_config
from tests.tiny import VOCABULARY, tiny_model

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

TOKENS = np.random.default_rng(0).integers(0, VOCABULARY, (2, 40))
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
VARIANTS = {
    "tied, with biases": {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    "rope_parameters": {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}},
    "llama3": {"rope_scaling": {"rope_type": "llama3", **LLAMA3}},
    "yarn, past max_position_embeddings": {"rope_scaling": YARN, "max_position_embeddings": 32},
    "keys that transformers ignores": {"sliding_window": WINDOW, "attention_dropout": 0.1},
}
MORE_VARIANTS = {
    "rope_theta": {"rope_theta": 1e6, "rope_scaling": None},
    "linear": {"rope_scaling": {"type": "linear", "factor": 2.0}},
    "dynamic": {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}},
    "mistral, no window": tiny_config("mistral") | {"sliding_window": None},
    "mistral, listed layers": tiny_config("mistral") | {"layer_types": ["full_attention", "sliding_attention"]},
    "qwen2, window off": tiny_config("qwen2") | {"use_sliding_window": False},
    "granite 4, no rope": tiny_config("granitemoehybrid") | {"position_embedding_type": "nope"},
    "smollm3, by interval": tiny_config("smollm3") | {"no_rope_layers": None, "num_hidden_layers": 5},
    "gemma3, thetas": tiny_config("gemma3_text") | {"rope_theta": 300.0, "rope_local_base_freq": 20.0},
    "olmo3, theta": tiny_config("olmo3") | {"rope_theta": 300.0},
    "phi3, su": tiny_config("phi3")
    | {"rope_scaling": {"type": "su", "short_factor": [1.0, 2.0, 3.0], "long_factor": [1.0, 2.0, 3.0]}}
    | {"original_max_position_embeddings": 16},
}


@pytest.mark.parametrize("variant", [*VARIANTS, *(long(name) for name in MORE_VARIANTS)])
def test_transformers_loads_an_export_and_gives_its_logits(variant, tmp_path):
    model = tiny_model(**(VARIANTS | MORE_VARIANTS)[variant])
    jp.save_pretrained(model, tmp_path)
    peer, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    np.testing.assert_allclose(model.logits(TOKENS), peer(torch.tensor(TOKENS)).logits.detach(), atol=1e-4)
