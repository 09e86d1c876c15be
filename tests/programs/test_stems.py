"""Rows that are given as a prompt and a continuation, against whole rows."""

import tracemalloc

import jax
import numpy as np
import pytest

from jaxprefix.kernels.platform import Platform
from jaxprefix.language.scorer import Scorer
from jaxprefix.models import Conditioning
from jaxprefix.programs import pad_rows
from jaxprefix.programs.plan import plan_tree
from jaxprefix.programs.sizing import Sizing
from jaxprefix.programs.stems import Stems
from tests.marks import long
from tests.tiny import dense_gradient, dense_readout, normal, relative_error, tiny_looped, tiny_model

CPU = Platform.current()


def random_batch(random, opening=()):
    """Prompts that are equal, or begin with one another, and answers that may be empty."""
    prompts = [[*opening, *random.integers(0, 2, random.integers(not opening, 6)).tolist()] for _ in range(4)]
    answers = [random.integers(0, 3, random.integers(row == 0, 5)).tolist() for row in range(9)]
    return prompts, random.integers(0, 4, 9), answers


@pytest.mark.parametrize("seed", range(60))
def test_every_scored_token_has_its_whole_row_above_it(seed):
    prompts, owners, answers = random_batch(np.random.default_rng(seed))
    stem_tokens, filled = pad_rows(prompts)
    tokens, mask = pad_rows(answers)
    trie = Stems(stem_tokens, filled.sum(axis=1), owners).trie(tokens, mask.sum(axis=1), mask)
    for row, position in np.argwhere(mask):
        node = trie.paths[row, position]
        path = [*trie.ancestors(node), node]
        assert trie.tokens[path].tolist() == prompts[owners[row]] + answers[row][: position + 1]
        assert trie.depths[path].tolist() == list(range(len(path)))
        assert path == [other for other in range(node + 1) if trie.ends[other] > node]


@pytest.mark.parametrize(("family", "opening"), [("llama", ()), ("llama", (5, 6)), long("huginn", ())])
def test_the_gradient_is_that_of_whole_rows(family, opening):
    random = np.random.default_rng(0)
    model = tiny_model() if family == "llama" else tiny_looped(family, depth=1)
    prompts, owners, answers = random_batch(random, opening)
    latent = None if family == "llama" else jax.random.split(jax.random.key(1), 4)[owners]
    scorer = Scorer(model, opening, token_budget=16)
    replay = scorer.score_after(prompts, owners, answers, length=4, conditioning=Conditioning(latent))
    tokens, filled = pad_rows([prompts[owner] + answer for owner, answer in zip(owners, answers, strict=True)], 12)
    scored = filled & ~pad_rows([prompts[owner] for owner in owners], 12)[1]
    mask = pad_rows(answers, 4)[1]
    whole = normal(random, tokens.shape)
    cotangent = np.zeros(mask.shape)
    cotangent[mask] = whole[scored]
    wanted, _ = dense_readout(model, tokens, scored, latent=latent)
    np.testing.assert_allclose(replay.logprobs[mask], wanted[scored], atol=1e-4)
    wanted = dense_gradient(model, tokens, scored, whole, latent=latent)
    assert relative_error(replay.backward(model, cotangent).params, wanted) < 2e-5


def test_a_plans_memory_follows_the_distinct_tokens_and_not_the_candidates():
    def peak(count):
        prompts = np.random.default_rng(0).integers(0, 50, (8, 2000))
        answers = np.tile(np.c_[np.divmod(np.arange(count), 40)], (8, 1))
        stems = Stems(prompts, np.full(8, 2000), np.arange(8).repeat(count))
        tracemalloc.start()
        plan_tree(answers, np.full(len(answers), 2), answers >= 0, Sizing(CPU, 2048), stems=stems)
        _, size = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return size

    assert peak(200) < 1.5 * peak(20)
