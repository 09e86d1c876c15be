"""The code that only accelerators take, run on the CPU. `tests/estimating` compiles it for a GPU."""

import functools

import jax
import numpy as np
import optax
import pytest

import jaxprefix as jp
from jaxprefix.compiling import standing_in
from jaxprefix.estimating.cards import CARDS
from jaxprefix.kernels import fused
from jaxprefix.kernels.platform import Platform
from jaxprefix.programs.plan import plan_tree
from jaxprefix.programs.sizing import Sizing
from tests.every_task import TASKS, config_of
from tests.marks import long, long_except
from tests.runs import step_of, task_of
from tests.sampling.episodes import Episode
from tests.tiny import dense_gradient, normal, random_tree, relative_error, tiny_looped, tiny_model

H100 = Platform("gpu", 2**26, capability=9)
T4 = Platform("gpu", 2**26, capability=7)
TPU = Platform("tpu", 2**26)


@pytest.mark.parametrize("name", long_except(TASKS, "grpo", "ctc"))
def test_every_program_of_a_training_step_exports_for_a_tpu(name, tmp_path, monkeypatch):
    """There is no compiler for a TPU that is absent. An export refuses any call back to the host."""
    exported = set()
    calls = []
    splash = fused.splash
    monkeypatch.setattr(fused, "splash", lambda *arrays: calls.append(name) or splash(*arrays))

    def export(program, arguments):
        jax.export.export(program.jitted, platforms=["tpu"])(*arguments.values())
        exported.add(program.name)
        return jax.tree.map(lambda x: np.ones(x.shape, x.dtype), program.eval_shape(*arguments.values()))

    with TPU.assumed(), standing_in(export):
        task = task_of(config_of(name, tmp_path))
        model = task.initial_model()
        optimizer = optax.adamw(1e-3)
        jp.apply_gradients(model, step_of(task, model, 0)[0], optimizer, optimizer.init(model.params), donate=True)
    assert exported >= {"update", *TASKS[name].programs}
    assert bool(calls) == (TASKS[name].keys is not None)


@pytest.mark.parametrize(("platform", "key_heads"), [(H100, 2), long(T4, 1)], ids=["h100", "t4"])
def test_a_cache_equals_dense_replay(platform, key_heads):
    with platform.assumed():
        model = tiny_model(num_key_value_heads=key_heads)
        for seed in range(3):
            Episode(model, seed, token_budget=8, kv_budget=52 if seed == 2 else None).play().check()


@pytest.mark.long
def test_a_looped_models_cache_equals_dense_replay():
    with H100.assumed():
        Episode(tiny_looped("ouro", depth=2), seed=0, all_depths=True).play().check(all_depths=True)


def test_many_rows_draw_what_they_draw_on_a_cpu_also_when_traced():
    def draw(model):
        prompts = [[1, 2, 3], [1, 4]]
        return jp.generate(jax.random.key(0), model, prompts, max_new_tokens=6, num_generations=20).tokens

    wanted = draw(tiny_model())
    with H100.assumed():
        np.testing.assert_array_equal(draw(tiny_model()), wanted)
        np.testing.assert_array_equal(jax.jit(draw)(tiny_model()), wanted)


@pytest.mark.parametrize("seed", range(3))
def test_a_tree_without_a_fused_kernel_gives_the_dense_gradient(seed):
    random = np.random.default_rng(seed)
    tokens, scored = random_tree(random)
    cotangent = normal(random, tokens.shape)
    with T4.assumed():
        model = tiny_model()
    grads = jp.score(model, tokens, scored, token_budget=48).backward(model, cotangent).params
    assert relative_error(grads, dense_gradient(tiny_model(), tokens, scored, cotangent)) < 2e-5


@pytest.mark.parametrize(
    ("prompt", "group", "length", "budget"),
    [(512, 8, 32, 2048), (200, 8, 256, 2048), (200, 16, 2048, 2048), (2048, 16, 2048, 2048), (2048, 16, 2048, 32768)],
)
def test_a_program_and_its_continuations_take_few_more_slots_than_tokens(prompt, group, length, budget):
    random = np.random.default_rng(0)
    sizing = Sizing(CARDS["h100"].platform, budget)
    rows = random.integers(0, 40_000, (group, length))
    plans = (
        plan_tree(random.integers(0, 40_000, (1, prompt)), np.array([prompt]), None, sizing),
        plan_tree(rows, np.full(group, length), rows >= 0, sizing),
    )
    slots = sum(size.slots for plan in plans for size in plan.sizes)
    assert 1 <= slots / (prompt + group * (length - 1)) <= 1.25


@pytest.mark.parametrize(
    ("platform", "name", "options"),
    [(H100, "cudnn", {"implementation": "xla"}), long(TPU, "splash", {"interpret": True})],
)
def test_a_fused_kernel_gives_the_trees_gradient(platform, name, options, monkeypatch):
    """The splash kernel is interpreted; cuDNN is stood in for by XLA's form of the same call."""
    kernel = functools.partial(getattr(fused, name), **options)
    calls = []
    monkeypatch.setattr(fused, name, lambda *arrays: calls.append(arrays[3].shape) or kernel(*arrays))
    with platform.assumed():
        model = tiny_model(head_dim=64, num_hidden_layers=1)
    random = np.random.default_rng(0)
    tokens = np.hstack([np.tile(random.integers(0, 23, 100), (4, 1)), random.integers(0, 23, (4, 25))])
    scored = tokens * 0 + np.arange(125) >= 100
    cotangent = normal(random, tokens.shape)
    rounded = model.replace(module=model.module.with_arch(bf16=True))
    with jax.numpy_dtype_promotion("standard"):  # The stand-in mixes dtypes.
        grads = jp.score(rounded, tokens, scored, token_budget=128).backward(rounded, cotangent).params
    assert set(calls) == {(128, 128), (128, 256)}
    exact, dense = (dense_gradient(each, tokens, scored, cotangent) for each in (model, rounded))
    assert relative_error(grads, exact) < 1.5 * relative_error(dense, exact) < 0.1
