"""Looped models on trees: other sizes and options, Huginn's latent, binding, sampling and memory."""

import jax
import numpy as np
import pytest

import jaxprefix as jp
from tests.marks import long
from tests.tiny import (
    dense_gradient,
    dense_readout,
    distinct_prefixes,
    normal,
    random_tree,
    relative_error,
    tiny_looped,
    tiny_model,
)

FAMILIES = ["ouro", "nanbeige", "huginn"]
KEY = jax.random.key(31)
PROMPT = np.array([1, 3, 5])
TOKENS = np.array([[2, 4], [6, 7]])
MASK = np.ones((2, 2), bool)


@pytest.mark.parametrize(
    ("family", "config", "options"),
    [
        ("ouro", {"tie_word_embeddings": True}, {"depth": 5, "backprop_depth": 2, "all_depths": True}),
        long("nanbeige", {"skip_loop_final_norm": True, "loop_loss_weights": [0.5]}, {"all_depths": True}),
        ("huginn", {"bias": True, "qk_bias": False, "tie_embeddings": False, "n_layers_in_prelude": 0}, {"depth": 1}),
        long("huginn", {"n_layers_in_coda": 2}, {"backprop_depth": 0, "all_depths": True}),
    ],
)
def test_random_trees_match_dense_replay(family, config, options):
    model = tiny_looped(family, **config)
    random = np.random.default_rng(0)
    tokens, scored = random_tree(random, rows=6, width=14)
    replay = jp.score(model, tokens, scored, token_budget=12, **options)
    assert replay.tokens_run == distinct_prefixes(tokens, scored) > 12
    np.testing.assert_allclose(replay.logprobs, dense_readout(model, tokens, scored, **options)[0], atol=5e-5)
    cotangent, d_entropy = normal(random, (2, *replay.logprobs.shape))
    wanted = dense_gradient(model, tokens, scored, cotangent, d_entropy, **options)
    assert relative_error(replay.backward(model, cotangent, entropy=d_entropy).params, wanted) < 2e-5


def test_skipping_nanbeiges_norm_changes_only_what_the_next_loop_reads():
    plain, skipping = (
        tiny_looped("nanbeige", skip_loop_final_norm=skip).logits(TOKENS, all_depths=True) for skip in (0, 1)
    )
    np.testing.assert_allclose(plain[0], skipping[0], atol=1e-5)
    assert not np.allclose(plain[1], skipping[1], atol=1e-2)


def test_the_exit_distribution_has_a_gradient():
    model = tiny_looped("ouro")
    scored = np.array([[False, True], [False, True]])
    replay = jp.score(model, TOKENS, scored, all_depths=True)
    cotangent = normal(np.random.default_rng(0), replay.logprobs.shape)
    grads = replay.backward(model, 0 * cotangent, exit_distribution=cotangent).params

    def value(step):
        moved = model.replace(params=jax.tree.map(lambda x, g: x + step * g, model.params, grads))
        return (jp.score(moved, TOKENS, scored, all_depths=True).exit_distribution * cotangent).sum()

    squared_norm = sum((g**2).sum() for g in jax.tree.leaves(grads))
    step = 1e-2 / squared_norm
    assert (value(step) - value(-step)) / (2 * step) == pytest.approx(float(squared_norm), rel=1e-2)
    assert np.abs(grads["early_exit_gate"]["bias"]) > 0


def test_rows_share_a_prefix_exactly_when_they_share_its_latent():
    model = tiny_looped("huginn")
    tokens = np.tile(np.arange(6), (3, 1))
    scored = tokens > 2
    keys = jax.random.split(KEY, 2)[np.array([0, 1, 0])]
    states = np.tile(normal(np.random.default_rng(0), (6, 16)), (3, 1, 1))
    states[1, 3] += 1
    for latent, tokens_run in ((KEY, 5), (keys, 10), (states, 7)):
        replay = jp.score(model, tokens, scored, latent=latent)
        assert replay.tokens_run == tokens_run
        np.testing.assert_allclose(replay.logprobs, dense_readout(model, tokens, scored, latent=latent)[0], atol=5e-5)


def test_a_drawn_latent_does_not_depend_on_batching():
    model = tiny_looped("huginn")
    rows = np.hstack([np.tile(PROMPT, (2, 1)), TOKENS])
    nested = jp.prefix_program(model, PROMPT, latent=jax.random.PRNGKey(31))(model, TOKENS, MASK).logprobs
    alone = dense_readout(model, rows[1:], rows[1:] > 0, latent=KEY)[0]
    np.testing.assert_allclose(nested[1], alone[0, 3:], atol=5e-5)
    assert not np.allclose(alone, dense_readout(model, rows[1:], rows[1:] > 0, latent=jax.random.key(1))[0], atol=1e-3)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_program_refuses_other_weights_and_other_depths(family):
    actor = tiny_looped(family)
    again = tiny_looped(family)
    head = "embedding" if family == "huginn" else "head"
    reference = actor.params | {head: 0.9 * actor.params[head]}
    program = jp.prefix_program(actor, PROMPT, temperature=0.7, all_depths=True)
    restored = actor.with_params(reference)
    deeper = actor.replace(module=tiny_looped(family, depth=4).module)
    for other in (again, restored, restored.with_params(actor.params), actor.replace(params=reference), deeper):
        with pytest.raises(jp.BindingError):
            program(other, TOKENS, MASK)
    for options in ({"depth": 2}, {"backprop_depth": 1}, {"all_depths": False}):
        with pytest.raises(jp.BindingError, match=f"made with {next(iter(options))}="):
            program(actor, TOKENS, MASK, **options)
    assert program(actor, TOKENS[:, :0], MASK[:, :0], depth=3).logprobs.shape == (3, 2, 0)


@pytest.mark.parametrize(
    ("family", "options"),
    [("ouro", {"readout": "mixed"}), ("nanbeige", {"depth": 2}), ("huginn", {"latent": jax.random.split(KEY, 4)})],
)
def test_greedy_decoding_follows_the_dense_model(family, options):
    model = tiny_looped(family)
    prompts = np.array([[1, 2, 3], [1, 2, 9]])
    drawn = jp.generate(KEY, model, prompts, max_new_tokens=6, num_generations=2, temperature=0, **options)
    rows = np.hstack([prompts.repeat(2, axis=0), drawn.tokens])
    np.testing.assert_array_equal(model.logits(rows, **options).argmax(axis=-1)[:, 2:-1], drawn.tokens)
    np.testing.assert_allclose(drawn.entropy, dense_readout(model, rows, rows >= 0, **options)[1][:, 3:], atol=5e-5)


@pytest.mark.parametrize("family", FAMILIES)
def test_another_loop_keeps_only_its_visits_caches_and_inputs(family):
    model = tiny_looped(family, intermediate_size=512)
    arch = model.module.arch

    def floats_per_token(depth):
        program = jax.eval_shape(
            lambda: jp.prefix_program(model, np.ones(32, int), depth=depth, activation_checkpointing=True)
        )
        return sum(x.size for x in jax.tree.leaves(program)) / 32

    per_visit = 2 * arch.num_key_value_heads * arch.head_dim + arch.hidden_size
    # And the input of what stands between two loops: a norm, or Huginn's adapter.
    between = arch.hidden_size * (2 if family == "huginn" else 1)
    assert floats_per_token(32) - floats_per_token(4) == 28 * (arch.num_hidden_layers * per_visit + between)
    assert floats_per_token(4) * 32 < sum(x.size for x in jax.tree.leaves(model.params))


@pytest.mark.parametrize(
    ("family", "config", "options", "message"),
    [
        ("llama", {}, {"depth": 2}, "needs a looped model"),
        ("llama", {}, {"latent": KEY}, "no latent"),
        ("nanbeige", {}, {"readout": "mixed"}, "exit gate"),
        ("nanbeige", {"loop_share_kv": True}, {}, "loop_share_kv"),
        ("ouro", {}, {"depth": 0}, "at least 1"),
        ("ouro", {}, {"threshold": 0.5}, "goes with readout='threshold'"),
        ("ouro", {"rope_scaling": {"type": "linear", "factor": 2}}, {}, "rope_scaling"),
        ("ouro", {"layer_types": ["sliding_attention"] * 2}, {}, "layer_types"),
        ("huginn", {"injection_type": "add"}, {}, "injection_type"),
        ("huginn", {"num_key_value_heads": 2}, {}, "num_key_value_heads"),
        ("huginn", {}, {"latent": np.zeros((2, 2, 5))}, r"shape \(2, 2, 16\)"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(family, config, options, message):
    with pytest.raises(jp.InputError, match=message):
        (tiny_model() if family == "llama" else tiny_looped(family, **config)).logits(TOKENS, **options)
