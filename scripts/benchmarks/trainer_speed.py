"""Whole training steps against TRL's trainers in float32, each in a process of its own, with its peak memory."""

import argparse
import concurrent.futures
import contextlib
import json
import multiprocessing
import random
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from timing import print_table

# Each is one token, after a space.
WORDS = "the of and to in is that for it as with was on be by at this from or an are but not have had one all we can"


def words(count: int, seed: int) -> str:
    return "".join(f" {word}" for word in random.Random(seed).choices(WORDS.split(), k=count))


def length_reward(completions: list[str], **_: Any) -> list[float]:
    return [len(completion) for completion in completions]


def dialogue(seed: int) -> dict[str, Any]:
    opening = [{"role": "system", "content": words(400, 0)}, {"role": "user", "content": words(15, 2 * seed + 1)}]
    return {"prompt": opening, "completion": [{"role": "assistant", "content": words(15, 2 * seed + 2)}]}


# Each has its description, its task, the rows of one step, and further keys, which both trainers name alike.
CASES: dict[str, tuple[str, str, list[dict[str, Any]], dict[str, Any]]] = {
    "grpo": (
        "GRPO, prompt 512, 8 completions of 32",
        "grpo",
        [{"prompt": words(512, 0)}],
        {"per_device_train_batch_size": 8, "num_generations": 8, "max_completion_length": 32},
    ),
    "dpo": (
        "DPO, 2 pairs, prompt 512, answers of 32",
        "dpo",
        [{"prompt": words(512, n), "chosen": words(31, n + 2), "rejected": words(31, n + 4)} for n in range(2)],
        {},
    ),
    "sft": ("SFT, system prompt 400, 16 dialogues", "sft", [dialogue(n) for n in range(16)], {}),
    "unshared": ("SFT, 4 texts of 250 that share nothing", "sft", [{"text": words(249, n)} for n in range(4)], {}),
}


def ours(source: str, task: str, rows: list, keys: dict[str, Any], folder: str) -> float:
    import jaxprefix as jp

    rewards = {"reward_funcs": [length_reward]} if task == "grpo" else {}
    jp.train({"task": task, "model.source": source, "data.train": rows, "output_dir": folder, **keys, **rewards})
    return json.loads(Path(folder, "metrics.jsonl").read_text().splitlines()[-1])["step_time"]


def trl(source: str, task: str, rows: list, keys: dict[str, Any], folder: str) -> float:
    """All but the precision is at TRL's defaults, which rematerialise each layer as jaxprefix does."""
    import datasets
    import transformers
    import trl

    times = []

    class Clock(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            times.append(time.perf_counter())

        on_step_end = on_step_begin

    config = getattr(trl, f"{task.upper()}Config")(
        folder, use_cpu=True, bf16=False, save_strategy="no", report_to=[], **keys
    )
    rewards = {"reward_funcs": length_reward} if task == "grpo" else {}
    trainer = getattr(trl, f"{task.upper()}Trainer")
    trainer(source, args=config, train_dataset=datasets.Dataset.from_list(rows), callbacks=[Clock], **rewards).train()
    return times[-1] - times[-2]


def measured(
    train: Callable[..., float], source: str, task: str, rows: list, keys: dict[str, Any]
) -> tuple[float, float]:
    """The seconds of the second step, and the process's peak memory in GB."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        seconds = train(source, task, rows, {"per_device_train_batch_size": len(rows), "max_steps": 2, **keys}, folder)
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def compare(source: str, names: list[str]) -> Iterator[tuple[str, ...]]:
    def alone(train: Callable[..., float], task: str, rows: list, keys: dict[str, Any]) -> tuple[float, float]:
        with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(measured, train, source, task, rows, keys).result()

    for name in names:
        work, task, rows, keys = CASES[name]
        full = alone(ours, task, rows, keys)
        comparisons = [(work, "TRL", full, alone(trl, task, rows, keys))]
        if name == "unshared":
            comparisons.append(
                ("The same with LoRA", "ours without", alone(ours, task, rows, {"use_peft": True}), full)
            )
        for what, peer, (seconds, memory), (their_seconds, their_memory) in comparisons:
            figures = seconds, their_seconds, their_seconds / seconds, memory, their_memory
            yield what, peer, *(f"{figure:.2f}" for figure in figures)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=CASES)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    header = ["Step", "Against", "Ours, s", "Theirs, s", "Speed-up", "Ours, GB", "Theirs, GB"]
    print_table(header, compare(arguments.model, arguments.names))
