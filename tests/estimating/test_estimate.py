"""The GPU's compiler needs a process of its own, without the settings that make the other tests compile quickly."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.marks import QUICK_AND_LONG

ROOT = Path(__file__).parents[2]
COMPILER = Path(sys.prefix) / "compiler"  # `make test` installs it here.
IS_INSTALLED = any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13))


@pytest.mark.skipif(not (COMPILER.is_dir() or IS_INSTALLED), reason="XLA's compiler for GPUs is not installed")
@QUICK_AND_LONG
def test_budgets_on_a_gpu_that_is_not_there(marks):
    folders = [ROOT / "scripts/benchmarks", *([] if IS_INSTALLED else [COMPILER])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, folders)), "JAX_PLATFORMS": "cpu"}
    options = ["-q", "-m", marks, "--noconftest", "-p", "no:cacheprovider"]
    command = [sys.executable, "-m", "pytest", *options, "tests/estimating/on_an_absent_gpu.py"]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-8000:]


@pytest.mark.skipif(IS_INSTALLED, reason="the cuda extra is installed")
def test_an_estimate_without_the_cuda_extra_says_what_to_install(command, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    status, _, message = command("estimate", "quickstart", "--device", "h100")
    assert status == 1
    assert "pip install '.[cuda]'" in message


def test_an_unknown_card_is_refused_with_those_that_are_known(command, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    status, _, message = command("estimate", "quickstart", "--device", "v100")
    assert status == 1
    assert "h100, a100, a100-40gb, l4, t4" in message
