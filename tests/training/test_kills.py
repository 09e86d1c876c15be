"""Runs that are killed at random moments. `JAXPREFIX_KILLS=20` gives the long form."""

import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import chex
import pytest
import yaml

import jaxprefix as jp
from jaxprefix.checkpoints import RunFolder
from tests.runs import grpo_config, read_lines
from tests.speech.tones import speech_config

ROOT, KILLS = Path(__file__).parents[2], int(os.environ.get("JAXPREFIX_KILLS", "1"))


def start(config, folder):
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    command = [sys.executable, "-c", "import tests.conftest as c; c.main()", "train", folder / "config.yaml"]
    return subprocess.Popen(command, cwd=ROOT, stderr=subprocess.DEVNULL)


def wait_for(process, condition):
    while not condition():
        assert process.poll() is None
        time.sleep(0.001)


def logged(run):
    return (run / "metrics.jsonl").read_text().count("\n") if (run / "metrics.jsonl").exists() else 0


def repeatable(run):
    lines = read_lines(run / "metrics.jsonl")
    return [{name: x for name, x in line.items() if name not in ("step_time", "compilations")} for line in lines]


@pytest.mark.parametrize("task", ["grpo", pytest.param("ctc", marks=pytest.mark.long)])
def test_a_killed_run_ends_as_if_it_had_never_stopped(task, tmp_path):
    keys = {"max_steps": 20 * KILLS + 20, "save_steps": 3, "save_total_limit": 2, "eval_steps": 9}
    rewards = {"reward_funcs": f"{ROOT}/tests/runs.py:count_ones", "num_iterations": 2, "beta": 0.1}
    config = (
        grpo_config(tmp_path, **keys, **rewards)
        if task == "grpo"
        else speech_config(tmp_path, task, **keys, num_masks=2)
    )
    run, moments, in_saves = tmp_path / "run", random.Random(0), 0
    for kill in range(KILLS):
        with start(config, tmp_path) as process:
            if kill % 5 == 4:  # While it starts and resumes.
                time.sleep(moments.uniform(2, 8))
            else:
                target = max(logged(run), 3) + moments.randint(2, 8)
                wait_for(process, lambda target=target: logged(run) >= target)
                if kill % 2:
                    time.sleep(moments.uniform(0, 0.1))
                else:
                    wait_for(process, lambda: any(run.glob("checkpoints/*-tmp*")))
            process.kill()
        assert process.returncode == -signal.SIGKILL
        in_saves += any(run.glob("checkpoints/*-tmp*"))
    print(f"{in_saves} of {KILLS} kills left an unfinished save.")
    chex.assert_trees_all_equal(jp.train(config).params, jp.train(config, output_dir=tmp_path / "straight").params)
    assert repeatable(run) == repeatable(tmp_path / "straight")


def test_sigterm_saves_the_step_that_it_comes_in(tmp_path):
    run = tmp_path / "run"
    with start(speech_config(tmp_path, "ctc", max_steps=10**6, save_steps=10**6), tmp_path) as process:
        wait_for(process, lambda: logged(run) > 2)
        process.terminate()
    assert process.returncode == -signal.SIGTERM
    assert RunFolder(run).steps() == [logged(run) - 1]
    RunFolder(run).check(logged(run) - 1)
