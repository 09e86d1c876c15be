"""What a run costs besides its steps: starting, saving, and memory over many steps."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from timing import alone, median_seconds, print_table, resident_bytes
from trainer_speed import GROUP, length_reward, words

COMMAND = [sys.executable, "-m", "jaxprefix"]


def start(_: str) -> Iterator[tuple[str, str]]:
    seconds = median_seconds({"help": lambda: subprocess.check_output([*COMMAND, "--help"])})["help"]
    yield "`jaxprefix --help`", f"{seconds:.2f} s"
    with tempfile.TemporaryDirectory() as folder:
        first, second = (to_first_step(Path(folder, name), cache=folder) for name in ("first", "second"))
    yield (
        "`quickstart` to its first step: first start; second",
        f"{first:.1f} s; {second:.1f} s, {second / first:.2f} of it",
    )


def to_first_step(run: Path, cache: str) -> float:
    env = {name: value for name, value in os.environ.items() if "COMPILATION_CACHE" not in name} | {
        "XDG_CACHE_HOME": cache
    }
    started = time.perf_counter()
    metrics = run / "metrics.jsonl"
    with subprocess.Popen(
        [*COMMAND, "train", "quickstart", f"output_dir={run}"], env=env, stderr=subprocess.DEVNULL
    ) as process:
        while not (metrics.exists() and '"step": 1,' in metrics.read_text()):
            assert process.poll() is None
            time.sleep(0.02)
        process.kill()
    return time.perf_counter() - started


def save(source: str) -> Iterator[tuple[str, str]]:
    """Steps 2 and 3 have no save. One follows step 4, and goes on in the background through the next steps."""
    import jaxprefix as jp

    clock = []

    def timed_reward(**batch: Any) -> list[float]:
        clock.append(time.perf_counter())
        return length_reward(**batch)

    with tempfile.TemporaryDirectory() as folder:
        config = {"model.source": source, "data.train": [{"prompt": words(512, 0)}], "output_dir": folder, **GROUP}
        jp.train(config, reward_funcs=[timed_reward], max_steps=7, save_steps=4)
    step = (clock[3] - clock[1]) / 2
    yield (
        "A GRPO step; time lost to a save over the next three",
        f"{step:.1f} s; {clock[6] - clock[3] - 3 * step:.1f} s",
    )


def memory(_: str) -> Iterator[tuple[str, str]]:
    import jaxprefix as jp

    sizes = {}

    def watch(prompts: list, trainer_state: Any, **_: Any) -> list[None]:
        sizes[trainer_state.global_step] = resident_bytes() / 1e6
        return [None] * len(prompts)

    with tempfile.TemporaryDirectory() as folder:
        jp.train("quickstart", output_dir=folder, max_steps=2000, reward_funcs=["exact_match", "numeric_answer", watch])
        accuracy = json.loads(Path(folder, "metrics.jsonl").read_text().splitlines()[-1])["eval/accuracy"]
    medians = (f"{statistics.median(sizes[n] for n in range(stop - 100, stop)):.0f}" for stop in (300, 1000, 2000))
    yield f"`quickstart`'s memory by steps 300, 1,000 and 2,000 (accuracy {accuracy:.2f})", f"{', '.join(medians)} MB"


def listed(name: str, source: str) -> list[tuple[str, str]]:
    return list(BENCHMARKS[name](source))


BENCHMARKS = {f.__name__: f for f in (start, save, memory)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="A folder from `shapes.save_random_checkpoint`.")
    parser.add_argument("names", nargs="*", default=list(BENCHMARKS), help=", ".join(BENCHMARKS))
    arguments = parser.parse_args()
    print_table(
        ["Measure", "Result"], (row for name in arguments.names for row in alone(listed, name, arguments.model))
    )
