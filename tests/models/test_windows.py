"""One rule for a sliding window in every pass: a token sees an ancestor that is fewer than W positions before it."""

import functools

import jax
import numpy as np
import pytest

import jaxprefix as jp
from jaxprefix.kernels import fused
from jaxprefix.kernels.platform import Platform
from jaxprefix.kernels.tree_attention import TreeMask, within_window
from jaxprefix.programs.plan import plan_tree
from jaxprefix.programs.sizing import Sizing
from tests.models.families import WINDOW, tiny_config
from tests.tiny import VOCABULARY, dense_gradient, dense_readout, normal, random_tree, relative_error, tiny_model

CPU = Platform("cpu", 2**30)
H100 = Platform("gpu", 2**26, capability=9)
KEY = jax.random.key(0)


@jax.jit
def narrowed(anchors, ends, window):
    masks = [TreeMask.of(*source, CPU, short=True) for source in zip(anchors, ends, strict=True)]
    return [(each.mask(), each.tiles, each.counts) for each in within_window(masks, window)]


@pytest.mark.parametrize("seed", range(6))
def test_a_trees_window_is_measured_along_the_path_and_its_tiles_hold_all_of_it(seed):
    random = np.random.default_rng(seed)
    tokens, _ = random_tree(random, rows=6, width=150)
    plan = plan_tree(tokens, np.full(6, 150), None, Sizing(CPU, token_budget=128))
    window = int(random.choice([1, 2, 31, 32, 33, 140]))
    for batch, sources in zip(plan.microbatches, plan.sources, strict=True):
        slots = np.arange(len(batch.ends))
        buffers = [*(plan.microbatches[source] for source in sources), batch]
        all_anchors = [*batch.anchors, np.where(slots < batch.size, slots, -1)]
        results = jax.device_get(narrowed(all_anchors, [buffer.ends for buffer in buffers], window))
        for buffer, anchors, (mask, tiles, counts) in zip(buffers, all_anchors, results, strict=True):
            is_ancestor = (slots[None] <= anchors[:, None]) & (anchors[:, None] < buffer.ends[None])
            is_near = batch.positions[:, None] - buffer.positions[None] < window
            np.testing.assert_array_equal(mask, is_ancestor & is_near)
            is_needed = mask.reshape(4, 32, 4, 32).any(axis=(1, 3))
            for needed, listed, count in zip(is_needed, tiles, counts, strict=True):
                assert set(np.flatnonzero(needed)) <= set(listed[:count])


def test_the_tiles_beyond_a_window_are_skipped():
    ((_, _, counts),) = narrowed([np.arange(128)], [np.full(128, 128)], 33)
    assert counts.tolist() == [1, 2, 2, 2]


def test_a_token_reads_the_last_w_tokens_and_no_more():
    """With one layer, the state at a position depends on exactly the tokens that attention lets it see."""
    model = tiny_model(**tiny_config("mistral") | {"num_hidden_layers": 1})
    rows = np.tile(np.arange(WINDOW + 1), (3, 1))
    rows[1, 0] = 20
    rows[2, 1] = 20
    unchanged, changed_outside, changed_inside = model.logits(rows)[:, -1]
    np.testing.assert_array_equal(changed_outside, unchanged)
    assert not np.allclose(changed_inside, unchanged, atol=1e-3)


@pytest.mark.long
@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_window_reaches_back_through_extended_programs(checkpointing):
    model = tiny_model(**tiny_config("gemma2"))
    random = np.random.default_rng(0)
    tokens = random.integers(0, VOCABULARY, (3, 300))
    tokens[:, :290] = tokens[0, :290]
    scored = np.broadcast_to(np.arange(300) >= 290, tokens.shape)
    cotangent = normal(random, tokens.shape)

    program = jp.prefix_program(model, tokens[0, :287], activation_checkpointing=checkpointing)
    program = program.extend(model, tokens[0, 287:289]).extend(model, tokens[0, 289:290])
    grads = program(model, tokens[:, 290:], scored[:, 290:]).backward(model, cotangent[:, 290:]).params
    assert relative_error(grads, dense_gradient(model, tokens, scored, cotangent)) < 1e-4


@pytest.mark.long
@pytest.mark.parametrize("platform", [CPU, H100], ids=["cpu", "h100"])
def test_decoding_far_past_the_window_gives_the_dense_scores_also_when_traced(platform):
    """The prompts fill several of a CPU's tiles, and the rows outgrow the window in their own tokens."""
    prompts = np.random.default_rng(0).integers(0, VOCABULARY, (2, 520)).tolist()
    prompts[1] = prompts[0][:257]

    def draw(model):
        return jp.generate(KEY, model, prompts, max_new_tokens=2 * WINDOW, num_generations=2).tokens

    with platform.assumed():
        model = tiny_model(**tiny_config("gemma2"))
        cache, _ = jp.prefix_cache(model, prompts).select([0, 0, 1, 1]).generate(KEY, model, max_new_tokens=2 * WINDOW)
        wanted, _ = dense_readout(model, cache.tokens, cache.sampled)
        assert relative_error(cache.replay(model).logprobs, wanted) < 1e-4
        np.testing.assert_array_equal(jax.jit(draw)(model), draw(model))


@pytest.mark.long
def test_filters_and_the_entropy_act_on_capped_logits():
    model = tiny_model(**tiny_config("gemma2"))
    random = np.random.default_rng(0)
    tokens, scored = random_tree(random)
    cotangent, of_entropy = normal(random, (2, *tokens.shape)) * scored[None]
    options = {"temperature": 0.5, "min_p": 0.05}
    replay = jp.score(model, tokens, scored, **options)
    grads = replay.backward(model, cotangent, entropy=of_entropy).params
    assert relative_error(grads, dense_gradient(model, tokens, scored, cotangent, of_entropy, **options)) < 1e-4


@pytest.mark.long
@pytest.mark.parametrize(("family", "is_fused"), [("gemma3_text", True), ("gemma2", False)])
def test_a_fused_kernel_gets_the_window_and_is_not_used_under_a_cap(family, is_fused, monkeypatch):
    """cuDNN is stood in for by XLA's form of the same call."""
    kernel = functools.partial(fused.cudnn, implementation="xla")
    calls = []
    monkeypatch.setattr(fused, "cudnn", lambda *arrays, **options: calls.append(family) or kernel(*arrays, **options))
    with H100.assumed():
        model = tiny_model(**tiny_config(family))
    rounded = model.replace(module=model.module.with_arch(bf16=True))
    random = np.random.default_rng(0)
    tokens = random.integers(0, VOCABULARY, (4, 125))
    tokens[:, :100] = tokens[0, :100]
    scored = np.broadcast_to(np.arange(125) >= 100, tokens.shape)
    cotangent = normal(random, tokens.shape)

    with jax.numpy_dtype_promotion("standard"):  # The stand-in mixes dtypes.
        grads = jp.score(rounded, tokens, scored, token_budget=128).backward(rounded, cotangent).params
    assert bool(calls) == is_fused
    exact, dense = (dense_gradient(each, tokens, scored, cotangent) for each in (model, rounded))
    assert relative_error(grads, exact) < 2 * relative_error(dense, exact) < 0.2
