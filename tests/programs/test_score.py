import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxprefix as jp
from jaxprefix.programs import passes
from tests.tiny import (
    VOCABULARY,
    dense_gradient,
    dense_readout,
    distinct_prefixes,
    normal,
    random_tree,
    relative_error,
    tiny_model,
)

MODEL = tiny_model()
# At the default epsilon, Adam would take a whole step on a gradient that is nothing but rounding error.
ADAM = optax.adam(1e-3, eps=1e-4)


def assert_matches_dense(model, tokens, scored, random, temperature=1.0, **options):
    replay = jp.score(model, tokens, scored, temperature=temperature, **options)
    logprobs, entropy = dense_readout(model, tokens, scored, temperature)
    np.testing.assert_allclose(replay.logprobs, logprobs, atol=3e-5)
    np.testing.assert_allclose(replay.entropy, entropy, atol=3e-5)
    assert replay.tokens_run == distinct_prefixes(tokens, scored)
    cotangent, d_entropy = normal(random, (2, *tokens.shape))
    wanted = dense_gradient(model, tokens, scored, cotangent, d_entropy, temperature)
    assert relative_error(replay.backward(model, cotangent, entropy=d_entropy).params, wanted) < 2e-5


@pytest.mark.parametrize("seed", range(24))
def test_random_trees_match_dense_replay_under_any_split(seed):
    random = np.random.default_rng(seed)
    budget = [128, 32, int(random.integers(12, 32))][seed % 3]
    assert_matches_dense(MODEL, *random_tree(random), random, token_budget=budget)


@pytest.mark.parametrize("budget", [1, 2])
def test_the_smallest_microbatches_give_the_same_gradient(budget):
    random = np.random.default_rng(budget)
    assert_matches_dense(MODEL, *random_tree(random, rows=5, width=4), random, token_budget=budget)


def test_rows_that_share_nothing():
    random = np.random.default_rng(0)
    tokens = random.integers(0, VOCABULARY, (8, 24))
    tokens[:, 0] = np.arange(8)
    assert_matches_dense(MODEL, tokens, np.tile(np.arange(24) > 0, (8, 1)), random)


@pytest.mark.parametrize("budget", [None, 512])
@pytest.mark.long
def test_a_tree_that_spans_many_blocks_and_vocabulary_tiles(budget):
    random = np.random.default_rng(1)
    model = tiny_model(model_type="qwen3", vocab_size=4500, attention_bias=True, tie_word_embeddings=True)
    tokens = random.integers(0, 4500, (4, 400))
    tokens[:, :200], tokens[1, :290], tokens[:, -1] = tokens[0, :200], tokens[0, :290], [4499, 2452, 4095, 4096]
    scored = np.tile(np.arange(400) > 150, (4, 1))
    assert_matches_dense(model, tokens, scored, random, temperature=0.7, token_budget=budget)


@pytest.mark.parametrize("seed", range(4))
def test_two_adam_updates_match_dense_ones(seed):
    random = np.random.default_rng(seed)
    optimizer = ADAM
    shared = MODEL
    dense = MODEL.params
    state = dense_state = optimizer.init(dense)
    for _ in range(2):
        tokens, scored = random_tree(random)
        cotangent = normal(random, tokens.shape)
        grads = jp.score(shared, tokens, scored, token_budget=32).backward(shared, cotangent)
        shared, state, _ = jp.apply_gradients(shared, grads, optimizer, state)
        gradient = dense_gradient(MODEL.replace(params=dense), tokens, scored, cotangent)
        with jax.numpy_dtype_promotion("standard"):
            updates, dense_state = optimizer.update(gradient, dense_state)
        dense = optax.apply_updates(dense, updates)
    assert relative_error(optax.tree.sub(shared.params, MODEL.params), optax.tree.sub(dense, MODEL.params)) < 3e-4
    assert relative_error(shared.params, dense) < 2e-5
    assert relative_error(state[0].mu, dense_state[0].mu) < 2e-5
    assert relative_error(state[0].nu, dense_state[0].nu) < 2e-5


def test_each_microbatch_is_pulled_back_once(monkeypatch):
    tokens, scored = random_tree(np.random.default_rng(3))
    forward = passes.forward
    backward = passes.backward
    runs = []
    pulls = []
    with monkeypatch.context() as patch:
        patch.setattr(passes, "forward", lambda *args: runs.append(int(args[6].size[0])) or forward(*args))
        replay = jp.score(MODEL, tokens, scored, token_budget=16)
    monkeypatch.setattr(passes, "backward", lambda *args: pulls.append(1) or backward(*args))
    replay.backward(MODEL, np.ones(tokens.shape))
    assert len(pulls) == len(runs) > 2
    assert max(runs) <= 16
    assert sum(runs) == distinct_prefixes(tokens, scored)


def test_nothing_scored_gives_zeros():
    replay = jp.score(MODEL, np.ones((2, 3), int), np.zeros((2, 3), bool))
    np.testing.assert_array_equal(replay.logprobs, np.zeros((2, 3)))
    assert optax.tree.norm(replay.backward(MODEL, np.ones((2, 3))).params) == 0


def test_padding_may_hold_any_id_and_any_cotangent():
    scored = np.array([[False, True, True, False]])
    clean, dirty = (jp.score(MODEL, np.array([[1, 2, 3, pad]]), scored) for pad in (0, -100))
    np.testing.assert_array_equal(clean.logprobs, dirty.logprobs)
    wanted = clean.backward(MODEL, np.ones((1, 4))).params
    assert relative_error(dirty.backward(MODEL, np.where(scored, 1, np.nan)).params, wanted) == 0


def test_all_depths_adds_an_axis_of_one():
    tokens, scored = random_tree(np.random.default_rng(0))
    plain, deep = (jp.score(MODEL, tokens, scored, all_depths=flag, token_budget=128) for flag in (False, True))
    np.testing.assert_array_equal(deep.logprobs, plain.logprobs[None])
    assert MODEL.logits(tokens, all_depths=True).shape == (1, *tokens.shape, VOCABULARY)
    wanted = plain.backward(MODEL, plain.logprobs).params
    assert relative_error(deep.backward(MODEL, deep.logprobs).params, wanted) == 0


def test_traced_rows_give_the_same_result_and_a_bad_one_gives_nan():
    random = np.random.default_rng(0)
    tokens, scored = random_tree(random)
    cotangent = normal(random, tokens.shape)

    @jax.jit
    def step(model, tokens, scored):
        replay = jp.score(model, tokens, scored)
        return replay.logprobs, replay.backward(model, cotangent).params

    logprobs, grads = step(MODEL, tokens, scored)
    np.testing.assert_allclose(logprobs, dense_readout(MODEL, tokens, scored)[0], atol=3e-5)
    assert relative_error(grads, dense_gradient(MODEL, tokens, scored, cotangent)) < 2e-5
    assert all(jnp.isnan(x).all() for x in jax.tree.leaves(step(MODEL, tokens + VOCABULARY, scored)))


@pytest.mark.parametrize(
    ("tokens", "scored", "options", "message"),
    [
        ([[1, 2], [1, 23]], [[0, 1], [0, 1]], {}, "Row 1, position 1: the token id 23 is outside"),
        ([[-1, 2]], [[0, 1]], {}, "Row 0, position 0: the token id -1"),
        ([[1, 2**32 + 1]], [[0, 1]], {}, "the token id 4294967297"),
        ([[1, 2]], [[1, 1]], {}, "Row 0 scores position 0"),
        ([[1, 2]], [[0, 1, 1]], {}, r"mask has the shape \(1, 3\)"),
        ([[1.0, 2.0]], [[0, 1]], {}, "integer token ids"),
        ([1, 2], [0, 1], {}, "with 2 axes"),
        ([[1] * 1025], [[0] + [1] * 1024], {}, "Row 0 has 1025 tokens.*max_position_embeddings=1024"),
        ([[1, 2]], [[0, 1]], {"temperature": 0}, "positive, finite temperature"),
        ([[1, 2]], [[0, 1]], {"token_budget": 0}, "token_budget must be at least 1"),
    ],
)
def test_bad_rows_are_named(tokens, scored, options, message):
    with pytest.raises(jp.InputError, match=message):
        jp.score(MODEL, tokens, scored, **options)
