"""Each family against transformers, in both directions."""

import json

import numpy as np
import pytest

import jaxprefix as jp
from tests.models.families import PLAIN
from tests.tiny import CONFIG, VOCABULARY, tiny_model

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

TOKENS = np.random.default_rng(0).integers(0, VOCABULARY, (2, 40))
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
# Switches that a family's own case turns on. The mistral window is exactly as long as the rows.
SWITCHES = {"mistral": {"sliding_window": 40}, "qwen2": {"tie_word_embeddings": True}}
VARIANTS = {
    **{family: {"model_type": family, **SWITCHES.get(family, {})} for family in PLAIN},
    "llama, tied": {"tie_word_embeddings": True},
    "llama, biases": {"attention_bias": True, "mlp_bias": True},
    "rope_theta": {"rope_theta": 1e6, "rope_scaling": None},
    "rope_parameters": {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}},
    "llama3": {"rope_scaling": {"rope_type": "llama3", **LLAMA3}},
    "linear": {"rope_scaling": {"type": "linear", "factor": 2.0}},
    "dynamic": {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}},
    "yarn": {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}},
}


def peer_logits(peer):
    with torch.no_grad():
        return peer.float()(torch.tensor(TOKENS)).logits.numpy()


@pytest.mark.parametrize("variant", VARIANTS)
def test_transformers_loads_an_export_and_gives_its_logits(variant, tmp_path):
    model = tiny_model(**VARIANTS[variant])
    jp.save_pretrained(model, tmp_path)
    peer, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    np.testing.assert_allclose(model.logits(TOKENS), peer_logits(peer), atol=1e-4)


@pytest.mark.parametrize("family", PLAIN)
def test_a_sharded_bfloat16_folder_from_transformers_gives_its_logits(family, tmp_path):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**CONFIG | {"model_type": family}, initializer_range=0.25)
    transformers.AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(tmp_path, max_shard_size="4KB")
    assert len(set(json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"].values())) > 1
    peer = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    np.testing.assert_allclose(jp.load_pretrained(tmp_path).logits(TOKENS), peer_logits(peer), atol=1e-4)


def test_the_shared_gradient_is_transformers_dense_one(tmp_path):
    model = tiny_model(tie_word_embeddings=True)
    tokens = TOKENS.copy()
    tokens[1, :30] = tokens[0, :30]
    scored = np.broadcast_to(np.arange(40) >= 30, tokens.shape)
    grads = jp.to_hf_tensors(model, jp.score(model, tokens, scored).backward(model, scored * 1.0).params)

    jp.save_pretrained(model, tmp_path)
    peer = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    ids = torch.tensor(tokens)
    peer(ids).logits[:, 29:-1].log_softmax(-1).gather(-1, ids[:, 30:, None]).sum().backward()
    assert grads.keys() == dict(peer.named_parameters()).keys()
    for name, parameter in peer.named_parameters():
        np.testing.assert_allclose(grads[name], parameter.grad, atol=2e-4, rtol=2e-4, err_msg=name)
