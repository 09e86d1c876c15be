"""Continuous batching: what a row draws, when it runs, what is compiled, and how much memory is held."""

import jax
import numpy as np
import pytest

import jaxprefix as jp
from jaxprefix.sampling import step
from tests.runs import grpo_config, read_lines
from tests.tiny import VOCABULARY, tiny_model

MODEL = tiny_model()
KEY = jax.random.key(0)


def random_prompts(count, seed=0):
    random = np.random.default_rng(seed)
    return [random.integers(0, 3, random.integers(1, 9)).tolist() for _ in range(count)]


def drawn(prompts, kv_budget=None, **options):
    cache = jp.prefix_cache(MODEL, prompts, kv_budget, token_budget=8)
    _, turn = cache.generate(KEY, MODEL, **options)
    return [row[:length].tolist() for row, length in zip(turn.tokens, turn.lengths, strict=True)]


def test_a_rows_draws_depend_on_neither_the_budget_nor_its_neighbours():
    prompts = random_prompts(50)
    options = {"max_new_tokens": 40, "stop_tokens": [4]}
    roomy = drawn(prompts, **options)
    assert len(set(map(len, roomy))) > 10
    assert drawn(prompts, kv_budget=52, **options) == roomy
    among_others = drawn([*random_prompts(25, seed=1), *prompts[25:]], **options)
    assert among_others[25:] == roomy[25:]
    assert among_others[:25] != roomy[:25]


def test_a_stop_of_several_tokens_ends_a_row_where_it_first_appears():
    prompts = random_prompts(50)
    free = drawn(prompts, max_new_tokens=20)
    stop = free[0][4:7]
    for whole, cut in zip(free, drawn(prompts, max_new_tokens=20, stop_tokens=[stop]), strict=True):
        ends = [end for end in range(3, 21) if whole[end - 3 : end] == stop]
        assert cut == whole[: min(ends, default=20)]


def test_a_finished_rows_place_goes_to_one_that_waits(monkeypatch):
    rows_in_step = []
    advance = step.step

    def spy(*arguments):
        rows_in_step.append(np.count_nonzero(arguments[5].rows >= 0))
        return advance(*arguments)

    spy.precompile = advance.precompile
    monkeypatch.setattr(step, "step", spy)
    limits = np.tile([64, 2, 2, 2, 2, 2, 2, 2], 8)
    drawn([[1, 2]] * 64, kv_budget=2 + 8 * 64, max_new_tokens=limits)
    assert sum(rows_in_step) == limits.sum()
    assert len(rows_in_step) < 2 * 64  # Eight fixed batches of eight rows would take 8 * 64 steps.


@pytest.mark.long
def test_memory_follows_the_budget_and_not_the_rows(monkeypatch):
    held = []
    advance = step.step

    def spy(*arguments):
        held.append(sum(x.nbytes for x in jax.live_arrays()))
        return advance(*arguments)

    def peak(rows, kv_budget):
        before = sum(x.nbytes for x in jax.live_arrays())
        held.clear()
        jp.generate(KEY, MODEL, [[1, 2]], max_new_tokens=50, num_generations=rows, kv_budget=kv_budget, stop_tokens=[4])
        return max(held) - before

    spy.precompile = advance.precompile
    monkeypatch.setattr(step, "step", spy)
    many_rows = peak(200, kv_budget=500)
    assert many_rows == pytest.approx(peak(20, kv_budget=500), rel=0.01)
    bytes_per_token = 4 * (2 * 2 * 2 * 8 + 16)  # Keys and values of two heads in two layers, and the final state.
    assert peak(200, kv_budget=1000) - many_rows == 500 * bytes_per_token


def test_nothing_compiles_after_the_first_20_of_200_turns(compilations):
    random = np.random.default_rng(0)
    cache = jp.prefix_cache(MODEL, random_prompts(4))
    for number in range(200):
        if number == 20:
            compiled = compilations()
        cache = cache.select(random.integers(0, len(cache.lengths), random.integers(1, 13)))
        limits = random.integers(1, 4, len(cache.lengths))
        key = jax.random.fold_in(KEY, number)
        cache, _ = cache.generate(key, MODEL, max_new_tokens=limits, temperature=1 - number / 400)
        cache = cache.append(MODEL, [random.integers(0, VOCABULARY, random.integers(0, 4)) for _ in cache.lengths])
    assert cache.lengths.min() > 500
    assert compilations() == compiled


@pytest.mark.long
def test_nothing_compiles_after_step_10_of_300_with_prompts_of_varied_length(tmp_path, compilations):
    random = np.random.default_rng(0)
    lengths = np.minimum(1 + random.geometric(0.05, 400), 120)
    rows = [{"prompt": "".join(random.choice(list("012"), length))} for length in lengths]
    counts = []

    def reward(completions, **_):
        counts.append(compilations())
        return [completion.count("1") for completion in completions]

    keys = {"data": {"train": rows}, "reward_funcs": [reward], "token_budget": 64, "beta": 0.01}
    jp.train(grpo_config(tmp_path, max_steps=300, learning_rate=1e-4, **keys))
    assert read_lines(tmp_path / "run/metrics.jsonl")[-1]["step"] == 300
    assert counts[-1] == counts[10]
