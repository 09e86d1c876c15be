"""What training steps of real sizes would take on a GPU, by its compiler. Nothing is run, and no GPU is needed."""

import argparse
import json
import os
import random
import string
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
from shapes import QWEN3_0_6B, QWEN3_1_7B, QWEN3_8B
from timing import alone, print_table

from jaxprefix.errors import JaxprefixError
from jaxprefix.estimating.cards import CARDS
from jaxprefix.estimating.counts import Counts
from jaxprefix.estimating.walk import Walk, walk
from jaxprefix.training.config import load_config

MODELS = {"0.6B": QWEN3_0_6B, "1.7B": QWEN3_1_7B, "8B": QWEN3_8B}

# The prompt's length, the completions, their length, and the token budget.
SHAPES = [
    (512, 8, 32, 2048),
    (200, 8, 256, 2048),
    (200, 16, 2048, 2048),
    (2048, 16, 2048, 2048),
    (2048, 16, 2048, 32768),
]

# The model, whether it has LoRA, the rows of a step, the card, and how many of them.
RUNS = [
    ("1.7B", False, 16, "h100", 1),
    ("0.6B", True, 16, "t4", 1),
    ("8B", True, 64, "h100", 1),
    ("1.7B", False, 256, "h100", 1),
    ("1.7B", False, 64, "h100", 4),
]


def step_config(folder: Path, model: dict, task: str, shape: tuple[int, int, int], prompts: int = 1) -> dict[str, Any]:
    """The config of a step whose `prompts` each have a group of completions. A character counts as one token."""
    prompt_length, group, length = shape
    (folder / "config.json").write_text(json.dumps(model))
    generator = random.Random(0)

    def text(count: int) -> str:
        return "".join(generator.choices(string.ascii_letters, k=count))

    texts = [text(prompt_length) for _ in range(prompts)]
    if task == "sft":
        rows = [{"prompt": each, "completion": text(length - 1)} for each in texts * group]
        keys = {"data.train": rows, "max_length": None}
    else:
        keys = {
            "data.train": [{"prompt": each, "answer": ""} for each in texts],
            "reward_funcs": "exact_match",
            "num_generations": group,
            "max_completion_length": length,
        }
    batch = prompts * group
    return {"task": task, "output_dir": "", "model.source": str(folder), "per_device_train_batch_size": batch, **keys}


def walked(
    model: dict, task: str, shape: tuple, prompts: int = 1, card: str = "h100", cards: int = 1, **keys: Any
) -> Walk:
    with tempfile.TemporaryDirectory() as folder:
        config = load_config(step_config(Path(folder), model, task, shape, prompts) | keys)
        return walk(config, CARDS[card], cards)


def padding_cells(counts: Counts, tokens: int) -> list[str]:
    """Sharing nothing takes four units of work for a token: forward, forward again, and two for backward."""
    return [f"{counts.slots / counts.tokens:.2f}", f"{4 * tokens / counts.work:.2f}"]


def padding_row(prompt: int, group: int, length: int, budget: int) -> list[str]:
    counts = walked(QWEN3_1_7B, "sft", (prompt, group, length), token_budget=budget).counts
    shape = f"{prompt:,}, {group} of {length:,}"
    return [shape, f"{budget:,}", *padding_cells(counts, prompt + group * (length - 1))]


def memory_row(model: str, lora: bool, rows: int, card: str, cards: int) -> list[str]:
    peak, _, counts = walked(MODELS[model], "grpo", (2048, 16, 2048), rows // 16, card, cards, use_peft=lora)
    step = counts.decoding()
    return [
        f"{model}, {'LoRA' if lora else 'full'}",
        str(rows),
        f"{cards} {card.upper()}",
        f"{peak.total / 1e9:.1f}",
        f"{CARDS[card].platform.memory / 1e9:.1f}",
        f"{counts.slots / counts.tokens:.2f}",
        *map(str, step.values()),
    ]


def padding() -> None:
    header = ["Prompt, completions", "Token budget", "Slots per token", "Arithmetic saved"]
    print_table(header, (alone(padding_row, *shape) for shape in SHAPES))


def memory() -> None:
    def rows() -> Iterator[list[str]]:
        for run in RUNS:
            yield alone(memory_row, *run)

    header = ["Qwen3", "Rows", "Cards", "Peak, GB", "Limit, GB", "Slots", "Host waits", "Bytes moved", "Exchanged, GB"]
    print_table(header, rows())


if __name__ == "__main__":
    tables = {f.__name__: f for f in (padding, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(tables), help=", ".join(tables))
    names = parser.parse_args().names
    os.environ["JAX_PLATFORMS"] = "cpu"
    jax.config.update("jax_platforms", "cpu")
    try:
        CARDS["h100"].devices(1)
    except JaxprefixError as error:
        print(f"Skipped. {error}")
    else:
        for name in names:
            tables[name]()
