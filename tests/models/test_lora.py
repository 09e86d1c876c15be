import json

import chex
import jax
import numpy as np
import optax
import pytest

import jaxprefix as jp
from jaxprefix.models import merge_lora
from tests.marks import long
from tests.tiny import dense_gradient, normal, random_tree, relative_error, tiny_looped, tiny_model

KEY = jax.random.key(0)
TOKENS = np.arange(12).reshape(2, 6)


def adapted(base, **options):
    """An adapter that has moved away from zero."""
    model = jp.add_lora(KEY, base, r=3, lora_alpha=5, **options)
    random = np.random.default_rng(0)
    return model.with_params(jax.tree.map(lambda x: 0.2 * normal(random, x.shape), model.params))


def test_a_new_adapter_changes_nothing_and_its_base_is_not_copied():
    base = tiny_model()
    model = jp.add_lora(KEY, base)
    np.testing.assert_allclose(model.logits(TOKENS), base.logits(TOKENS), atol=1e-6)
    assert jax.tree.all(jax.tree.map(lambda a, b: a is b, jp.base_model(model).params, base.params))
    assert sorted(jp.to_hf_tensors(model))[0] == "base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight"
    assert len(jax.tree.leaves(optax.adam(1).init(model.params)[0].mu)) == 4


@pytest.mark.parametrize(
    ("family", "targets"),
    [("llama", None), long("ouro", ["down_proj"]), long("huginn", "all-linear")],
)
def test_the_shared_gradient_is_the_dense_one_and_merging_keeps_the_logits(family, targets):
    model = adapted(tiny_model() if family == "llama" else tiny_looped(family), target_modules=targets)
    tokens, scored = random_tree(random := np.random.default_rng(0), rows=6, width=14)
    cotangent = normal(random, tokens.shape)
    grads = jp.score(model, tokens, scored, token_budget=12).backward(model, cotangent)
    assert relative_error(grads.params, dense_gradient(model, tokens, scored, cotangent)) < 2e-5
    np.testing.assert_allclose(merge_lora(model).logits(TOKENS), model.logits(TOKENS), atol=1e-4)
    assert not np.allclose(jp.base_model(model).logits(TOKENS), model.logits(TOKENS), atol=1e-2)


def test_frozen_leaves_are_bound_and_have_no_gradient_buffer():
    model = adapted(tiny_model(vocab_size=5000, intermediate_size=600))
    program = jp.prefix_program(model, [1, 2])
    edited = model.replace(frozen=model.frozen | {"head": model.frozen["head"].at[3, 3].add(1)})
    for other, named in ((edited, "values of head"), (jp.base_model(model), "architecture")):
        with pytest.raises(jp.BindingError, match=named):
            program(other, TOKENS, TOKENS >= 0)

    step = jax.jit(lambda model: jp.score(model, TOKENS, TOKENS % 6 > 0).backward(model, np.ones((2, 6))).params)
    operations = step.lower(model).compile().as_text().splitlines()
    # A weight's gradient would start as zeros of its shape.
    assert not [
        line for line in operations if " broadcast(" in line and ("= f32[5000,16]" in line or "= f32[16,600]" in line)
    ]


@pytest.mark.parametrize(
    ("targets", "message"), [(["qproj"], "'qproj' names none.*q_proj"), (r".*\.0\..*v_proj", "only some layers")]
)
def test_targets_that_cannot_be_met_are_named(targets, message):
    with pytest.raises(jp.InputError, match=message):
        jp.add_lora(KEY, tiny_model(), target_modules=targets)


def test_an_adapter_folder_loads_on_its_base_unless_it_needs_more_than_lora(tmp_path):
    jp.save_pretrained(base := tiny_looped("huginn"), tmp_path / "base")
    jp.save_adapter(model := adapted(base), tmp_path / "adapter", tmp_path / "base")
    loaded = jp.load_pretrained(tmp_path / "adapter")
    chex.assert_trees_all_equal((loaded.params, loaded.frozen), (model.params, model.frozen))
    file = tmp_path / "adapter/adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"use_dora": True}))
    with pytest.raises(jp.UnsupportedError, match=r"adapter_config.json: use_dora"):
        jp.load_pretrained(tmp_path / "adapter")


@pytest.mark.parametrize("options", [{}, {"target_modules": "all-linear", "use_rslora": True}])
def test_peft_and_jaxprefix_load_each_others_adapters(options, tmp_path):
    torch, peft, transformers = map(pytest.importorskip, ("torch", "peft", "transformers"))
    jp.save_pretrained(base := tiny_model(), tmp_path / "base")
    jp.save_adapter(ours := adapted(base, **options), tmp_path / "ours", tmp_path / "base")
    config = peft.LoraConfig(r=2, lora_alpha=7, init_lora_weights=False, task_type="CAUSAL_LM", **options)
    theirs = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base"), config)
    theirs.save_pretrained(tmp_path / "theirs")
    pairs = (
        (ours, peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "ours")),
        (jp.load_pretrained(tmp_path / "theirs"), theirs),
    )
    for model, peer in pairs:
        np.testing.assert_allclose(model.logits(TOKENS), peer(torch.tensor(TOKENS)).logits.detach(), atol=1e-4)
