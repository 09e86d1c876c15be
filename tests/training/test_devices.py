"""Several devices and several processes, each case in processes of its own."""

import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import yaml

import jaxprefix as jp
from jaxprefix.checkpoints import RunFolder
from tests.marks import QUICK_AND_LONG
from tests.runs import grpo_config, read_lines
from tests.tiny import relative_error

ROOT = Path(__file__).parents[2]


@QUICK_AND_LONG
def test_meshes_of_eight_devices(marks):
    command = [sys.executable, "-m", "pytest", "-q", "-m", marks, "-p", "no:cacheprovider"]
    command += ["tests/training/on_eight_devices.py"]
    done = subprocess.run(
        command, cwd=ROOT, env=os.environ | {"JAX_NUM_CPU_DEVICES": "8"}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-8000:]


@pytest.fixture
def start_pair(tmp_path):
    """Start a config in two processes of two devices each."""
    processes = []

    def start(config):
        with socket.create_server(("127.0.0.1", 0)) as server:
            address = f"127.0.0.1:{server.getsockname()[1]}"
        mesh = {"tensor": 2, "distributed": True, "coordinator_address": address, "num_processes": 2, "timeout": 30}
        (tmp_path / "config.yaml").write_text(yaml.safe_dump(config | {"mesh": mesh}))
        command = [sys.executable, "-c", "import tests.conftest as c; c.main()", "train", tmp_path / "config.yaml"]
        options = {
            "cwd": ROOT,
            "env": os.environ | {"JAX_NUM_CPU_DEVICES": "2"},
            "stderr": subprocess.PIPE,
            "text": True,
        }
        processes.extend(subprocess.Popen([*command, f"mesh.process_id={n}"], **options) for n in range(2))
        return processes[-2:]

    yield start
    for process in processes:
        process.kill()
        process.communicate()


@pytest.mark.long
def test_two_processes_train_as_one_device_does_and_stop_together(start_pair, tmp_path):
    keys = {"reward_funcs": f"{ROOT}/tests/runs.py:count_ones", "adam_epsilon": 1e-4, "save_steps": 2, "beta": 0.1}
    config = grpo_config(tmp_path, **keys, max_steps=100_000, save_total_limit=None)
    first, second = start_pair(config)
    alone = jp.train(config, output_dir=tmp_path / "alone", max_steps=2)
    run = RunFolder(tmp_path / "run")

    def wait_for_a_save(after):
        while max(run.steps(), default=0) <= after:
            assert first.poll() is second.poll() is None, first.communicate()[1]
            time.sleep(0.1)

    wait_for_a_save(after=0)
    second.terminate()
    message = first.communicate(timeout=120)[1]
    stopped = read_lines(run.path / "metrics.jsonl")[-1]["step"]
    assert f"Saved step {stopped} " in message, message
    assert second.wait(timeout=120) == first.returncode == -signal.SIGTERM

    first, second = start_pair(config)
    wait_for_a_save(after=stopped)
    second.kill()
    message = first.communicate(timeout=120)[1]
    assert first.returncode != 0
    assert "another process" in message or "another task" in message, message

    run.check(2)
    assert relative_error(jp.load_pretrained(run.path, step=2).params, alone.params) < 2e-5
    together, wanted = (read_lines(folder / "metrics.jsonl")[1:3] for folder in (run.path, tmp_path / "alone"))
    assert [line["grad_norm"] for line in together] == pytest.approx([line["grad_norm"] for line in wanted], rel=2e-5)
    last = run.steps()[-1]
    jp.train(config, max_steps=last + 1)
    assert [line["step"] for line in read_lines(run.path / "metrics.jsonl")] == list(range(last + 2))
