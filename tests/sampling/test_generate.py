import jax
import numpy as np
import pytest

import jaxprefix as jp
from jaxprefix.programs import pad_rows
from jaxprefix.sampling import step
from tests.tiny import dense_readout, tiny_model

MODEL = tiny_model()
KEY = jax.random.key(0)
PROMPTS = [[1, 2, 3, 4, 5, 6], [1, 2, 3], [1, 2, 3, 9, 9], [7], [1, 2, 3]]


def whole_rows(prompts, completions):
    """Each prompt with its completion, and the completion's places."""
    tokens, lengths, _ = jax.device_get(completions)
    rows, mask = pad_rows([[*p, *t[:n]] for p, t, n in zip(prompts, tokens, lengths, strict=True)])
    return rows, mask & (np.arange(rows.shape[1]) >= np.array([[len(p)] for p in prompts]))


@pytest.mark.parametrize("budget", [None, 4])
def test_greedy_decoding_follows_the_dense_model_even_after_new_weights(budget):
    for model in (MODEL, MODEL.with_params(tiny_model(seed=1).params)):
        rows, new = whole_rows(
            PROMPTS, jp.generate(KEY, model, PROMPTS, max_new_tokens=70, temperature=0, token_budget=budget)
        )
        assert new.sum() == 70 * len(PROMPTS)
        np.testing.assert_array_equal(np.asarray(model.logits(rows)).argmax(axis=-1)[:, :-1][new[:, 1:]], rows[new])


def test_rows_that_part_and_end_at_different_times_each_see_their_own_history():
    options = {"max_new_tokens": 70, "num_generations": 14, "stop_tokens": [4], "temperature": 0.6}
    completions = jp.generate(KEY, MODEL, PROMPTS, **options)
    rows, new = whole_rows([p for p in PROMPTS for _ in range(14)], completions)
    filled = np.arange(70) < np.asarray(completions.lengths)[:, None]
    entropy = np.asarray(dense_readout(MODEL, rows, new, 0.6)[1])
    np.testing.assert_allclose(np.asarray(completions.entropy)[filled], entropy[new], atol=5e-5)
    assert len(set(completions.lengths.tolist())) > 10
    for tokens, length in zip(completions.tokens.tolist(), completions.lengths.tolist(), strict=True):
        assert length == (tokens.index(4) + 1 if 4 in tokens else 70)
        assert not any(tokens[length:])


def test_pairs_of_tokens_are_drawn_at_the_probability_that_score_gives_them():
    model = tiny_model(vocab_size=3)
    draws = 2048
    drawn = np.asarray(jp.generate(KEY, model, [[1, 2]], max_new_tokens=2, num_generations=draws, temperature=2).tokens)
    pairs = np.array([[1, 2, a, b] for a in range(3) for b in range(3)])
    wanted = draws * np.exp(jp.score(model, pairs, np.tile([0, 0, 1, 1], (9, 1)), temperature=2).logprobs.sum(axis=1))
    counts = np.bincount(3 * drawn[:, 0] + drawn[:, 1], minlength=9)
    assert ((counts - wanted) ** 2 / wanted).sum() < 31.8  # Exceeded once in 10,000 times.


def test_sampling_stops_when_every_row_has_ended_and_runs_equal_rows_once(monkeypatch):
    greedy = jp.generate(KEY, MODEL, [[start] for start in range(20)], max_new_tokens=2, temperature=0).tokens.tolist()
    start, second = next((start, second) for start, (first, second) in enumerate(greedy) if first != second)
    counts = []
    advance = step.step

    def spy(network, weights, pool, batch, latent, draws, sampler):
        counts.append((np.count_nonzero(batch.slots >= 0), np.count_nonzero(draws.rows >= 0)))
        return advance(network, weights, pool, batch, latent, draws, sampler)

    monkeypatch.setattr(step, "step", spy)
    jp.generate(KEY, MODEL, [[start]], max_new_tokens=99, num_generations=5, temperature=0, stop_tokens=[second])
    assert counts == [(1, 5), (1, 5)]  # Twice, one token is run and five rows draw.


def test_under_jit_the_same_completions_are_drawn():
    stops = [4, [1, 1]]

    def draw(key, model):
        return jp.generate(key, model, PROMPTS, max_new_tokens=20, num_generations=3, stop_tokens=stops, top_k=9)

    eager = draw(KEY, MODEL)
    traced = jax.jit(draw)(KEY, MODEL)
    assert len(set(eager.lengths.tolist())) > 3
    np.testing.assert_array_equal(traced.tokens, eager.tokens)
    np.testing.assert_array_equal(traced.lengths, eager.lengths)
    np.testing.assert_allclose(traced.entropy, eager.entropy, atol=3e-5)


@pytest.mark.parametrize(
    ("prompts", "message"),
    [([[1], []], "Prompt 1 is empty"), ([[1], [1, 99]], "Row 1, position 1"), ([[1] * 1020], "Prompt 0.* 1025 tokens")],
)
def test_a_bad_prompt_is_named(prompts, message):
    with pytest.raises(jp.InputError, match=message):
        jp.generate(KEY, MODEL, prompts, max_new_tokens=5)


def test_a_programs_prompt_that_begins_another_draws_what_plain_prompts_draw():
    """Each prompt draws every id, so also the number of the program's slot that follows it."""
    prompts = [[7, 8, 9, 10][:length] for length in (1, 2, 3, 4)]
    options = {"max_new_tokens": 3, "num_generations": 128, "temperature": 5.0}
    wanted = jp.generate(KEY, MODEL, prompts, **options)
    drawn = jp.generate(KEY, MODEL, jp.prefix_program(MODEL, prompts), **options)
    assert 1 in wanted.tokens[:128, 0]
    np.testing.assert_allclose(drawn.entropy, wanted.entropy, atol=1e-5)
    np.testing.assert_array_equal(drawn.tokens, wanted.tokens)
