"""What a tree does not compute, keep or compile."""

import collections

import jax
import numpy as np
import pytest

import jaxprefix as jp
from jaxprefix.kernels import tree_attention as attention
from jaxprefix.kernels.platform import Platform
from jaxprefix.programs import passes
from jaxprefix.programs.plan import plan_tree
from jaxprefix.programs.sizing import Sizing
from tests.tiny import VOCABULARY, distinct_prefixes, random_tree, tiny_model

CPU = Platform.current()


@pytest.mark.parametrize("seed", range(100))
def test_every_token_sees_exactly_its_own_prefix(seed):
    random = np.random.default_rng(seed)
    tokens, scored = random_tree(random, rows=random.integers(1, 12), width=random.integers(2, 16))
    lengths = np.where(scored, np.arange(tokens.shape[1]) + 1, 0).max(axis=1)
    budget = int(random.integers(1, 40))
    batches, sources, results, *_ = plan_tree(tokens, lengths, scored, Sizing(CPU, budget))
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
    (batch,) = plan_tree(tokens, np.full(7, 2 * block), None, Sizing(CPU)).microbatches
    tree_mask = attention.TreeMask.of(np.arange(8 * block), batch.ends, CPU)
    assert (tree_mask.counts * keys).tolist() == [block] + [2 * block] * 7


def test_the_gradients_memory_does_not_grow_as_tokens_times_vocabulary():
    vocabulary = 50_000
    tokens = np.arange(1000).reshape(2, 500)
    step = jax.jit(
        lambda model: jp.score(model, tokens, tokens % 500 > 0).backward(model, np.ones(tokens.shape)).params
    )
    memory = step.lower(tiny_model(vocab_size=vocabulary)).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 4 * tokens.size * vocabulary / 8


@pytest.mark.parametrize("checkpointing", [None, True, False])
def test_no_microbatch_runs_forward_three_times(checkpointing, monkeypatch):
    runs = collections.Counter()
    forward = passes.forward

    def counted(module, method, params, frozen, boundaries, ends, batch, *rest):
        runs[np.asarray(batch.tokens).tobytes()] += 1
        last_methods[np.asarray(batch.tokens).tobytes()] = method
        return forward(module, method, params, frozen, boundaries, ends, batch, *rest)

    last_methods = {}
    monkeypatch.setattr(passes, "forward", counted)
    model = tiny_model()
    tokens = np.random.default_rng(0).integers(0, VOCABULARY, (6, 30))
    tokens[:, :10] = 1
    replay = jp.score(
        model, tokens, np.tile(np.arange(30) >= 10, (6, 1)), token_budget=32, activation_checkpointing=checkpointing
    )
    replay.backward(model, np.ones(tokens.shape))
    assert max(runs[batch] + method.checkpointing for batch, method in last_methods.items()) == 2


@pytest.mark.parametrize(("memory", "recomputes"), [(2**30, False), (2**17, True)])
def test_by_default_activations_are_recomputed_only_when_memory_is_short(memory, recomputes):
    tokens, scored = random_tree(np.random.default_rng(0))
    with Platform("cpu", memory).assumed():
        model = tiny_model()
    replay = jp.score(model, tokens, scored, token_budget=256)
    assert [node.pass_options.checkpointing for node in replay._work.program._tree.nodes] == [recomputes]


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
