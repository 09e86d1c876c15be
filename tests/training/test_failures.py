"""A run that fails keeps its finished steps, and a run that learns nothing says so."""

import contextlib
import signal
import time

import chex
import pytest

import jaxprefix as jp
from jaxprefix.checkpoints import RunFolder
from tests.runs import count_ones, grpo_config, read_lines
from tests.training.test_folders import CONFIG
from tests.training.test_loop import UNREPEATABLE


def logged(run):
    lines = read_lines(run / "metrics.jsonl")
    return [{name: value for name, value in line.items() if name not in UNREPEATABLE} for line in lines]


def failing_once(step, failure):
    """A reward that meets `failure` whenever it is called at `step`, until `mended` is set."""

    def reward(completions, trainer_state, **_):
        if trainer_state.global_step == step and not reward.mended:
            failure()
        return count_ones(completions)

    reward.mended = False
    return reward


def raising():
    raise TimeoutError("judge busy")


def hanging_after_ctrl_c():
    signal.raise_signal(signal.SIGINT)
    with contextlib.suppress(BaseException):  # Catching the interruption must not turn it into a reward.
        time.sleep(60)


@pytest.fixture(scope="module")
def straight(tmp_path_factory):
    folder = tmp_path_factory.mktemp("straight")
    model = jp.train(grpo_config(folder, reward_funcs=[failing_once(None, None)]))
    return model.params, logged(folder / "run")


@pytest.mark.parametrize(
    ("step", "failure", "error"),
    [(2, raising, jp.InputError), (3, raising, jp.InputError), (2, hanging_after_ctrl_c, KeyboardInterrupt)],
    ids=["in a step", "in the last evaluation", "hanging"],
)
def test_finished_steps_are_saved_when_a_reward_fails(step, failure, error, straight, tmp_path, monkeypatch):
    monkeypatch.setattr("jaxprefix.training.recovery._GRACE_SECONDS", 0.05)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell has a background job ignore it.
    reward = failing_once(step, failure)
    config = grpo_config(tmp_path, reward_funcs=[reward])
    with pytest.raises(error):
        jp.train(config)
    assert RunFolder(tmp_path / "run").steps() == [step]
    reward.mended = True
    chex.assert_trees_all_equal(jp.train(config).params, straight[0])
    assert logged(tmp_path / "run") == straight[1]
    assert "eval/accuracy" in RunFolder(tmp_path / "run").metrics(3)


def test_a_diverged_run_ends_with_an_error_and_keeps_its_last_good_step(tmp_path):
    keys = {"max_steps": 30, "save_steps": 1, "save_total_limit": 1, "learning_rate": 1e12, "weight_decay": 0.1}
    for _ in range(2):
        with pytest.raises(jp.JaxprefixError, match="the last 8 steps were not finite"):
            jp.train(CONFIG | keys, output_dir=tmp_path)
    good = [line["step"] for line in logged(tmp_path) if line.get("skipped") == 0]
    assert RunFolder(tmp_path).steps() == [good[-1], good[-1] + 8]


@pytest.mark.parametrize(
    ("value", "warning"), [(None, "no reward function scored any"), (1.0, "No completion had an advantage")]
)
def test_a_run_that_learns_nothing_warns(value, warning, tmp_path, caplog):
    jp.train(grpo_config(tmp_path, reward_funcs=[lambda completions, **_: [value] * len(completions)]))
    assert caplog.text.count(warning) == 1
