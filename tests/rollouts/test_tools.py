"""TRL's `tools` and `environment_factory`. The model's words are scripted, and all else is as in a run."""

import asyncio
import random
import signal
import sqlite3
import threading

import numpy as np
import pytest

import jaxprefix as jp
from tests.agents import BARE, add, agent_config, agent_tokenizer, call, documented, first_step, save_agent, script
from tests.runs import TEMPLATE, evaluation_of, task_of

ROWS = [{"prompt": [{"role": "user", "content": "1+2?"}], "answer": "3"}]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return save_agent(tmp_path_factory.mktemp("agent"))


def with_tools(source, *tools, **keys):
    return agent_config(source, **{"data": {"train": ROWS}, "tools": tools, "reward_funcs": ["exact_match"], **keys})


def results_of(report):
    return [[m["content"] for m in line["messages"] if m["role"] == "tool"] for line in report.trajectories]


async def halve(x: int) -> float:
    """Halve a number, if it is even.

    Args:
        x: The number.
    """
    await asyncio.sleep(0)
    if x % 2:
        raise TimeoutError("odd")
    return x / 2


def test_results_and_errors_go_back_to_the_model_as_in_trl(source, monkeypatch):
    first_turns = [
        call("add", a=1, b=2),
        call("halve", x=6) + call("add", a="1", b=1),  # An argument takes the type of its schema.
        call("halve", x=1),
        call("missing"),
        call("add", a=1),
        '<tool_call>\n{"name": "add", </tool_call>',
        '<tool_call>\n{"arguments": {}}\n</tool_call>',
        "3",
    ]
    script(monkeypatch, lambda row, turn: "3" if turn else first_turns[row])
    _, report, _ = first_step(with_tools(source, add, halve))
    assert results_of(report) == [
        ["3"],
        ["3.0", "2"],
        ["{'error': 'odd'}"],
        ["{'error': 'Tool missing not found.'}"],
        [str({"error": "add() missing 1 required positional argument: 'b'"})],
        [],
        [],
        [],
    ]
    assert report.trajectories[5]["messages"][-1] == {"role": "assistant", "content": first_turns[5]}
    assert [line["reward"] for line in report.trajectories] == [1, 1, 1, 1, 1, 0, 0, 1]
    assert (report.metrics["tools/call_frequency"], report.metrics["tools/failure_frequency"]) == (6 / 8, 3 / 6)


def test_a_call_that_the_model_gets_wrong_never_fails_its_episode(source, monkeypatch):
    """An episode that fails is not learned from, so the model would go on making the mistake."""
    misnamed = '<tool_call>\n{"name": "add", "parameters": {"a": 1, "b": 2}}\n</tool_call>'
    unwritable = '<tool_call>\n{"name": "add", "arguments": "1 and 2"}\n</tool_call>'
    first_turns = [misnamed, unwritable]
    script(monkeypatch, lambda row, turn: "3" if turn else first_turns[row % 2])
    _, report, _ = first_step(with_tools(source, add))
    error = str({"error": "add() missing 2 required positional arguments: 'a' and 'b'"})
    assert results_of(report) == [[error], []] * 4
    assert [line["reward"] for line in report.trajectories] == [1, 0] * 4
    assert report.metrics["rollout/fork_frac"] == 0


def test_a_factory_that_gives_one_object_to_every_episode_is_refused(source):
    counter = documented()["Counter"]()
    with pytest.raises(jp.InputError, match="environment_factory gave the same object twice"):
        first_step(agent_config(source, environment_factory=lambda: counter))


def test_an_evaluation_counts_each_environments_wins_and_draws_its_tasks_whatever_the_batch(source, monkeypatch):
    class Drawing:
        def reset(self, **row):
            return str(random.randrange(10**6))

        def get_reward(self):
            return 1.0

    class Other(Drawing):
        pass

    script(monkeypatch, lambda row, turn: "3")
    rows = [{"environment": "a"}, {"environment": "b"}] * 8
    keys = {"environment_factory": {"a": Drawing, "b": Other}, "data": {"train": rows, "eval": rows}}
    reports = []
    for size in (8, 7):
        task = task_of(agent_config(source, per_device_eval_batch_size=size, **keys))
        reports.append(evaluation_of(task, task.initial_model()))
    assert reports[0].metrics["eval/accuracy"] == 1
    assert reports[0].rows == reports[1].rows


def test_content_blocks_come_back_as_their_text_and_an_image_is_refused(source, monkeypatch):
    results = [[{"type": "text", "text": "a"}, {"type": "text", "text": "b"}], [{"type": "cat"}], ["a", 1], []]

    def show(n: int) -> list:
        """Give a list.

        Args:
            n: Which.
        """
        return results[n]

    script(monkeypatch, lambda row, turn: "3" if turn else call("show", n=row % 4))
    assert results_of(first_step(with_tools(source, show))[1])[:4] == [
        ["ab"],
        ["[{'type': 'cat'}]"],
        ["['a', 1]"],
        ["[]"],
    ]
    results[0].append({"type": "image", "image": None})
    with pytest.raises(jp.InputError, match="show returned an image"):
        first_step(with_tools(source, show))


def test_the_examples_in_the_docs_move_over_from_a_config_of_trls(source, monkeypatch):
    names = documented()
    turns = [call("multiply", a=1, b=3), call("increment", step=3), "3"]
    script(monkeypatch, lambda row, turn: turns[turn])
    code = {"tools": [names["multiply"]], "environment_factory": names["Counter"], "reward_funcs": [names["is_right"]]}
    config = jp.from_trl({"max_tool_calling_iterations": 2, "bf16": False}, task="grpo", train_dataset=ROWS, **code)
    assert config["max_tool_calling_iterations"] == 2
    sizes = agent_config(source, activation_checkpointing=None, context=names["recent"])
    _, report, _ = first_step(config | sizes)
    assert (results_of(report), report.metrics["reward"]) == ([["3", "3"]] * 8, 2)


def test_one_mask_of_sampled_tokens_drives_the_loss_the_kl_and_the_lengths(source, monkeypatch):
    """M4. Rewards get messages with roles, so a tool's output cannot pass for the model's."""
    seen = {}

    def by_row(completions, completion_ids, **_):
        seen.update(completions=completions, ids=completion_ids)
        return [row % 4 for row in range(len(completions))]

    script(monkeypatch, lambda row, turn: "ok" * row if turn else call("add", a=row, b=2))
    config = with_tools(source, add, reward_funcs=[by_row], scale_rewards="none", beta=0.1)
    _, report, _ = first_step(config)

    lengths = np.array([len(call("add", a=0, b=2)) + 2 * row + 2 for row in range(8)])
    assert [len(ids) for ids in seen["ids"]] == lengths.tolist()
    assert [message["role"] for message in seen["completions"][1]] == ["assistant", "tool", "assistant"]
    assert report.metrics["completions/mean_length"] == lengths.mean()
    assert report.metrics["kl"] == pytest.approx(0, abs=1e-9)
    assert report.metrics["loss"] == pytest.approx(-np.average(np.arange(8) % 4 - 1.5, weights=lengths), abs=1e-6)


def test_a_result_that_would_overflow_is_dropped_whole_and_a_cut_call_is_not_run(source, monkeypatch):
    """M6."""
    asked = []

    def pad(n: int) -> str:
        """Give text.

        Args:
            n: How much.
        """
        asked.append(n)
        return "x" * n

    first_turns = [call("pad", n=5), call("pad", n=500), call("pad", n=7) + "." * 200, "3"]
    script(monkeypatch, lambda row, turn: "3" if turn else first_turns[row % 4])
    _, report, _ = first_step(with_tools(source, pad, mask_truncated_completions=True))
    assert sorted(asked) == [5, 5, 500, 500]
    assert results_of(report)[:4] == [["xxxxx"], [], [], []]
    assert [turn["weight"] for line in report.trajectories[:4] for turn in line["turns"]] == [1, 1, 1, 0, 1]
    assert (report.metrics["rollout/overflow_frac"], report.metrics["completions/clipped_ratio"]) == (0.25, 0.25)


@pytest.mark.parametrize("limit", [{"max_tool_calling_iterations": 1}, {"max_turns": 2}])
def test_the_calls_past_the_limit_are_not_run(source, monkeypatch, limit):
    script(monkeypatch, lambda row, turn: call("add", a=turn, b=0))
    _, report, _ = first_step(with_tools(source, add, **limit))
    assert results_of(report) == [["0"]] * 8
    assert (report.metrics["rollout/turns_mean"], report.metrics["tools/loop_exhausted_frac"]) == (2, 1)


class Counter:
    """It keeps its count in SQLite, which refuses any thread but the one that connected."""

    def __init__(self):
        self._db = sqlite3.connect(":memory:")

    def reset(self, target, **row):
        self.target = target
        self._db.execute("pragma user_version = 0")
        return f" Reach {target}."

    def increment(self, by: int) -> int:
        """Raise the count.

        Args:
            by: How far.
        """
        self.count = self._db.execute("pragma user_version").fetchone()[0] + by
        self._db.execute(f"pragma user_version = {self.count}")
        return self.count

    async def get_reward(self):
        return float(self.count == self.target)


@pytest.mark.parametrize("shape", [{"num_generations": 4}, {"branching": [2, 2]}])
def test_an_environment_factory_has_trls_meaning(source, monkeypatch, shape):
    def count(environments, **_):
        return [environment.count for environment in environments]

    script(monkeypatch, lambda row, turn: call("increment", by=1 + turn * (row % 2)) if turn < 2 else "done")
    keys = {"environment_factory": {"a": Counter}, "reward_funcs": [count], "reward_weights": [10], **shape}
    rows = [{"prompt": "Count.", "target": 3, "environment": "a"}]
    _, report, _ = first_step(agent_config(source, data={"train": rows}, **keys))
    assert report.trajectories[0]["messages"][0] == {"role": "user", "content": "Count. Reach 3."}
    assert results_of(report) == [["1", "2"], ["1", "3"]] * 4
    assert [line["reward"] for line in report.trajectories] == [20, 31] * 4
    assert report.metrics["rewards/Counter/mean"] == 0.5


def test_an_environment_that_draws_its_own_tasks_needs_no_data_and_repeats_them(source, monkeypatch):
    class Dice:
        def reset(self):
            self.number = random.randrange(10**6)
            return str(self.number)

        def get_reward(self):
            return self.number

    script(monkeypatch, lambda *_: "")
    runs = [first_step(agent_config(source, environment_factory=Dice))[1].trajectories for _ in range(2)]
    assert runs[0] == runs[1]
    assert len({line["reward"] for line in runs[0]}) == 8
    assert all(line["messages"][0]["content"] == f"{line['reward']:.0f}" for line in runs[0])


def test_the_plain_calls_of_all_episodes_run_at_once(source, monkeypatch):
    everyone = threading.Barrier(8)

    def meet() -> bool:
        """Wait for the others."""
        return everyone.wait(timeout=300) >= 0

    script(monkeypatch, lambda row, turn: "3" if turn else call("meet"))
    assert results_of(first_step(with_tools(source, meet))[1]) == [["True"]] * 8


def test_a_tool_that_needs_the_main_thread_is_not_left_to_fail_in_silence(source, monkeypatch):
    def alarmed() -> str:
        """Set a handler, as a tool with a time limit of its own does."""
        signal.signal(signal.SIGUSR1, signal.getsignal(signal.SIGUSR1))
        return "fine"

    script(monkeypatch, lambda row, turn: "3" if turn else call("alarmed"))
    with pytest.raises(jp.InputError, match="Set environment_threads=false"):
        first_step(with_tools(source, alarmed))
    assert results_of(first_step(with_tools(source, alarmed, environment_threads=False))[1]) == [["fine"]] * 8


def test_a_result_cannot_end_its_turn_by_spelling_the_end_token(source, monkeypatch):
    def spell() -> str:
        """Give text."""
        return "a<end>b"

    script(monkeypatch, lambda row, turn: "3" if turn else call("spell"))
    _, report, _ = first_step(with_tools(source, spell))
    ids = report.trajectories[0]["turns"][1]["prompt_ids"]
    assert "[t]a<end>b<end>" in agent_tokenizer().decode(ids, special=True)
    assert ids.count(0) == 4  # After the tools, the question, the call and the result.


def test_calls_in_llamas_format_are_run(tmp_path, monkeypatch):
    script(monkeypatch, lambda row, turn: "3" if turn else '{"name": "add", "parameters": {"a":1,"b":2}}')
    _, report, _ = first_step(with_tools(save_agent(tmp_path, BARE), add))
    assert results_of(report) == [["3"]] * 8
    assert report.metrics["rollout/fork_frac"] == 0


def test_tools_and_rewards_from_one_file_share_its_state_and_its_fingerprint(source, tmp_path, monkeypatch):
    file = tmp_path / "agent.py"
    tool = 'def ping() -> str:\n    """Ping."""\n    seen.append(1)\n    return "pong"\n'
    file.write_text(f"seen = []\n{tool}def reward(completions, **_):\n    return [len(seen)] * len(completions)\n")
    script(monkeypatch, lambda row, turn: "" if turn else call("ping"))
    config = with_tools(source, f"{file}:ping", reward_funcs=[f"{file}:reward"])
    assert first_step(config)[1].metrics["reward"] == 8
    before = task_of(config).config.fingerprints()["tools"]
    file.write_text(file.read_text().replace("pong", "pang"))
    assert task_of(config).config.fingerprints()["tools"] != before


def undescribed(x):
    return x


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"tools": [undescribed]}, "undescribed needs type hints"),
        ({"tools": [add, add]}, "two tools are named add"),
        ({"tools": "add"}, "tools: 'add' is not of the form file.py:name"),
        ({"tools": [], "max_turns": 2}, "max_turns has no effect without tools"),
        ({"data": {}}, "data.train must be set"),
        ({"branching": [1, 1]}, "branching: some turn needs at least 2 siblings"),
        ({"branching": [3]}, "must be a multiple of num_generations, 3"),
        ({"choices": ["a", "b"]}, "An episode with tools or an environment is not implemented"),
        ({"environment": object}, "environment gave a object, which has no method `reset`"),
        ({"environment_factory": {"a": Counter}}, "there is no column 'environment'"),
        ({"environment_factory": Counter, "environment": Counter}, "not both"),
    ],
)
def test_a_mistake_is_named_before_the_run_begins(source, keys, message):
    with pytest.raises(jp.InputError, match=message):
        task_of(with_tools(source, add) | keys)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda _: TEMPLATE, "the chat has tool"),
        (lambda template: template.replace("in messages", "in messages if m.role != 'tool'"), "whose role is 'tool'"),
        (lambda template: template.replace("tool_call>", "do>"), "cannot be parsed"),
    ],
)
def test_a_template_that_loses_calls_or_results_is_refused(tmp_path, change, message):
    """M5."""
    with pytest.raises(jp.UnsupportedError, match=message):
        task_of(with_tools(save_agent(tmp_path, change(agent_tokenizer().backend.chat_template)), add))
