"""The table of families, and adding one from outside the package."""

import json

import chex
import jax
import pytest

import jaxprefix as jp
from jaxprefix.models import Architecture, Attention, Block, Decoder, GatedMlp, Rope, families
from tests.runs import TINY, grpo_config
from tests.tiny import tiny_model


@pytest.fixture(autouse=True)
def _forget_what_is_registered(monkeypatch):
    monkeypatch.setattr(families, "_REGISTERED", {})


def build(config):
    block = Block(Attention(qk_norm="all"), GatedMlp(fused=True), Rope.from_config(config), window=3)
    return Decoder(Architecture.from_config(config, {"full_attention": block}))


def test_a_checkpoint_is_refused_by_name_until_its_family_is_registered(tmp_path):
    jp.register_family("mine", build)
    model = jax.device_get(tiny_model(model_type="mine"))
    jp.save_pretrained(model, tmp_path)
    loaded = jp.load_pretrained(tmp_path)
    assert loaded.module == model.module
    chex.assert_trees_all_equal(loaded.params, model.params)

    families._REGISTERED.clear()
    with pytest.raises(jp.UnsupportedError, match=r"config\.json: model_type 'mine' is not .* jp\.register_family"):
        jp.load_pretrained(tmp_path)


def test_a_registered_family_refuses_the_options_that_it_does_not_implement():
    jp.register_family("mine", build)
    with pytest.raises(jp.UnsupportedError, match="final_logit_softcapping"):
        tiny_model(model_type="mine", final_logit_softcapping=30.0)


@pytest.mark.parametrize(
    ("model_type", "function", "message"),
    [
        ("llama", build, "'llama' is built in"),
        ("gemma3", build, "'gemma3' is built in"),
        (build, "mine", "model_type must be the family's name"),
        ("mine", "llama", "build must be a function"),
    ],
)
def test_a_wrong_registration_is_refused(model_type, function, message):
    with pytest.raises(jp.InputError, match=message):
        jp.register_family(model_type, function)


def test_a_later_registration_replaces_an_earlier_one_and_must_give_a_decoder():
    jp.register_family("mine", build)
    jp.register_family("mine", lambda config: None)
    with pytest.raises(jp.InputError, match="registered for 'mine' must return a Decoder, got None"):
        tiny_model(model_type="mine")


@pytest.mark.long
def test_a_registered_family_trains_from_random_weights_and_resumes(tmp_path):
    jp.register_family("mine", build)
    config = grpo_config(tmp_path, model=TINY | {"family": "mine"})
    jp.train(config, max_steps=1)
    model = jp.train(config, max_steps=2)
    assert model.module.arch.blocks[0].window == 3
    assert json.loads(model.module.arch.hf_config)["pad_token_id"] is None
    chex.assert_trees_all_equal(jp.load_pretrained(tmp_path / "run").params, model.params)
