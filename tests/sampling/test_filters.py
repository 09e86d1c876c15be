"""Tokens are scored, and differentiated, under the filtered distribution that drew them."""

import jax
import numpy as np
import pytest

import jaxprefix as jp
from tests.marks import long
from tests.tiny import dense_gradient, dense_readout, normal, relative_error, tiny_model

MODEL = tiny_model()
KEY = jax.random.key(0)


@pytest.mark.parametrize("filters", [long({"top_p": 0.7}), {"top_k": 8, "top_p": 0.9, "min_p": 0.2}], ids=str)
def test_a_cache_and_score_give_the_filtered_log_probabilities_and_their_gradient(filters):
    cache = jp.prefix_cache(MODEL, [[1, 2, 3], [1, 4]], temperature=0.7, token_budget=8).select([0, 0, 0, 1, 1])
    cache, turn = cache.generate(KEY, MODEL, max_new_tokens=6, **filters)
    rows = cache.tokens, cache.sampled
    d_logprobs, d_entropy = normal(np.random.default_rng(0), (2, *cache.tokens.shape))
    logprobs, entropy = dense_readout(MODEL, *rows, 0.7, **filters)
    grads = dense_gradient(MODEL, *rows, d_logprobs, d_entropy, 0.7, **filters)
    assert (logprobs - dense_readout(MODEL, *rows, 0.7)[0])[cache.sampled].mean() > 0.1
    np.testing.assert_allclose(turn.logprobs.ravel(), logprobs[cache.sampled], atol=3e-5)
    for replay in (cache.replay(MODEL), jp.score(MODEL, *rows, temperature=0.7, **filters)):
        np.testing.assert_allclose(replay.logprobs, logprobs, atol=3e-5)
        np.testing.assert_allclose(replay.entropy, entropy, atol=3e-5)
        assert relative_error(replay.backward(MODEL, d_logprobs, entropy=d_entropy).params, grads) < 1e-4


def test_filtered_tokens_are_drawn_at_the_probability_that_they_are_given():
    cache = jp.prefix_cache(MODEL, [[1, 2, 3]], token_budget=8).select([0] * 500)
    _, turn = cache.generate(KEY, MODEL, max_new_tokens=1, top_k=3)
    _, firsts, counts = np.unique(turn.tokens, return_index=True, return_counts=True)
    probabilities = np.exp(turn.logprobs[firsts, 0])
    assert len(counts) == 3
    assert probabilities.sum() == pytest.approx(1, abs=1e-5)
    assert ((counts - 500 * probabilities) ** 2 / (500 * probabilities)).sum() < 18.4  # Exceeded once in 10,000 times.


def test_a_token_that_the_filter_would_drop_keeps_a_finite_score():
    tokens = np.array([[1, 2, word] for word in range(23)])
    scored = np.tile([False, False, True], (23, 1))
    logprobs = jp.score(MODEL, tokens, scored, top_k=2).logprobs
    assert np.isfinite(logprobs).all()
    np.testing.assert_allclose(logprobs, dense_readout(MODEL, tokens, scored, top_k=2)[0], atol=3e-5)
