import json
import shutil

import chex
import jax
import numpy as np
import pytest
import safetensors.numpy

import jaxprefix as jp
from jaxprefix.checkpoints.peft import base_source, read_lora
from jaxprefix.errors import UnsupportedError
from tests.tiny import tiny_model


@pytest.fixture
def adapted(tmp_path):
    """A model whose base is saved in `base`, and whose adapter is saved in `adapter`."""
    base = tiny_model()
    model = jp.add_lora(jax.random.key(0), base)
    jp.save_pretrained(base, tmp_path / "base")
    jp.save_adapter(model, tmp_path / "adapter", tmp_path / "base")
    return model


def store(folder, name, tensor):
    file = folder / "adapter_model.safetensors"
    tensors = safetensors.numpy.load_file(file)
    tensors[f"base_model.model.{name}"] = np.asarray(tensor)
    safetensors.numpy.save_file(tensors, file)


def test_absent_targets_and_copies_of_the_base_change_nothing(adapted, tmp_path):
    file = tmp_path / "adapter/adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"target_modules": ["fc1", "q_proj", "v_proj"]}))
    store(tmp_path / "adapter", "model.embed_tokens.weight", adapted.frozen["embedding"])
    store(tmp_path / "adapter", "lm_head.weight", adapted.frozen["head"])
    loaded = jp.load_pretrained(tmp_path / "adapter")
    chex.assert_trees_all_equal((loaded.params, loaded.frozen), (adapted.params, adapted.frozen))


@pytest.mark.parametrize("name", ["model.embed_tokens.weight", "lm_head.weight", "lm_head.lora_B.weight"])
def test_an_adapter_that_changes_the_embedding_or_the_head_is_refused(name, adapted, tmp_path):
    store(tmp_path / "adapter", name, np.ones(adapted.frozen["embedding"].shape, np.float32))
    with pytest.raises(UnsupportedError, match=r"the adapter changes .*merge_and_unload"):
        jp.load_pretrained(tmp_path / "adapter")


def test_an_adapter_beside_a_model_is_not_put_on_another_base(adapted, tmp_path):
    shutil.copy(tmp_path / "base/config.json", tmp_path / "adapter")
    chex.assert_trees_all_equal(jp.load_pretrained(tmp_path / "adapter").frozen, adapted.frozen)
    shutil.copy(tmp_path / "base/model.safetensors", tmp_path / "adapter")
    with pytest.raises(jp.InputError, match="holds both a model and an adapter"):
        jp.load_pretrained(tmp_path / "adapter")


@pytest.mark.parametrize(
    ("option", "value"), [("use_dora", True), ("monteclora_config", {"num_samples": 8}), ("layers_to_transform", 0)]
)
def test_an_option_that_would_give_another_model_is_refused_by_name(option, value, tmp_path):
    config = {"peft_type": "LORA", "target_modules": ["q_proj"], option: value}
    (file := tmp_path / "adapter_config.json").write_text(json.dumps(config))
    with pytest.raises(UnsupportedError, match=f"{option}.*merge_and_unload"):
        read_lora(file)


def test_an_adapters_base_is_fetched_at_the_revision_that_it_names(tmp_path):
    (tmp_path / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": "lab/m", "revision": "v1.0"}))
    assert base_source(tmp_path / "adapter_config.json") == "lab/m@v1.0"
