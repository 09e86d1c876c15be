"""A run that is killed resumes to the parameters and metrics of a run that was never stopped, bit for bit."""

import os
import random
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import chex
import pytest
import yaml

import jaxprefix as jp
from jaxprefix.checkpoints import RunFolder, Saver, saver
from jaxprefix.training.display import Display
from tests.runs import grpo_config, read_lines
from tests.speech.tones import speech_config

ROOT = Path(__file__).parents[2]
NUM_RANDOM_KILLS = int(os.environ.get("JAXPREFIX_KILLS", "5"))


def write_config(task, folder, max_steps):
    """GRPO uses each rollout twice, so the checkpoint of step 3 is in the middle of one."""
    keys = {"max_steps": max_steps, "save_steps": 3, "save_total_limit": 2, "eval_steps": 9}
    if task == "grpo":
        reward = f"{ROOT}/tests/runs.py:count_ones"
        config = grpo_config(folder, reward_funcs=reward, num_iterations=2, beta=0.1, **keys)
    else:
        config = speech_config(folder, task, num_masks=2, **keys)
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    return folder / "config.yaml"


@contextmanager
def child(code, *arguments):
    """Run Python code with the tests' JAX settings. The process does not outlive a test that fails."""
    command = [sys.executable, "-c", f"import tests.conftest; {code}", *arguments]
    with subprocess.Popen(command, cwd=ROOT) as process:
        try:
            yield process
        finally:
            process.kill()


def training(config_file):
    return child("tests.conftest.main()", "train", config_file)


def kill(process):
    process.kill()
    assert process.wait() == -signal.SIGKILL


def wait_for(process, condition):
    while not condition():
        assert process.poll() is None
        time.sleep(0.001)


def wait_until_frozen(process):
    _, status = os.waitpid(process.pid, os.WUNTRACED)
    assert os.WIFSTOPPED(status)


def num_logged(run):
    """Count the lines of metrics, which begin with step 0."""
    file = run / "metrics.jsonl"
    return file.read_text().count("\n") if file.exists() else 0


def wait_for_lines(process, run, count):
    wait_for(process, lambda: num_logged(run) >= count)


def unfinished_saves(run):
    return [int(folder.name.partition(".")[0]) for folder in run.glob("checkpoints/*.orbax-checkpoint-tmp*")]


def repeatable_metrics(run):
    lines = read_lines(run / "metrics.jsonl")
    for line in lines:
        line.pop("step_time", None)
        line.pop("compilations", None)
    return lines


def assert_resumes_as_if_never_stopped(config_file, run, straight):
    resumed = jp.train(config_file, output_dir=run)
    chex.assert_trees_all_equal(resumed.params, jp.load_pretrained(straight).params)
    assert repeatable_metrics(run) == repeatable_metrics(straight)
    assert RunFolder(run).steps() == RunFolder(straight).steps()
    assert not unfinished_saves(run)


def freezing_before(owner, name, condition):
    """Patch a function to freeze this process, all threads included, at a call whose arguments meet `condition`."""
    original = getattr(owner, name)

    def patched(*arguments):
        if condition(*arguments):
            signal.raise_signal(signal.SIGSTOP)
        return original(*arguments)

    return mock.patch.object(owner, name, patched)


def train_twice_and_freeze_three_times(config_file, second_run):
    """The child process trains to the end, and then resumes `second_run`, which the test has made by then."""
    with freezing_before(Display, "step", lambda display, step, metrics: step == 5):
        jp.train(config_file)
    with (
        freezing_before(Saver, "__init__", lambda *_: True),
        freezing_before(saver, "write_checksums", lambda folder: folder.name.startswith("6.")),
    ):
        jp.train(config_file, output_dir=second_run)


@pytest.mark.long
@pytest.mark.parametrize("task", ["grpo", "ctc"])
def test_a_run_survives_a_kill_between_saves_in_a_resume_and_in_a_save(task, tmp_path):
    """A frozen process has written exactly what a kill would leave, so copies of its folder stand for two of the kills.

    One process then serves for all three, and its first run is the one that was never stopped.
    """
    config_file = write_config(task, tmp_path, max_steps=10)
    straight = tmp_path / "run"
    between_saves = tmp_path / "between saves"
    in_a_resume = tmp_path / "in a resume"
    in_a_save = tmp_path / "in a save"
    code = "import sys, tests.training.test_kills as kills; kills.train_twice_and_freeze_three_times(*sys.argv[1:])"
    with child(code, config_file, in_a_save) as process:
        wait_until_frozen(process)
        shutil.copytree(straight, between_saves)
        shutil.copytree(straight, in_a_save)
        process.send_signal(signal.SIGCONT)

        wait_until_frozen(process)
        shutil.copytree(in_a_save, in_a_resume)
        process.send_signal(signal.SIGCONT)

        wait_until_frozen(process)
        kill(process)

    assert num_logged(straight) == 11
    assert num_logged(between_saves) == 6  # The logs are two steps ahead of the checkpoint.
    assert num_logged(in_a_resume) == 4  # The resume has cut the logs back to the checkpoint, and taken no step.
    assert unfinished_saves(between_saves) == unfinished_saves(in_a_resume) == []
    assert unfinished_saves(in_a_save) == [6]
    for run in (between_saves, in_a_resume, in_a_save):
        assert RunFolder(run).steps() == [3]
        assert_resumes_as_if_never_stopped(config_file, run, straight)


def freeze_in_a_save(process, run):
    """Freeze the process while a save is under way. If the save ends before the signal arrives, try the next one."""
    while True:
        wait_for(process, lambda: unfinished_saves(run))
        process.send_signal(signal.SIGSTOP)
        wait_until_frozen(process)
        if unfinished_saves(run):
            return
        process.send_signal(signal.SIGCONT)


@pytest.mark.long
@pytest.mark.parametrize("task", ["grpo", "ctc"])
def test_a_run_survives_many_kills_at_random_moments(task, tmp_path):
    config_file = write_config(task, tmp_path, max_steps=20 * NUM_RANDOM_KILLS + 20)
    run = tmp_path / "run"
    moments = random.Random(0)
    for number in range(NUM_RANDOM_KILLS):
        with training(config_file) as process:
            if number % 5 == 4:
                time.sleep(moments.uniform(2, 8))  # The process is starting or resuming.
                kill(process)
                continue
            wait_for_lines(process, run, max(num_logged(run), 3) + moments.randint(2, 8))
            if number % 2:
                time.sleep(moments.uniform(0, 0.1))
                kill(process)
            else:
                freeze_in_a_save(process, run)
                kill(process)
                assert unfinished_saves(run)
    jp.train(config_file, output_dir=tmp_path / "straight")
    assert_resumes_as_if_never_stopped(config_file, run, tmp_path / "straight")


def test_sigterm_saves_the_step_that_it_comes_in(tmp_path):
    config = speech_config(tmp_path, "ctc", max_steps=10**6, save_steps=10**6)
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    run = tmp_path / "run"
    with training(tmp_path / "config.yaml") as process:
        wait_for_lines(process, run, 3)
        process.terminate()
        assert process.wait() == -signal.SIGTERM
    last_step = num_logged(run) - 1
    assert RunFolder(run).steps() == [last_step]
    RunFolder(run).check(last_step)
