import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxprefix as jp

KEY = jax.random.key(0)
FILTERS = [
    {},
    {"temperature": 0.5},
    {"top_k": 3},
    {"top_k": 99},
    {"top_p": 0.8},
    {"top_p": 1e-9},
    {"min_p": 0.3},
    {"temperature": 1.7, "top_k": 6, "top_p": 0.9, "min_p": 0.1},
]


def filtered_by_sorting(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    order = np.argsort(-logits)
    p = np.exp((logits[order] - logits.max()) / temperature)
    p[top_k or len(p) :] = 0
    p[np.cumsum(p) - p >= top_p * p.sum()] = 0
    p[p < min_p * p[0]] = 0
    return (p / p.sum())[np.argsort(order)]


@pytest.mark.parametrize("options", FILTERS)
def test_draws_follow_the_filtered_distribution(options):
    logits = np.array([0.1, 2.0, -np.inf, 1.0, -1.0, 1.5, -2.0, 0.5])
    draws = 100_000
    wanted = draws * filtered_by_sorting(logits, **options)
    counts = np.bincount(jp.sample(KEY, np.tile(logits, (draws, 1)), **options), minlength=8)
    assert not counts[wanted == 0].any()
    chi_square = ((counts - wanted)[wanted > 0] ** 2 / wanted[wanted > 0]).sum()
    assert chi_square < 27.9  # Exceeded once in 10,000 times at six degrees of freedom.


@pytest.mark.parametrize("words", [255, 256, 257, 3000])
def test_a_draw_from_a_large_vocabulary_inverts_its_cumulative_distribution(monkeypatch, words):
    logits = np.random.default_rng(words).normal(size=words)
    logits[words // 4 : words // 2] = -np.inf
    p = filtered_by_sorting(logits)
    middles = (np.cumsum(p) - p / 2)[p > 0]
    monkeypatch.setattr(jax.random, "uniform", lambda key, shape: jnp.asarray(middles, jnp.float32))
    np.testing.assert_array_equal(jp.sample(KEY, np.tile(logits, (len(middles), 1))), np.flatnonzero(p))


@pytest.mark.parametrize("draw", [0.0, 1e-38, 1 - 2**-24, 1.0])
@pytest.mark.parametrize("options", FILTERS)
def test_no_extreme_draw_picks_a_token_of_probability_zero(monkeypatch, draw, options):
    monkeypatch.setattr(jax.random, "uniform", lambda key, shape: jnp.full(shape, draw, jnp.float32))
    one_token_each = jnp.log(0.017 * jnp.eye(8))
    assert jp.sample(KEY, one_token_each, **options).tolist() == list(range(8))
    random = np.random.default_rng(0)
    sparse = np.where(random.random((64, 3000)) < 0.3, 5 * random.normal(size=(64, 3000)), -np.inf)
    for logits, token in zip(sparse, jp.sample(KEY, sparse, **options).tolist(), strict=True):
        assert np.isfinite(logits[token])


def test_temperature_zero_is_greedy_for_any_shape_and_dtype():
    logits = jnp.asarray(np.random.default_rng(0).normal(size=(2, 3, 9)), jnp.bfloat16)
    np.testing.assert_array_equal(jp.sample(KEY, logits, temperature=0), logits.argmax(axis=-1))
    assert jp.sample(KEY, logits[0, 0], top_k=1) == logits[0, 0].argmax()


@pytest.mark.parametrize("option", [{"temperature": -1}, {"top_k": -1}, {"top_p": 0}, {"top_p": 1.5}, {"min_p": 2}])
def test_an_option_out_of_range_is_named(option):
    with pytest.raises(jp.InputError, match=f"{next(iter(option))} must be"):
        jp.sample(KEY, np.zeros(3), **option)
