"""Meshes against one device. `test_devices.py` runs this file in a process that has eight."""

import chex
import jax
import numpy as np
import optax
import pytest

import jaxprefix as jp
from jaxprefix.checkpoints import RunFolder, digests
from jaxprefix.run_config import MeshConfig
from jaxprefix.training.devices import on_mesh
from jaxprefix.training.optimizer import initial_state
from tests.agents import Walk, agent_config, first_step, save_agent
from tests.models.balancing import dense_balancing
from tests.models.families import PLAIN, tiny_config
from tests.runs import TINY, grpo_config, read_lines, step_of, task_of
from tests.sampling.episodes import Episode
from tests.speech.tones import speech_config
from tests.tiny import dense_gradient, dense_readout, normal, random_tree, relative_error, tiny_model

MIXED = {"data": 2, "fsdp": 2, "tensor": 2}
ALONE = ("data", 64), ("fsdp", 64), ("tensor", 256)
LONG = pytest.mark.long


def mesh(**sizes):
    return on_mesh(MeshConfig(**sizes))


def share_on_a_device(tree):
    leaves = jax.tree.leaves(tree)
    return sum(x.addressable_shards[0].data.nbytes for x in leaves) / sum(x.nbytes for x in leaves)


@pytest.mark.parametrize(
    ("sizes", "budget"),
    [(MIXED, 20), *(pytest.param({axis: 8}, budget, marks=LONG) for axis, budget in ALONE)],
    ids=str,
)
def test_a_trees_gradient_is_the_dense_one(sizes, budget):
    random = np.random.default_rng(1)
    model = tiny_model()
    tokens, scored = random_tree(random, rows=12)
    cotangent = normal(random, tokens.shape)
    with mesh(**sizes):
        sharded = model.with_params(model.params)
        replay = jp.score(sharded, tokens, scored, token_budget=budget)
        grads = replay.backward(sharded, cotangent).params
    assert share_on_a_device(grads) == share_on_a_device(sharded.params)
    assert digests(sharded.params) == digests(model.params)
    np.testing.assert_allclose(replay.logprobs, dense_readout(model, tokens, scored)[0], atol=3e-5)
    assert relative_error(jax.device_get(grads), dense_gradient(model, tokens, scored, cotangent)) < 2e-5


@pytest.mark.parametrize("options", [pytest.param({}, marks=LONG), {"kv_budget": 52}], ids=str)
def test_a_caches_turns_and_gradient_are_the_dense_ones(options):
    model = tiny_model()
    with mesh(**MIXED):
        sharded = model.with_params(model.params)
        for seed in range(3):
            Episode(sharded, seed, token_budget=8, **options).play().check(plain_model=model)


@LONG
@pytest.mark.parametrize("family", PLAIN)
def test_a_familys_tree_and_cache_are_the_dense_ones(family):
    random = np.random.default_rng(1)
    model = tiny_model(**tiny_config(family))
    tokens, scored = random_tree(random, rows=12, width=150)
    cotangent = normal(random, tokens.shape)
    with mesh(**MIXED):
        sharded = model.with_params(model.params)
        grads = jp.score(sharded, tokens, scored, token_budget=128).backward(sharded, cotangent).params
        Episode(sharded, seed=0, token_budget=8).play(turns=4).check(plain_model=model)
    assert relative_error(jax.device_get(grads), dense_gradient(model, tokens, scored, cotangent)) < 1e-4


@LONG
@pytest.mark.parametrize(
    ("family", "sizes"), [("gpt_oss", {"fsdp": 2, "tensor": 2, "expert": 2}), ("qwen3_moe", {"data": 4, "expert": 2})]
)
def test_sharded_experts_give_the_dense_gradient_and_balancing_loss(family, sizes):
    random = np.random.default_rng(1)
    model = tiny_model(**tiny_config(family))
    tokens, scored = random_tree(random, rows=12)
    cotangent = normal(random, tokens.shape)
    with mesh(**sizes):
        sharded = model.with_params(model.params)
        replay = jp.score(sharded, tokens, scored, token_budget=64)
        loss = float(replay.balancing_loss(sharded))
        grads = replay.backward(sharded, cotangent, balancing_loss=30).params
        Episode(sharded, seed=0, token_budget=8).play(turns=2).check(plain_model=model)

    experts = [x for path, x in jax.tree.leaves_with_path(grads) if path[-1].key == "down_proj"]
    assert share_on_a_device(experts) == sizes.get("data", 1) / 8
    wanted_loss, of_balancing = dense_balancing(model, tokens, scored)
    wanted = optax.tree.add_scale(dense_gradient(model, tokens, scored, cotangent), 30, of_balancing)
    assert loss == pytest.approx(wanted_loss, rel=1e-5)
    assert relative_error(jax.device_get(grads), wanted) < 1e-4


def test_a_program_and_a_cache_are_refused_under_another_mesh():
    model = tiny_model()
    program = jp.prefix_program(model, [1, 2])
    cache = jp.prefix_cache(model, [[1, 2]])
    with mesh(data=8):
        with pytest.raises(jp.InputError, match="another mesh"):
            program(model, [[1]], [[True]])
        with pytest.raises(jp.InputError, match="another mesh"):
            cache.generate(jax.random.key(0), model, max_new_tokens=1)


PAIRS = [{"prompt": f"{n % 2}+{n}=", "chosen": str(n), "rejected": "x", "answer": "ab"[n % 2]} for n in range(6)]
LANGUAGE = {"data": {"train": PAIRS}, "output_dir": "unused", "token_budget": 64, "per_device_train_batch_size": 6}
ROLLOUTS = {"reward_funcs": [lambda completion_ids, **_: map(sum, completion_ids)], "num_generations": 3}
ROLLOUTS |= LANGUAGE | {"max_completion_length": 4}


@pytest.mark.parametrize(
    "config",
    [
        ROLLOUTS | {"task": "rltt", "model": TINY | {"family": "huginn", "depth": 2}, "share_latent": "group"},
        LANGUAGE | {"task": "dpo", "model": TINY | {"family": "qwen3"}, "use_peft": True},
        LANGUAGE | {"task": "choice", "model": TINY | {"family": "ouro", "depth": 2}, "choices": ["a", "b", "ab"]},
        LANGUAGE | {"task": "distill", "max_completion_length": 4, "num_generations": 2},
        {"task": "ctc"},
        {"task": "lfmmi"},
    ],
    ids=lambda config: config["task"],
)
@pytest.mark.long
def test_a_tasks_step_is_that_of_one_device(config, tmp_path, chat_model, teacher_model):
    if config["task"] == "distill":
        config = config | {"model": {"source": chat_model}, "teacher_model_name_or_path": teacher_model}
    config = config if "model" in config else speech_config(tmp_path, config["task"], per_device_train_batch_size=6)

    def step():
        task = task_of(config)
        grads, report = step_of(task, task.initial_model(), 0)
        return jax.device_get(grads.params), report.metrics["loss"]

    alone, loss = step()
    with mesh(**MIXED):
        sharded, sharded_loss = step()
    assert relative_error(sharded, alone) < 2e-5
    assert sharded_loss == pytest.approx(loss, rel=1e-4, abs=1e-6)


@pytest.mark.long
def test_a_run_goes_on_from_one_mesh_on_another(tmp_path):
    config = grpo_config(tmp_path, max_steps=4, max_completion_length=8, adam_epsilon=1e-4)
    straight = jp.train(config, "mesh.fsdp=1", output_dir=tmp_path / "straight")
    sharded = jp.train(config, max_steps=2)
    assert share_on_a_device(sharded.params) < 1 / 6
    chex.assert_trees_all_equal(jp.load_pretrained(tmp_path / "run").params, jax.device_get(sharded.params))
    RunFolder(tmp_path / "run").check(2)
    assert relative_error(jp.train(config, "mesh.fsdp=1").params, straight.params) < 2e-5
    rewards = (
        [line.get("reward") for line in read_lines(tmp_path / run / "metrics.jsonl")] for run in ("run", "straight")
    )
    assert next(rewards) == next(rewards)


@pytest.mark.long
def test_a_users_task_and_optimizer_resume_on_a_mesh_as_they_run_on_one_device(tmp_path):
    class Prefer(jp.Task):
        columns = ("chosen", "rejected")

        def rows(self, example):
            return [self.encode(example, example.columns[side]) for side in self.columns]

        def loss(self, replay, batch):
            chosen, rejected = replay.logprobs.sum(axis=1).reshape(-1, 2).T
            return jax.nn.softplus(rejected - chosen).mean(), {}

    config = LANGUAGE | {"task": Prefer, "model": TINY, "optimizer": optax.lamb(1e-2, eps=1e-4), "max_steps": 2}
    alone = jp.train(config, "mesh.fsdp=1", output_dir=tmp_path / "alone")
    jp.train(config, mesh=MIXED, output_dir=tmp_path / "run", max_steps=1)
    sharded = jp.train(config, mesh=MIXED, output_dir=tmp_path / "run")
    assert relative_error(jax.device_get(sharded.params), alone.params) < 1e-4


def test_weights_load_into_their_shards_and_the_optimizer_follows(tmp_path):
    jp.save_pretrained(model := tiny_model(), tmp_path)
    with mesh():
        loaded = jp.load_pretrained(tmp_path)
        assert share_on_a_device((loaded.params, initial_state(optax.adamw(1), loaded.params))) < 1 / 6
    chex.assert_trees_all_equal(jax.device_get(loaded.params), jax.device_get(model.params))


def test_a_mesh_that_does_not_fit_is_named():
    with pytest.raises(jp.InputError, match="data=3, fsdp=2, tensor=1 takes 6 devices, and there are 8"), mesh(data=3):
        pass


def test_a_mesh_with_other_axes_is_refused(tmp_path):
    model = tiny_model()
    with jax.set_mesh(jax.sharding.Mesh(np.reshape(jax.devices(), (4, 2)), ("fsdp", "tp"))):
        with pytest.raises(jp.UnsupportedError, match=r"has the axes \('fsdp', 'tp'\)"):
            jp.score(model, np.ones((2, 3), int), np.eye(2, 3, 1, bool))
        with pytest.raises(jp.UnsupportedError, match="has the axes"):
            jp.train(grpo_config(tmp_path))


@LONG
def test_a_step_of_branching_episodes_is_that_of_one_device(tmp_path):
    keys = {"environment": Walk, "branching": [2, 2], "max_turns": 3, "max_turn_length": 2}
    config = agent_config(save_agent(tmp_path), **keys)
    wanted, alone, _ = first_step(config)
    with mesh(**MIXED):
        grads, report, _ = first_step(config)
    assert [line["messages"] for line in report.trajectories] == [line["messages"] for line in alone.trajectories]
    assert relative_error(jax.device_get(grads.params), wanted.params) < 1e-4
