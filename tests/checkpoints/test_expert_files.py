"""Experts as published files hold them."""

import json

import chex
import numpy as np
import pytest
import safetensors.numpy

import jaxprefix as jp
from tests.models.families import tiny_config
from tests.tiny import tiny_model

QUANTISED = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}


def saved(folder, family, **config):
    """Export a model, and give it with the tensors of its file."""
    model = tiny_model(**tiny_config(family) | config)
    jp.save_pretrained(model, folder)
    return model, safetensors.numpy.load_file(folder / "model.safetensors")


def rewrite(folder, tensors, **config):
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))


@pytest.fixture
def mxfp4(tmp_path):
    """The tensors of a gpt-oss folder in `tmp_path`, whose experts are random blocks."""
    _, tensors = saved(tmp_path, "gpt_oss", hidden_size=64, intermediate_size=32)
    random = np.random.default_rng(0)
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = random.integers(0, 256, (experts, outputs, inputs // 32, 16), np.uint8)
        tensors[f"{name}_scales"] = random.integers(118, 126, (experts, outputs, inputs // 32), np.uint8)
    rewrite(tmp_path, tensors, quantization_config=QUANTISED)
    return tensors


def test_mxfp4_is_expanded_and_is_exported_as_plain_weights(mxfp4, tmp_path):
    name = "model.layers.1.mlp.experts.gate_up_proj"
    mxfp4[f"{name}_blocks"][2, 5, 1, :2] = [0x71, 0x0D]
    mxfp4[f"{name}_scales"][2, 5, 1] = 125
    rewrite(tmp_path, mxfp4)
    model = jp.load_pretrained(tmp_path)
    assert np.asarray(jp.to_hf_tensors(model)[name])[2, 32:36, 5].tolist() == [0.5 / 4, 6 / 4, -3 / 4, 0]

    jp.save_pretrained(model, tmp_path / "export")
    assert "quantization_config" not in json.loads((tmp_path / "export/config.json").read_text())
    chex.assert_trees_all_equal(jp.load_pretrained(tmp_path / "export").params, model.params)


def test_mxfp4_is_expanded_as_transformers_does_it(mxfp4, tmp_path):
    torch = pytest.importorskip("torch")
    peer = pytest.importorskip("transformers.integrations.mxfp4")
    tensors = jp.to_hf_tensors(jp.load_pretrained(tmp_path))
    for matrix in ("gate_up_proj", "down_proj"):
        name = f"model.layers.0.mlp.experts.{matrix}"
        blocks = torch.tensor(mxfp4[f"{name}_blocks"])
        scales = torch.tensor(mxfp4[f"{name}_scales"])
        np.testing.assert_array_equal(tensors[name], peer.convert_moe_packed_tensors(blocks, scales).float())


def test_blocks_that_do_not_fit_their_scales_are_refused(mxfp4, tmp_path):
    name = "model.layers.0.mlp.experts.down_proj_scales"
    rewrite(tmp_path, mxfp4 | {name: mxfp4[name][:3]})
    with pytest.raises(jp.InputError, match="are not MXFP4"):
        jp.load_pretrained(tmp_path)


@pytest.mark.parametrize(("family", "method"), [("qwen3_moe", "fp8"), ("gpt_oss", "bitsandbytes")])
def test_other_quantisation_is_refused_with_the_remedy(family, method, tmp_path):
    _, tensors = saved(tmp_path, family)
    rewrite(tmp_path, tensors, quantization_config={"quant_method": method})
    with pytest.raises(jp.UnsupportedError, match="dequantise them in transformers"):
        jp.load_pretrained(tmp_path)


def test_qwens_experts_are_exported_one_by_one_and_are_read_in_either_form(tmp_path):
    model, tensors = saved(tmp_path, "qwen3_moe")
    assert tensors["model.layers.2.mlp.experts.5.up_proj.weight"].shape == (12, 16)
    chex.assert_trees_all_equal(jp.load_pretrained(tmp_path).params, model.params)
    rewrite(tmp_path, {name: np.ascontiguousarray(x) for name, x in jp.to_hf_tensors(model).items()})
    chex.assert_trees_all_equal(jp.load_pretrained(tmp_path).params, model.params)


@pytest.mark.parametrize(("experts", "message"), [(7, r"experts\.6\.gate_proj\.weight is missing"), (5, r"experts\.5")])
def test_a_wrong_number_of_experts_is_named(experts, message, tmp_path):
    _, tensors = saved(tmp_path, "qwen3_moe")
    rewrite(tmp_path, tensors, num_local_experts=experts)
    with pytest.raises(jp.InputError, match=message):
        jp.load_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("config", "message"), [({"num_experts": 4}, "are one setting"), ({"num_experts_per_tok": 7}, "is more than")]
)
def test_a_config_that_contradicts_itself_is_refused(config, message):
    with pytest.raises(jp.InputError, match=message):
        tiny_model(**tiny_config("qwen3_moe") | config)
