"""Whole training steps against TRL's trainers, each in a process of its own, with its peak memory."""

import argparse
import contextlib
import json
import math
import random
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from timing import RACE, alone, installed, print_table, race, resident_bytes


def words(count: int, seed: int) -> str:
    """Each is one token of `shapes.save_random_checkpoint`."""
    return "".join(f" w{n}" for n in random.Random(seed).choices(range(1, 1000), k=count))


def length_reward(completions: list[str], **_: Any) -> list[float]:
    return [len(completion) for completion in completions]


def dialogue(seed: int) -> dict[str, Any]:
    opening = [{"role": "system", "content": words(400, 0)}, {"role": "user", "content": words(15, 2 * seed + 1)}]
    return {"prompt": opening, "completion": [{"role": "assistant", "content": words(15, 2 * seed + 2)}]}


GROUP = {"per_device_train_batch_size": 8, "num_generations": 8, "max_completion_length": 32}
LONG = GROUP | {"max_completion_length": 256}
FASTEST = {"bf16": True, "activation_checkpointing": False, "max_steps": 4}
PAIRS = [{"prompt": words(512, n), "chosen": words(31, n + 2), "rejected": words(31, n + 4)} for n in range(2)]

# Each has its description, its task, the rows of one step, and further keys, which both trainers name alike.
CASES: dict[str, tuple[str, str, list[dict[str, Any]], dict[str, Any]]] = {
    "fastest": ("GRPO, in bfloat16 with activations kept", "grpo", [{"prompt": words(512, 0)}], GROUP | FASTEST),
    "grpo": ("GRPO, prompt 512, 8 completions of 32", "grpo", [{"prompt": words(512, 0)}], GROUP),
    "long": ("GRPO, prompt 200, 8 completions of 256", "grpo", [{"prompt": words(200, 0)}], LONG),
    "dpo": ("DPO, 2 pairs, prompt 512, answers of 32", "dpo", PAIRS, {}),
    "sft": ("SFT, system prompt 400, 16 dialogues", "sft", [dialogue(n) for n in range(16)], {}),
    "unshared": ("SFT, 4 texts of 250 that share nothing", "sft", [{"text": words(249, n)} for n in range(4)], {}),
}


def ours(source: str, task: str, rows: list, keys: dict[str, Any], folder: str) -> list[float]:
    import jaxprefix as jp

    rewards = {"reward_funcs": [length_reward]} if task == "grpo" else {}
    jp.train({"task": task, "model.source": source, "data.train": rows, "output_dir": folder, **rewards, **keys})
    return [json.loads(line)["step_time"] for line in Path(folder, "metrics.jsonl").read_text().splitlines()[1:]]


def trl(source: str, task: str, rows: list, keys: dict[str, Any], folder: str) -> list[float]:
    """Apart from `keys` and float32, it is at TRL's defaults, which recompute each layer in the backward pass."""
    import datasets
    import torch
    import transformers
    import trl

    times = []

    class Clock(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            times.append(time.perf_counter())

        on_step_end = on_step_begin

    options = {"use_cpu": not torch.cuda.is_available(), "bf16": False, "save_strategy": "no", "report_to": [], **keys}
    config, trainer = (getattr(trl, f"{task.upper()}{kind}") for kind in ("Config", "Trainer"))
    code = {"reward_funcs": length_reward} if task == "grpo" else {}
    code |= {key: options.pop(key) for key in ("reward_funcs", "tools") if key in options}
    trainer(
        source,
        args=config(folder, **options),
        train_dataset=datasets.Dataset.from_list(rows),
        callbacks=[Clock],
        **code,
    ).train()
    return [end - begin for begin, end in zip(times[::2], times[1::2], strict=True)]


def measured(
    train: Callable[..., list], source: str, task: str, rows: list, keys: dict[str, Any]
) -> tuple[list, float]:
    """The seconds of the steps after the first, and the process's peak memory in GB."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        seconds = train(source, task, rows, {"per_device_train_batch_size": len(rows), "max_steps": 2, **keys}, folder)
    return seconds[1:], resident_bytes("VmHWM") / 1e9


def trl_can_race() -> bool:
    if not installed("trl", "torch"):
        return False
    import torch_peers

    return torch_peers.USABLE


def compare(source: str, names: list[str]) -> Iterator[list[str]]:
    def row(work: str, peer: str, ours: tuple, theirs: tuple) -> list[str]:
        return [*race(work, peer, ours[0], theirs[0]), f"{ours[1]:.2f}", f"{theirs[1]:.2f}"]

    has_peer = alone(trl_can_race)
    for name in names:
        work, task, rows, keys = CASES[name]
        full = alone(measured, ours, source, task, rows, keys)
        theirs = alone(measured, trl, source, task, rows, keys) if has_peer else ([math.nan] * len(full[0]), math.nan)
        yield row(work, "TRL", full, theirs)
        if name == "unshared":
            yield row(
                "The same with LoRA",
                "Ours without",
                alone(measured, ours, source, task, rows, {"use_peft": True}),
                full,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="A folder from `shapes.save_random_checkpoint`.")
    parser.add_argument("names", nargs="*", default=list(CASES), help=", ".join(CASES))
    arguments = parser.parse_args()
    print_table([*RACE, "Ours, GB", "Theirs, GB"], compare(arguments.model, arguments.names))
