import subprocess
import sys
from pathlib import Path

import jax
import pytest

SCRIPT = Path(__file__).parents[1] / "scripts/benchmarks/gpu.py"


@pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks need Linux")
@pytest.mark.long
@pytest.mark.parametrize("options", [["--without-torch"], []], ids=["alone", "peers"])
def test_the_gpu_benchmark_is_rehearsed_at_a_tiny_size(options, tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    page = tmp_path / "table.md"
    done = subprocess.run(
        [sys.executable, SCRIPT, "--tiny", *options, "--output", page], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr[-8000:]
    text = page.read_text()
    assert text.startswith(f"# {jax.devices()[0].device_kind}")
    for work in ("A cache's gradient", "Gradient,", "Decoding,", "CTC", "A GRPO step"):
        assert f"\n| {work}" in text
