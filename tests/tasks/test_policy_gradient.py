"""Learning from recorded episodes, against the same loss written turn by turn on the dense model."""

import json

import numpy as np
import pytest

import jaxprefix as jp
from tests.agents import Walk, agent_config, first_step, save_agent
from tests.runs import chat, chat_tokenizer, config_for, read_lines, step_of, task_of, write_rows
from tests.tiny import dense_gradient, dense_readout, relative_error

TURNS = 6  # Dense replay is padded to one shape, so that it compiles once.
WIDTH = 40


def turn(prompt, output, **fields):
    return {"prompt_ids": prompt, "output_ids": output, **fields}


def episode(reward, *turns, group=0, **fields):
    return {"group": group, "reward": reward, "turns": list(turns), **fields}


def as_rows(turns):
    tokens = np.zeros((TURNS, WIDTH), int)
    scored = np.zeros((TURNS, WIDTH), bool)
    for row, each in enumerate(turns):
        ids = each["prompt_ids"] + each["output_ids"]
        tokens[row, : len(ids)] = ids
        scored[row, len(each["prompt_ids"]) : len(ids)] = True
    return tokens, scored


def only_the_last(messages):
    return messages[-1:]


def own_logprobs(source, turns):
    """The model's log-probabilities of turns that are equally long."""
    tokens, scored = as_rows(turns)
    logprobs, *_ = dense_readout(jp.load_pretrained(source), tokens, scored)
    return np.asarray(logprobs)[scored].reshape(len(turns), -1)


def gradient_of(source, episodes, **keys):
    task = task_of(config_for("policy_gradient", source, episodes, **{"scale_rewards": "none"} | keys))
    model = task.initial_model()
    grads, report = step_of(task, model, 0)
    return model, grads.params, report.metrics


def assert_is_dense_gradient(model, params, turns, factors, count):
    """The gradient of minus the turns' log-probabilities, each times its factor, over `count` tokens."""
    tokens, scored = as_rows(turns)
    cotangent = np.zeros(scored.shape, np.float32)
    cotangent[scored] = np.concatenate([f * np.ones(len(t["output_ids"])) for t, f in zip(turns, factors, strict=True)])
    assert relative_error(params, dense_gradient(model, tokens, scored, -cotangent / count)) < 1e-4


def test_each_turn_is_learned_under_the_ids_that_it_saw_with_its_groups_advantage(chat_model):
    first = turn([5, 6], [7, 8])
    appended = turn([5, 6, 7, 8, 9], [10])
    rewritten = turn([5, 6, 20, 9], [11, 12])
    even = turn([3], [4, 4])
    episodes = [
        episode(1, first, appended),
        episode(5, even, step=2),
        episode(0, first, rewritten),
        episode(None, turn([5, 6], [13]), failure="It timed out."),
    ]
    model, params, metrics = gradient_of(chat_model, episodes, per_device_train_batch_size=3)
    assert_is_dense_gradient(model, params, [first, appended, first, rewritten], [0.5, 0.5, -0.5, -0.5], count=9)
    assert metrics["tokens_saved"] == pytest.approx(1 - 8 / 13)


def test_tokens_are_weighted_and_clipped_by_their_ratio_to_the_recorded_probability(chat_model):
    turns = [turn([5], [7, 8, 9]), turn([5], [10, 11, 12])]
    own = own_logprobs(chat_model, turns)
    ratios = np.array([0.7, 1.1, 1.3])
    recorded = (own - np.log(ratios)).tolist()
    episodes = [episode(1 - row, turns[row] | {"logprobs": recorded[row]}) for row in range(2)]

    model, params, metrics = gradient_of(chat_model, episodes)
    assert_is_dense_gradient(model, params, turns, [0.5 * ratios * [1, 1, 0], -0.5 * ratios * [0, 1, 1]], count=6)
    assert metrics["sampling/sampling_logp_difference/mean"] == pytest.approx(np.abs(np.log(ratios)).mean(), abs=1e-5)


def test_a_turn_that_episodes_share_is_learned_once_with_its_own_advantage_and_weight(chat_model):
    shared = turn([5], [6, 7], node=0, advantage=0.25, weight=2)
    left = turn([5, 6, 7, 8], [9], node=1, advantage=1.0)
    right = turn([5, 6, 7, 8], [10], node=2, advantage=-1.0, weight=0.5)
    masked = turn([5], [11], advantage=3.0, weight=0)
    episodes = [episode(1, shared, left), episode(0, shared, right), episode(0, masked)]
    model, params, _ = gradient_of(chat_model, episodes, per_device_train_batch_size=2)
    assert_is_dense_gradient(model, params, [shared, left, right], [0.5, 1, -0.5], count=5.5)


def test_a_shared_turn_keeps_its_whole_weight_when_an_episode_fails_after_it(chat_model):
    shared = turn([5], [6, 7], node=0)
    other = turn([5], [8], node=1)
    episodes = [episode(1, shared), episode(None, shared, failure="It crashed."), episode(0, other)]
    model, params, _ = gradient_of(chat_model, episodes, per_device_train_batch_size=2)
    assert_is_dense_gradient(model, params, [shared, other], [0.5, -0.5], count=3)


def test_an_episodes_ratio_includes_its_turns_without_an_advantage(chat_model):
    turns = [turn([5], [6, 7], advantage=0.0), turn([5, 6, 7, 8], [9, 10], advantage=1.0)]
    own = own_logprobs(chat_model, turns)
    turns[0]["logprobs"] = (own[0] + 0.4).tolist()
    turns[1]["logprobs"] = own[1].tolist()
    model, params, _ = gradient_of(chat_model, [episode(0, *turns)], importance_sampling_level="sequence")
    assert_is_dense_gradient(model, params, turns, [np.exp(-0.2) / 2] * 2, count=4)


@pytest.mark.long
@pytest.mark.parametrize(
    "keys",
    [{}, {"branching": [2, 2]}, {"branching": [2, 2], "context": only_the_last, "temperature": 0.7}],
    ids=["chains", "tree", "rewritten tree"],
)
def test_the_lines_of_a_grpo_step_give_that_steps_gradient(keys, tmp_path):
    source = save_agent(tmp_path)
    wanted, report, _ = first_step(agent_config(source, environment=Walk, max_turns=3, max_turn_length=2, **keys))
    lines = json.loads(json.dumps(report.trajectories))
    _, params, metrics = gradient_of(source, lines, temperature=keys.get("temperature", 1.0))
    assert metrics["sampling/sampling_logp_difference/mean"] < 1e-5
    assert relative_error(params, wanted.params) < 1e-4


def test_a_cut_keeps_each_token_with_its_own_turns_advantage(chat_model):
    cut = turn([5, 6, 7], [8, 9, 10], advantage=1.0)
    lost = turn([5, 6, 7, 11, 12, 13], [14], advantage=2.0)
    kept = turn([5], [15, 16], advantage=-3.0)
    model, params, _ = gradient_of(chat_model, [episode(0, cut, lost, kept)], max_length=5)
    assert_is_dense_gradient(model, params, [turn([5, 6, 7], [8, 9]), kept], [1, -3], count=4)


@pytest.mark.parametrize(
    ("context", "second_prompt"), [(None, "[u]hi<end>[a]ho<end>[u]and?<end>[a]"), (only_the_last, "[u]and?<end>[a]")]
)
def test_of_messages_only_the_assistants_are_learned_after_what_the_context_shows(context, second_prompt, chat_model):
    rows = [
        {"task": "greet", "reward": 1, "messages": chat("hi", "ho", "and?", "so", "bye")},
        {"task": "greet", "reward": 0, "messages": chat("hi", "no")},
    ]
    model, params, _ = gradient_of(chat_model, rows, group_column="task", context=context)
    encode = chat_tokenizer().backend.encode
    texts = [("[u]hi<end>[a]", "ho<end>"), (second_prompt, "so<end>"), ("[u]hi<end>[a]", "no<end>")]
    turns = [turn(encode(prompt), encode(output)) for prompt, output in texts]
    assert_is_dense_gradient(model, params, turns, [0.5, 0.5, -0.5], count=9)


def test_a_batch_holds_whole_groups(chat_model):
    episodes = [episode(number // 6, turn([number + 1], [2]), group=number % 6) for number in range(12)]
    task = task_of(
        config_for("policy_gradient", chat_model, episodes, per_device_train_batch_size=2, shuffle_dataset=True)
    )
    batches = [sorted(task._batches.of_step(step)) for step in range(6)]
    assert sorted(batches) == [[number, number + 6] for number in range(6)]


@pytest.mark.long
def test_a_run_prefers_what_was_rewarded_and_resumes_exactly(chat_model, tmp_path):
    rows = [{"group": n % 2, "reward": n // 2, "messages": chat("hi", ("no", "yes")[n // 2])} for n in range(4)]
    rows += [{"group": "even", "reward": 1, "messages": chat("so", "so")}] * 2
    file = write_rows(tmp_path / "episodes.jsonl", rows)
    config = config_for("policy_gradient", chat_model, rows, per_device_train_batch_size=2, shuffle_dataset=True)
    config |= {"data": {"train": file, "eval": file}, "learning_rate": 1e-2, "lr_scheduler_type": "constant"}
    for beta in (0, 0.1):
        whole = jp.train(config, beta=beta, max_steps=6, output_dir=tmp_path / f"whole{beta}")
        jp.train(config, beta=beta, max_steps=2, output_dir=tmp_path / f"parts{beta}")
        resumed = jp.train(config, beta=beta, max_steps=6, output_dir=tmp_path / f"parts{beta}")
        assert relative_error(resumed.params, whole.params) == 0
        first, *_, last = read_lines(tmp_path / f"whole{beta}" / "metrics.jsonl")
        assert last["eval/weighted_logps"] > first["eval/weighted_logps"] + 0.1
        assert (last.get("eval/kl", 0) > 0) == (beta > 0)


def test_what_is_left_out_uncorrected_or_unlike_the_model_is_reported(chat_model, caplog):
    episodes = [episode(1, turn([5], [6], logprobs=[-0.01])), episode(0, turn([5], [7])), episode(None)]
    gradient_of(chat_model, episodes, per_device_train_batch_size=2)
    assert (
        "1 of 3 episodes have no reward or no turn to learn, and were left out, such as data.train, row 3"
        in caplog.text
    )
    assert "1 of 2 episodes lack logprobs" in caplog.text
    assert "nats a token from the recorded ones" in caplog.text


GOOD = episode(1, turn([5], [6], node=0))


@pytest.mark.parametrize(
    ("second", "keys", "message"),
    [
        (episode(1, turn([5], [7])), {}, "no episode has an advantage"),
        (episode(0, turn([5], [7]), group=1), {}, "no episode has an advantage"),
        (episode(0), {}, "row 2: an episode needs turns or messages"),
        (episode(0, turn([5], [7000])), {}, "row 2: the token id 7000 is outside"),
        (episode(0, turn([5], [7], node=0)), {}, "row 2: the node 0 has other tokens here than at data.train, row 1"),
        (episode(0, turn([5], [7], logprobs=[-1, -1])), {}, r"row 2: turns\[0] has 1 output_ids but 2 logprobs"),
        ({"reward": 0, "messages": chat("a", "b")}, {}, "row 2: there is no column 'group'"),
        (GOOD, {"context": only_the_last}, "row 1: this episode's turns hold what the model was shown"),
        (GOOD, {"data.instruction": "Be brief."}, "data.instruction cannot be set"),
    ],
)
def test_episodes_that_would_teach_something_else_are_refused(second, keys, message, chat_model):
    with pytest.raises(jp.InputError, match=message):
        task_of(config_for("policy_gradient", chat_model, [GOOD, second], **keys))
