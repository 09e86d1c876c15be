import jax
import numpy as np
import pytest

import jaxprefix as jp
from jaxprefix.objectives import TrajectoryLoss
from tests.runs import TINY, grpo_config, read_lines, step_of, task_of


@pytest.mark.parametrize("normalization", ["token", "response"])
@pytest.mark.parametrize("weighting", ["uniform", "progressive", "exit_distribution"])
def test_the_loss_follows_its_formula_token_by_token(weighting, normalization):
    random = np.random.default_rng(0)
    logprobs, entropy, exits = random.random((3, 3, 4, 5), np.float32)
    reference = random.random((4, 5), np.float32)
    advantages = np.float32([1, -2, 3, 0.5])
    lengths = [5, 2, 0, 1]
    objective = TrajectoryLoss(weighting, 2.0, beta=0.1, entropy_coef=0.3, normalization=normalization)
    wanted = 0
    for i, j in np.argwhere(np.arange(5) < np.c_[lengths]):
        weights = {"uniform": np.ones(3) / 3, "progressive": np.array([1, 4, 9]) / 14}.get(weighting, exits[:, i, j])
        gap = reference[i, j] - logprobs[-1, i, j]
        term = -advantages[i] * weights @ logprobs[:, i, j] + 0.1 * (np.exp(gap) - gap - 1) - 0.3 * entropy[-1, i, j]
        wanted += term / (8 if normalization == "token" else 3 * lengths[i])
    loss, metrics = objective(logprobs, entropy, exits, reference, advantages, np.arange(5) < np.c_[lengths])
    assert loss == pytest.approx(wanted, rel=1e-5)
    assert list(metrics) == ["loss/depth_1", "loss/depth_2", "loss/depth_3", "kl"]


@pytest.mark.parametrize("trained", [False, True])
def test_the_gate_is_trained_only_when_asked(trained, tmp_path):
    keys = {"depth_weighting": "exit_distribution", "train_exit_gate": trained}
    task = task_of(grpo_config(tmp_path, task="rltt", model=TINY | {"family": "ouro", "depth": 2}, **keys))
    grads, _ = step_of(task, task.initial_model(), 0)
    assert bool(grads.params["early_exit_gate"]["kernel"].any()) == trained


def test_exit_weights_need_a_gate(tmp_path):
    with pytest.raises(jp.UnsupportedError, match="exit gate"):
        task_of(grpo_config(tmp_path, task="rltt", depth_weighting="exit_distribution"))


@pytest.mark.long
@pytest.mark.parametrize("sharing", ["batch", "none"])
def test_huginns_rollout_and_gradient_see_one_latent(sharing, tmp_path):
    model = TINY | {"family": "huginn", "depth": 2}
    keys = {"share_latent": sharing, "entropy_coef": 1.0, "reward_funcs": [lambda prompts, **_: [0] * len(prompts)]}
    task = task_of(grpo_config(tmp_path, task="rltt", model=model, **keys))
    # With equal rewards the loss is minus the entropy as replayed, and the metric is the entropy as sampled.
    metrics = step_of(task, task.initial_model(), 0)[1].metrics
    assert -metrics["loss"] == pytest.approx(metrics["entropy"], rel=1e-5)
    assert (metrics["tokens_saved"] > 0) == (sharing == "batch")
    assert not np.array_equal(*(jax.random.key_data(task._conditioning(step).latent) for step in (0, 1)))


@pytest.mark.long
def test_the_bundled_recipe_learns_and_its_run_folder_loads(tmp_path):
    trained = jp.train("looped_rltt", "model.family=huginn", output_dir=str(tmp_path), max_steps=30)
    lines = read_lines(tmp_path / "metrics.jsonl")
    assert lines[-1]["eval/accuracy"] > lines[0]["eval/accuracy"] + 0.3
    assert "loss/depth_3" in lines[-1]
    assert jp.load_pretrained(tmp_path).module == trained.module
