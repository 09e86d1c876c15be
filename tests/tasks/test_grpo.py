import jax
import numpy as np
import optax
import pytest

import jaxprefix as jp
from jaxprefix.checkpoints import RunFolder
from jaxprefix.data import Tokenizer
from jaxprefix.language.completer import Completer
from jaxprefix.programs import pad_rows
from tests.runs import grpo_config, read_lines, step_of, task_of, write_rows
from tests.tiny import dense_gradient, relative_error, tiny_model


def first_step(tmp_path, **keys):
    """The first step's model, gradient and metrics, and the arguments that its reward function got."""
    seen = {}

    def reward(**given):
        seen.update(given)
        return [sum(ids) for ids in given["completion_ids"]]

    task = task_of(grpo_config(tmp_path, reward_funcs=[reward], **keys))
    model = task.initial_model()
    grads, report = step_of(task, model, 0)
    task.save_model_files(RunFolder(tmp_path), model)
    return model, grads, report.metrics, seen


@pytest.mark.parametrize(
    ("mask_truncated", "filters", "budgets"),
    [(False, {}, {}), (True, {}, {}), (False, {"top_k": 9}, {}), (False, {}, {"kv_budget": 20})],
    ids=["plain", "masked", "top_k", "tight budget"],
)
def test_a_step_is_the_dense_policy_gradient_of_the_distribution_that_sampled(
    mask_truncated, filters, budgets, tmp_path
):
    keys = {"per_device_train_batch_size": 32, "temperature": 0.5, "mask_truncated_completions": mask_truncated}
    model, grads, metrics, seen = first_step(tmp_path, **keys, **filters, **budgets)
    prompts = [Tokenizer.load(tmp_path / "model").encode_prompt(prompt, "") for prompt in seen["prompts"]]
    completions = seen["completion_ids"]
    ended = np.array([ids[-1] == 0 for ids in completions])  # 0 is the end token, and also the padding.
    assert 0 < ended.sum() < len(ended)

    tokens, scored = pad_rows([p + c for p, c in zip(prompts, completions, strict=True)], 16)
    scored &= (np.arange(16) >= len(prompts[0])) & (ended | (not mask_truncated))[:, None]
    rewards = np.reshape([sum(ids) for ids in completions], (-1, 4))
    advantages = (rewards - rewards.mean(1, keepdims=True)) / (rewards.std(1, ddof=1, keepdims=True) + 1e-4)
    cotangent = (-advantages.reshape(-1, 1) * scored / scored.sum()).astype(np.float32)
    wanted = dense_gradient(model, tokens, scored, cotangent, temperature=0.5, **filters)
    assert relative_error(grads.params, wanted) < 2e-5
    assert metrics["completions/mean_length"] == np.mean([len(ids) for ids in completions])
    assert metrics["completions/clipped_ratio"] == 1 - ended.mean()
    assert 0.3 < metrics["tokens_saved"] < 1


@pytest.mark.parametrize("reward", [0.35, None])
def test_equal_or_missing_rewards_give_no_gradient(reward, tmp_path):
    task = task_of(grpo_config(tmp_path, reward_funcs=[lambda prompts, **_: [reward] * len(prompts)]))
    grads, report = step_of(task, task.initial_model(), 0)
    assert (optax.tree.norm(grads.params), report.metrics["loss"], report.metrics["frac_reward_zero_std"]) == (0, 0, 1)


def test_the_reference_stays_frozen_while_the_actor_is_donated(tmp_path):
    jp.train(grpo_config(tmp_path, beta=0.1))
    first, *later = [line["kl"] for line in read_lines(tmp_path / "run/metrics.jsonl")[1:]]
    assert first < 1e-12  # The square of a rounding error: the actor ran a token at a time, and the reference did not.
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


def completions_of(tokenizer, stop_strings):
    """Eight completions of a random model, and how many tokens were drawn for each."""
    model = tiny_model(vocab_size=len(tokenizer))
    completer = Completer(model.module.arch, tokenizer, 12, stop_strings)
    options = {"max_new_tokens": 12, "num_generations": 8, "stop_tokens": completer.stops}
    drawn = jp.generate(jax.random.key(0), model, [[2, 3]], **options)
    return completer.read(drawn), drawn.lengths.tolist()


def test_a_stop_string_of_several_tokens_ends_the_completion_and_its_sampling():
    tokenizer = Tokenizer.of_characters(["abcdefghijklmnopqrstu"])
    free, _ = completions_of(tokenizer, [])
    row = max(range(8), key=lambda row: len(free[row].text))
    stop = free[row].text[3:5]
    cut, lengths = completions_of(tokenizer, [stop])
    assert (cut[row].text, cut[row].truncated) == (free[row].text.partition(stop)[0], False)
    assert tokenizer.decode(cut[row].ids) == cut[row].text + stop
    assert lengths[row] == len(cut[row].ids)


def test_a_stop_string_may_be_a_special_token():
    tokenizer = Tokenizer.of_characters(["abcdefgh"])
    tokenizer.backend.add_special_tokens({"additional_special_tokens": ["<call>"]})
    call = tokenizer.backend.convert_tokens_to_ids("<call>")
    free, _ = completions_of(tokenizer, [])
    cut, _ = completions_of(tokenizer, ["<call>"])
    assert any(call in completion.ids[:-1] for completion in free)
    for before, after in zip(free, cut, strict=True):
        end = before.ids.index(call) + 1 if call in before.ids else len(before.ids)
        assert after.ids == before.ids[:end]
        assert after.text == tokenizer.decode(after.ids)
        assert after.truncated == (before.truncated and call not in before.ids)
