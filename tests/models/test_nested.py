"""Text models in multimodal checkpoints."""

import json

import chex
import jax
import numpy as np
import pytest
import safetensors.numpy

import jaxprefix as jp
from jaxprefix.models import build_module, merge_lora
from jaxprefix.models.nested import TEXT_TYPES
from tests.models.families import tiny_config
from tests.models.test_parity import TOKENS, TOLERANCE, adapted
from tests.tiny import relative_error, tiny_model

VISION = {
    "gemma3": {"num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 8, "patch_size": 2},
    "qwen3_5": {"depth": 1, "num_heads": 1, "out_hidden_size": 16, "num_position_embeddings": 4, "patch_size": 2},
}


def multimodal_config(model_type):
    vision = {"hidden_size": 8, "intermediate_size": 8, **VISION[model_type]}
    return {"model_type": model_type, "text_config": tiny_config(TEXT_TYPES[model_type]), "vision_config": vision}


@pytest.mark.parametrize(
    ("model_type", "text_module", "others"),
    [
        ("gemma3", "language_model.model.", ["vision_tower", "multi_modal_projector"]),
        ("gemma3", "model.language_model.", ["model.vision_tower", "model.multi_modal_projector"]),
        ("qwen3_5", "model.language_model.", ["model.visual", "mtp"]),
    ],
)
def test_the_text_model_loads_with_a_warning_and_is_exported_alone(model_type, text_module, others, tmp_path, caplog):
    model = jax.device_get(tiny_model(**tiny_config(TEXT_TYPES[model_type])))
    tensors = {f"{module}.layers.0.weight": np.ones(3, np.float32) for module in others}
    for name, tensor in jp.to_hf_tensors(model).items():
        tensors[name.replace("model.", text_module, 1)] = np.ascontiguousarray(tensor)
    safetensors.numpy.save_file(tensors, tmp_path / "model.safetensors")
    config = multimodal_config(model_type) | {"eos_token_id": [1, 2], "architectures": ["WithVision"]}
    (tmp_path / "config.json").write_text(json.dumps(config))

    loaded = jax.device_get(jp.load_pretrained(tmp_path))
    chex.assert_trees_all_equal(loaded.params, model.params)
    assert caplog.text.count("the vision tower is left out") == 1

    jp.save_pretrained(loaded, tmp_path / "export")
    exported_config = json.loads((tmp_path / "export/config.json").read_text())
    assert exported_config == json.loads(model.module.arch.hf_config) | {"eos_token_id": [1, 2]}


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"text_config": None}, "needs a text_config"),
        ({"text_config": tiny_config("llama")}, "model_type='llama'"),
        ({"text_config": tiny_config("gemma3_text") | {"final_logit_softcapping": 3.0}}, "final_logit_softcapping"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
    ],
)
def test_a_multimodal_config_that_is_not_implemented_is_refused_by_name(change, named):
    with pytest.raises(jp.JaxprefixError, match=named):
        build_module(multimodal_config("gemma3") | change)


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:Found missing adapter keys")  # Those of the vision tower, which stay at zero.
@pytest.mark.parametrize("model_type", TEXT_TYPES)
def test_a_folder_from_transformers_gives_its_logits_and_so_do_its_export_and_adapter(model_type, tmp_path):
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    peft = pytest.importorskip("peft")

    def assert_agrees(model, peer):
        wanted = peer(input_ids=torch.tensor(TOKENS)).logits.detach().numpy()
        assert relative_error(model.logits(TOKENS), wanted) < TOLERANCE

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**multimodal_config(model_type))
    peer = transformers.AutoModelForImageTextToText.from_config(config).eval()
    for parameter in peer.parameters():
        torch.nn.init.normal_(parameter, std=0.25)
    peer.save_pretrained(tmp_path / "base")
    base = jp.load_pretrained(tmp_path / "base")
    assert_agrees(base, peer)

    jp.save_pretrained(base, tmp_path / "export")
    assert_agrees(base, transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "export"))

    model = adapted(base)
    for folder in ("base", "export"):
        adapter = tmp_path / f"adapter on {folder}"
        jp.save_adapter(model, adapter, tmp_path / folder)
        peer_base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / folder)
        assert_agrees(merge_lora(model), peft.PeftModel.from_pretrained(peer_base, adapter))
        chex.assert_trees_all_equal(jp.load_pretrained(adapter).params, model.params)
