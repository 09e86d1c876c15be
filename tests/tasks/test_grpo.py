import jax
import numpy as np
import optax
import pytest

import jaxprefix as jp
from jaxprefix.checkpoints import RunFolder
from jaxprefix.data import Tokenizer
from jaxprefix.programs import pad_rows
from jaxprefix.tasks.completer import Completer
from tests.runs import grpo_config, read_lines, task_of, write_rows
from tests.tiny import dense_gradient, relative_error, tiny_model


def first_step(tmp_path, **keys):
    """The first step's model, gradient and metrics, and the arguments that its reward function got."""
    seen = {}

    def reward(**given):
        seen.update(given)
        return [sum(ids) for ids in given["completion_ids"]]

    task = task_of(grpo_config(tmp_path, reward_funcs=[reward], **keys))
    model = task.initial_model()
    grads, report = task.gradients(model, 0)
    task.save_model_files(RunFolder(tmp_path), model)
    return model, grads, report.metrics, seen


@pytest.mark.parametrize("mask_truncated", [False, True])
def test_a_step_is_the_dense_policy_gradient_at_the_sampling_temperature(mask_truncated, tmp_path):
    keys = {"per_device_train_batch_size": 32, "temperature": 0.5, "mask_truncated_completions": mask_truncated}
    model, grads, metrics, seen = first_step(tmp_path, **keys)
    prompts = [Tokenizer.load(tmp_path / "model").encode_prompt(prompt, "") for prompt in seen["prompts"]]
    completions = seen["completion_ids"]
    ended = np.array([ids[-1] == 0 for ids in completions])  # 0 is the end token, and also the padding.
    assert 0 < ended.sum() < len(ended)

    tokens, scored = pad_rows([p + c for p, c in zip(prompts, completions, strict=True)], 16)
    scored &= (np.arange(16) >= len(prompts[0])) & (ended | (not mask_truncated))[:, None]
    rewards = np.reshape([sum(ids) for ids in completions], (-1, 4))
    advantages = (rewards - rewards.mean(1, keepdims=True)) / (rewards.std(1, ddof=1, keepdims=True) + 1e-4)
    cotangent = (-advantages.reshape(-1, 1) * scored / scored.sum()).astype(np.float32)
    assert relative_error(grads.params, dense_gradient(model, tokens, scored, cotangent, temperature=0.5)) < 2e-5
    assert metrics["completions/mean_length"] == np.mean([len(ids) for ids in completions])
    assert metrics["completions/clipped_ratio"] == 1 - ended.mean()
    assert 0.3 < metrics["tokens_saved"] < 1


@pytest.mark.parametrize("reward", [0.35, None])
def test_equal_or_missing_rewards_give_no_gradient(reward, tmp_path):
    task = task_of(grpo_config(tmp_path, reward_funcs=[lambda prompts, **_: [reward] * len(prompts)]))
    grads, report = task.gradients(task.initial_model(), 0)
    assert (optax.tree.norm(grads.params), report.metrics["loss"], report.metrics["frac_reward_zero_std"]) == (0, 0, 1)


def test_the_reference_stays_frozen_while_the_actor_is_donated(tmp_path):
    jp.train(grpo_config(tmp_path, beta=0.1))
    first, *later = [line["kl"] for line in read_lines(tmp_path / "run/metrics.jsonl")[1:]]
    assert first == 0
    assert min(later) > 1e-4


def test_later_iterations_clip_against_the_policy_that_sampled(tmp_path):
    jp.train(grpo_config(tmp_path, num_iterations=2, epsilon=0.01, max_steps=4))
    lines = read_lines(tmp_path / "run/metrics.jsonl")[1:]
    assert [line["clip_ratio/region_mean"] > 0 for line in lines] == [False, True, False, True]
    assert ["reward" in line for line in lines] == [True, False, True, False]


def test_an_overlong_prompt_is_refused_before_anything_is_written(tmp_path):
    rows = write_rows(tmp_path / "long.jsonl", [{"prompt": "a"}, {"prompt": "a" * 2045}])
    with pytest.raises(jp.InputError, match=r"long.jsonl:2: the prompt, with 4 new tokens, has 2049 tokens"):
        jp.train(grpo_config(tmp_path, data={"train": rows}))
    assert not (tmp_path / "run").exists()


def test_a_column_that_a_reward_needs_is_missed_at_once(tmp_path):
    with pytest.raises(jp.InputError, match=r"rows.jsonl:1: there is no column 'solution'"):
        task_of(grpo_config(tmp_path, reward_funcs=[lambda solution, **_: solution]))


def test_a_stop_string_of_several_tokens_ends_the_completion():
    model, tokenizer, key = tiny_model(), Tokenizer.of_characters(["abcdefghijklmnopqrstu"]), jax.random.key(0)
    free = Completer(model.module.arch, tokenizer, 12)(key, model, [[2, 3]], num_generations=8)
    row = max(range(8), key=lambda row: len(free[row].text))
    stop = free[row].text[3:5]
    cut = Completer(model.module.arch, tokenizer, 12, [stop])(key, model, [[2, 3]], num_generations=8)[row]
    assert (cut.text, cut.truncated) == (free[row].text.partition(stop)[0], False)
    assert tokenizer.decode(cut.ids) == cut.text + stop
