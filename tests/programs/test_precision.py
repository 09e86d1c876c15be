"""Products in bfloat16."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxprefix as jp
from jaxprefix.kernels.products import dithered
from tests.marks import long
from tests.runs import grpo_config
from tests.tiny import dense_gradient, normal, random_tree, relative_error, tiny_looped, tiny_model


def in_bf16(model):
    return model.replace(module=model.module.with_arch(bf16=True))


@pytest.mark.parametrize("model", [tiny_model(), long(tiny_looped("ouro", depth=2))], ids=["llama", "ouro"])
def test_shared_gradients_are_as_close_to_float32_as_dense_ones(model):
    errors = []
    for seed in range(16):
        tokens, scored = random_tree(random := np.random.default_rng(seed))
        cotangent = normal(random, tokens.shape)
        rounded = in_bf16(model)
        shared = jp.score(rounded, tokens, scored, token_budget=256).backward(rounded, cotangent).params
        exact, dense = (dense_gradient(each, tokens, scored, cotangent) for each in (model, rounded))
        errors.append([relative_error(shared, exact), relative_error(dense, exact)])
    shared, dense = np.mean(errors, axis=0)
    assert 1e-3 < shared <= 1.2 * dense < 0.1


@pytest.mark.parametrize("model", [tiny_model(), long(tiny_looped("ouro", depth=2))], ids=["llama", "ouro"])
def test_decoding_from_weights_rounded_once_follows_the_dense_pass(model):
    rounded = in_bf16(model)
    prompt = [3, 1, 4, 1, 5]
    drawn = jp.generate(jax.random.key(0), rounded, [prompt], max_new_tokens=6, num_generations=4)
    rows = np.concatenate([np.tile(prompt, (4, 1)), drawn.tokens[:, :-1]], axis=1)
    log_p = jax.nn.log_softmax(rounded.module.logits(rounded.params, rows)[:, len(prompt) - 1 :])
    np.testing.assert_allclose(drawn.entropy, -(np.exp(log_p) * log_p).sum(axis=-1), rtol=1e-2)


def test_an_update_far_below_the_spacing_of_bfloat16_moves_the_scores_as_in_float32():
    model = tiny_model()
    tokens, scored = random_tree(np.random.default_rng(0))
    published = jax.tree.map(lambda x: x.astype(jnp.bfloat16).astype(jnp.float32), model.params)
    slope = dense_gradient(model.with_params(published), tokens, scored, np.ones(tokens.shape, np.float32))
    # Only the layers' stacked matrices move: norms and the embedding's lookup are in float32 anyway.
    updated = jax.tree.map(lambda x, g: x + 2**-10 * abs(x) * jnp.sign(g) if x.ndim == 3 else x, published, slope)

    def gain(model):
        before, after = (jp.score(model.with_params(p), tokens, scored).logprobs.sum() for p in (published, updated))
        return float(after - before)

    assert gain(in_bf16(model)) == pytest.approx(gain(model), rel=0.25)


def test_a_dithered_weight_is_a_neighbour_in_bfloat16_and_right_on_average():
    grid = jnp.asarray(normal(np.random.default_rng(0), (100_000,))).astype(jnp.bfloat16)
    low, high = (np.asarray(x, np.float32) for x in (grid, jnp.nextafter(grid, grid + 1)))
    for share in (0, 0.03, 0.5, 0.9):
        moved = (dithered(jnp.asarray(low + share * (high - low))) - low) / (high - low)
        assert set(np.unique(moved)) <= {0, 1}
        assert moved.mean() == pytest.approx(share, rel=0.2)
    special = np.array([0, 0x7F800000, 0xFF800000, 0x7FFFFFFF], np.uint32).view(np.float32)
    np.testing.assert_array_equal(dithered(jnp.asarray(special)), [0, np.inf, -np.inf, np.nan])


def test_every_product_takes_bfloat16_and_gives_float32_in_both_directions():
    model = in_bf16(tiny_model())
    tokens = np.arange(8).reshape(2, 4)
    step = jax.jit(lambda model: jp.score(model, tokens, tokens % 4 > 0).backward(model, np.ones(tokens.shape)).params)
    products = [
        line for line in step.lower(model).as_text().splitlines() if re.search(r"contracting_dims = \[\d", line)
    ]
    assert len(products) > 30
    assert all(re.search(r"xbf16>, tensor<\w+xbf16>\) -> tensor<\w+xf32>", line) for line in products)
    assert {x.dtype.name for x in jax.tree.leaves(step.eval_shape(model))} == {"float32"}


def test_a_caches_gradient_is_as_close_to_float32_as_the_dense_one():
    model = tiny_model()
    rounded = in_bf16(model)
    errors = []
    for seed in range(16):
        random = np.random.default_rng(seed)
        cache = jp.prefix_cache(rounded, random.integers(0, 23, (2, 12)), token_budget=32).select([0, 0, 0, 1] * 2)
        cache, _ = cache.generate(jax.random.key(seed), rounded, max_new_tokens=12)
        cotangent = normal(random, cache.tokens.shape)
        cached = cache.replay(rounded).backward(rounded, cotangent).params
        exact, dense = (dense_gradient(each, cache.tokens, cache.sampled, cotangent) for each in (model, rounded))
        errors.append([relative_error(cached, exact), relative_error(dense, exact)])
    cached, dense = np.mean(errors, axis=0)
    assert 1e-3 < cached <= 1.2 * dense < 0.1


@pytest.mark.long
def test_the_precision_is_bound_and_survives_a_resume(tmp_path):
    config = grpo_config(tmp_path, bf16=True)
    jp.train(config, max_steps=1)
    assert relative_error(jp.train(config).params, jp.train(config, output_dir=tmp_path / "straight").params) == 0
    rounded = jp.load_pretrained(tmp_path / "run", bf16=True)
    with pytest.raises(jp.BindingError, match="another architecture"):
        jp.prefix_program(rounded, [1])(rounded.replace(module=rounded.module.with_arch(bf16=False)), [[1]], [[True]])
