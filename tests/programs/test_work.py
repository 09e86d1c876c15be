"""What a tree does not compute, keep or compile."""

import math
import re

import jax
import numpy as np
import pytest

import jaxprefix as jp
from jaxprefix.kernels import tree_attention as attention
from jaxprefix.programs.plan import plan_tree
from tests.tiny import VOCABULARY, distinct_prefixes, random_tree, tiny_model


@pytest.mark.parametrize("seed", range(100))
def test_every_token_sees_exactly_its_own_prefix(seed):
    random = np.random.default_rng(seed)
    tokens, scored = random_tree(random, rows=random.integers(1, 12), width=random.integers(2, 16))
    lengths = np.where(scored, np.arange(tokens.shape[1]) + 1, 0).max(axis=1)
    budget = int(random.integers(1, 40))
    batches, sources, results, *_ = plan_tree(tokens, lengths, scored, budget)
    capacity = len(batches[0].tokens)

    def prefix(index, slot):
        anchors = [*batches[index].anchors[:, slot], slot]
        parts = zip([batches[i] for i in (*sources[index], index)], anchors, strict=True)
        seen = [(b.positions[j], b.tokens[j]) for b, anchor in parts for j in range(anchor + 1) if anchor < b.ends[j]]
        assert [position for position, _ in seen] == list(range(len(seen)))
        return [token for _, token in seen]

    for row, position in np.argwhere(scored):
        index, read = divmod(results[row, position], capacity)
        place, slot = divmod(batches[index].read_from[read], capacity)
        context = prefix((*sources[index], index)[place], slot)
        assert [*context, batches[index].targets[read]] == tokens[row, : position + 1].tolist()
    assert sum(batch.size[0] for batch in batches) == distinct_prefixes(tokens, scored)
    assert all(max(batch.size, batch.reads) <= budget for batch in batches)


def test_attention_visits_no_tile_of_an_unrelated_branch():
    block, keys = attention._TILE
    tokens = np.arange(7 * 2 * block).reshape(7, -1)
    tokens[:, :block] = 0
    (batch,) = plan_tree(tokens, np.full(7, 2 * block), None, None).microbatches
    reach = attention.Reach.of(np.arange(8 * block), batch.ends)
    assert (reach.counts * keys).tolist() == [block] + [2 * block] * 7


def lowered_gradient(model, tokens, scored, platform):
    step = jax.jit(lambda model: jp.score(model, tokens, scored).backward(model, np.ones(tokens.shape)).params)
    return step.trace(model).lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
def test_the_gradient_has_no_array_of_tokens_by_vocabulary(platform):
    vocabulary, tokens = 50_000, np.arange(1000).reshape(2, 500)
    text = lowered_gradient(tiny_model(vocab_size=vocabulary), tokens, tokens % 500 > 0, platform)
    largest = max(math.prod(map(int, shape.split("x"))) for shape in re.findall(r"tensor<([\dx]+)xf32>", text))
    assert largest == vocabulary * 16  # The embedding.


def test_new_trees_within_a_budget_compile_nothing(compilations):
    model = tiny_model()

    def run(seed):
        tokens, scored = random_tree(np.random.default_rng(seed))
        return jp.score(model, tokens % VOCABULARY, scored, token_budget=256).backward(model, np.ones(tokens.shape))

    run(0)
    before = compilations()
    for seed in range(1, 8):
        run(seed)
    assert compilations() == before
