import asyncio
import contextlib
import json
import sys
import time

import numpy as np
import pytest

from jaxprefix import InputError
from jaxprefix.data import Example
from jaxprefix.language.completer import Completion
from jaxprefix.rollouts.answers import exact_match, numeric_answer
from jaxprefix.rollouts.reward_files import rewards_fingerprint
from jaxprefix.rollouts.rewards import Rewards

EXAMPLES = [Example(f"rows.csv:{line}", f"q{line}", {"answer": answer}) for line, answer in [(2, "1"), (3, "x")]]
COMPLETIONS = [Completion([7, 0], "1", False, 0.0), Completion([8], "2", True, 0.0)]


def scores(*functions, weights=None, examples=EXAMPLES):
    return Rewards(functions, weights)(examples, COMPLETIONS, "state")


@pytest.mark.parametrize(
    ("completion", "answer", "reward"),
    [
        ("So 3 + 4 = 7.", "3+4=<<3+4=7>>7\n#### 7", 1),
        ("#### $1,234.50 for 2 days", 1234.5, 1),
        (r"\boxed{-12} after 3 tries", "-12", 1),
        ("from 10-12", "12", 1),
        ("72", "7", 0),
        ("no idea", "7", 0),
        ("7", "unknown", None),
        ("1200.5", "1.2005E+03", 1),
        ("0.00001", 1e-5, 1),
        ("12.5", "\uff11\uff12\uff0e\uff15", 1),
        ("7", float("inf"), None),
    ],
)
def test_numeric_answer_reads_the_final_number(completion, answer, reward):
    assert numeric_answer([completion], [answer]) == [reward]


def test_every_gsm8k_solution_earns_its_own_answer(shared_data):
    solutions = [json.loads(line)["answer"] for line in (shared_data / "gsm8k/test.jsonl").read_text().splitlines()]
    finals = [int(solution.rpartition("####")[2].replace(",", "")) for solution in solutions]
    assert set(numeric_answer(solutions, finals)) == {1}
    assert set(numeric_answer(solutions, [final + 1 for final in finals])) == {0}


def test_exact_match_reads_text_and_chats():
    completions = [" a b\n", [{"role": "assistant", "content": "7"}], "a bc", "a", "NYC"]
    assert exact_match(completions, ["a b", 7, "a b", None, ["New York", "NYC"]]) == [1, 1, 0, None, 1]


def test_exact_match_takes_an_answer_as_a_table_stores_it():
    assert exact_match(["7", "true", "\u00e9", "", "7"], [7.0, True, "e\u0301", " ", "7.0"]) == [1, 1, 1, None, 0]


@pytest.mark.parametrize("answer", ["3,5", "1.200,5", "1\u00a0005", "1:5", "1/2/5", r"2\sqrt{5}", "x + 5"])
def test_an_ambiguous_number_is_reported_and_never_read_as_its_last_digits(answer, caplog):
    assert numeric_answer(["5", "5"], [answer] * 2) == [None, None]
    assert caplog.text.count(f"{answer!r} is not one number") == 1


def test_a_function_gets_what_trl_passes():
    seen = {}

    def reward(**given):
        seen.update(given)
        given["log_metric"]("mine", 3)
        given["log_extra"]("note", ["a", "b"])
        return np.array([1, 2])

    chat = [{"role": "user", "content": "q"}]
    got = scores(reward, examples=[EXAMPLES[0], EXAMPLES[1]._replace(prompt=chat)])
    assert seen["prompts"] == ["q2", chat]
    assert seen["completions"] == ["1", [{"role": "assistant", "content": "2"}]]
    assert (seen["completion_ids"], seen["answer"], seen["trainer_state"]) == ([[7, 0], [8]], ["1", "x"], "state")
    assert (got.metrics["mine"], got.metrics["rewards/reward/mean"], got.extras) == (3, 1.5, {"note": ["a", "b"]})


def test_none_leaves_a_function_out_and_is_not_zero():
    async def slow(**_):
        await asyncio.sleep(0)
        return [3.0, None]

    got = scores(slow, "numeric_answer", weights=[2, 10])
    np.testing.assert_array_equal(got.total, [16, np.nan])
    assert (got.metrics["reward"], got.metrics["num_unscored"]) == (16, 1)


def test_a_function_in_a_file_can_import_its_neighbour(tmp_path):
    (tmp_path / "neighbour_of_rewards.py").write_text("BONUS = 5")
    code = "from neighbour_of_rewards import BONUS\ndef f(completions, **_): return [BONUS] * len(completions)"
    (tmp_path / "my rewards.py").write_text(code)
    assert scores(f"{tmp_path}/my rewards.py:f").total.tolist() == [5, 5]
    with pytest.raises(InputError, match="does not define 'g'"):
        scores(f"{tmp_path}/my rewards.py:g")


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda answer, **_: [int(a) for a in answer], r"rows.csv:3: .* raised ValueError: invalid literal"),
        (lambda **_: [1], r"rows.csv:2: .* returned 1 rewards for 2 completions"),
        (lambda **_: 1.0, "not a list"),
        (lambda **_: {0: 0.5, 1: 0.5}, r"returned {0: 0.5, 1: 0.5}, not a list"),
        (lambda **_: {0.0, 1.0}, "not a list"),
        (lambda **_: b"01", "not a list"),
        (lambda **_: np.array(["1", "2"]), "a reward is a finite number"),
        (lambda **_: np.ones((2, 2)), "a reward is a finite number"),
        (lambda log_metric, **_: log_metric("mine", "high"), "raised"),
        (lambda **_: [1, "good"], r"rows.csv:3: .* gave 'good'"),
        (lambda **_: [np.inf, 1], r"rows.csv:2: .* gave inf"),
        ("some/rewards.py", "is not of the form file.py:function"),
        ("no_such_package.reward", "importing no_such_package.reward raised ModuleNotFoundError"),
        ("math.pi", "must be a function, but it is a float"),
        ("<passed in Python: mine>", "this run was given mine in Python"),
        ("exact_mach", "Did you mean 'exact_match'"),
    ],
)
def test_a_faulty_function_is_named_with_the_row(function, message):
    with pytest.raises(InputError, match=message):
        scores(function)


def sleeping(**_):
    time.sleep(60)


def catching_everything(**_):
    with contextlib.suppress(BaseException):
        time.sleep(60)
    return [0, 0]


async def awaiting(**_):
    await asyncio.sleep(60)


@pytest.mark.parametrize("function", [sleeping, catching_everything, awaiting])
def test_a_function_that_takes_too_long_is_named_and_gives_no_reward(function):
    with pytest.raises(InputError, match=rf"function {function.__name__} took longer than reward_timeout=0\.05"):
        Rewards([function], None, timeout=0.05)(EXAMPLES, COMPLETIONS, "state")


def test_a_file_is_run_once_for_all_its_functions(tmp_path, capsys):
    (tmp_path / "r.py").write_text("print('run')\ndef f(**_): return [1, 2]\ndef g(**_): return [3, 4]")
    assert scores(f"{tmp_path}/r.py:f", f"{tmp_path}/r.py:g").total.tolist() == [4, 6]
    assert capsys.readouterr().out == "run\n"


@pytest.mark.parametrize("name", ["package_of_rewards.lengths.count", "package_of_rewards.lengths:count"])
def test_an_import_path_is_found_in_the_working_directory_too(name, tmp_path, monkeypatch):
    (tmp_path / "package_of_rewards").mkdir()
    code = "def count(completion_ids, **_): return map(len, completion_ids)"
    (tmp_path / "package_of_rewards/lengths.py").write_text(code)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    assert scores(name).metrics["rewards/count/mean"] == 1.5


def test_a_reward_of_trl_is_named_by_its_import_path():
    pytest.importorskip("trl")
    examples = [example._replace(prompt=[{"role": "user", "content": "q"}]) for example in EXAMPLES]
    completions = [COMPLETIONS[0]._replace(text="<think>so</think>1"), COMPLETIONS[1]]
    assert Rewards(["trl.rewards.think_format_reward"], None)(examples, completions, None).total.tolist() == [1, 0]


def test_the_fingerprint_is_the_one_that_stored_runs_hold(tmp_path):
    (tmp_path / "r.py").write_text("def f(**_): return [1, 2]")
    assert rewards_fingerprint(["exact_match", sleeping, f"{tmp_path}/gone.py:f"]) is None
    rewards = ["exact_match", sleeping, f"{tmp_path}/r.py:f", f"{tmp_path}/gone.py:g"]
    assert rewards_fingerprint(rewards) == "41758357efbc5eda155507fec7cc955a271fca81ee614c0cc15fa8e5c8378560"
    assert rewards_fingerprint([*rewards, "one:f"]) != rewards_fingerprint([*rewards, "other:f"])
