import json

import chex
import jax
import pytest
import safetensors.numpy

import jaxprefix as jp
from tests.tiny import tiny_model


def saved(folder, edit=lambda tensors: None, **config):
    model = tiny_model(**config)
    jp.save_pretrained(jax.device_get(model), folder)
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    edit(tensors)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    return model


@pytest.mark.parametrize("head_stored", [False, True])
def test_a_tied_checkpoint_loads_with_or_without_its_head(head_stored, tmp_path):
    def store_head(tensors):
        assert "lm_head.weight" not in tensors
        tensors.update({"lm_head.weight": tensors["model.embed_tokens.weight"]} if head_stored else {})

    model = saved(tmp_path, store_head, tie_word_embeddings=True)
    chex.assert_trees_all_equal(jp.load_pretrained(tmp_path).params, model.params)


def test_a_tied_checkpoint_loads_from_its_head_alone(tmp_path):
    def store_as_head(tensors):
        tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")

    model = saved(tmp_path, store_as_head, tie_word_embeddings=True)
    chex.assert_trees_all_equal(jp.load_pretrained(tmp_path).params, model.params)


def test_pickled_weights_are_refused_with_the_remedy(tmp_path):
    saved(tmp_path)
    (tmp_path / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(jp.InputError, match=r"To convert a \.bin .* save_pretrained"):
        jp.load_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("tied", "edit", "message"),
    [
        (False, lambda t: t.pop("lm_head.weight"), "missing, such as lm_head.weight"),
        (True, lambda t: t.update({"lm_head.weight": t["model.embed_tokens.weight"] + 1}), "differs from the embed"),
        (False, lambda t: t.update({"model.extra": t["model.norm.weight"]}), "no place .* model.extra"),
        (False, lambda t: t.update({"model.norm.weight": t["model.norm.weight"][:3]}), r"norm.weight has the shape"),
    ],
)
def test_tensors_that_contradict_the_config_are_refused(tied, edit, message, tmp_path):
    saved(tmp_path, edit, tie_word_embeddings=tied)
    with pytest.raises(jp.InputError, match=message):
        jp.load_pretrained(tmp_path)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_truncated_or_missing_file_is_named(name, tmp_path):
    saved(tmp_path)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-9])
    with pytest.raises(jp.InputError, match=name):
        jp.load_pretrained(tmp_path)
    (tmp_path / name).unlink()
    with pytest.raises(jp.InputError, match=f"{name}: no such file"):
        jp.load_pretrained(tmp_path)


def test_an_export_says_that_it_is_float32(tmp_path):
    saved(tmp_path, torch_dtype="bfloat16")
    assert json.loads((tmp_path / "config.json").read_text())["torch_dtype"] == "float32"


def test_an_export_overwrites_nothing(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(jp.InputError, match="already exists"):
        jp.save_pretrained(tiny_model(), tmp_path)
    assert [file.name for file in tmp_path.iterdir()] == ["notes.txt"]


def test_a_mistyped_path_is_not_looked_up_on_the_hub(tmp_path):
    with pytest.raises(jp.InputError, match="is not a folder"):
        jp.load_pretrained(tmp_path / "nowhere")
