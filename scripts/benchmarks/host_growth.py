"""How the host's time and memory grow when one side of a job is made ten times as large."""

import functools
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from timing import print_table

from jaxprefix.kernels.platform import Platform
from jaxprefix.programs.plan import plan_tree
from jaxprefix.programs.sizing import Sizing
from jaxprefix.programs.stems import Stems
from jaxprefix.tasks import TASKS
from jaxprefix.training.config import load_config

TEMPLATE = "{% for m in messages %}<{{ m.role[0] }}>{{ m.content }}|{% endfor %}{{ '<a>' if add_generation_prompt }}"
SIZING = Sizing(Platform.current(), token_budget=2048)
Work = Callable[[], object]


def rows(count: int) -> Work:
    random = np.random.default_rng(0)
    prompts = random.integers(50_000, size=(count // 8, 512)).repeat(8, axis=0)
    tokens = np.hstack([prompts, random.integers(50_000, size=(count, 1024))])
    scored = np.broadcast_to(np.arange(1536) >= 512, tokens.shape)
    return functools.partial(plan_tree, tokens, np.full(count, 1536), scored, SIZING)


def candidates(count: int) -> Work:
    prompts = np.random.default_rng(0).integers(50, size=(64, 1000))
    answers = np.tile(np.c_[*np.divmod(np.arange(count), 40), np.zeros(count, int)], (64, 1))
    stems = Stems(prompts, np.full(64, 1000), np.arange(64).repeat(count))
    return functools.partial(plan_tree, answers, np.full(len(answers), 3), answers >= 0, SIZING, stems=stems)


def turns(count: int) -> Work:
    messages = [{"role": role, "content": "some words"} for _ in range(count) for role in ("user", "assistant")]
    return _reading({"train": [{"messages": messages}] * 10})


def instruction(length: int) -> Work:
    examples = [{"prompt": f"question {number}", "completion": " yes"} for number in range(1000)]
    return _reading({"train": examples, "instruction": "abcd " * (length // 5)})


def _reading(data: dict) -> Work:
    """All that an SFT run does with its rows before the first step. A character is a token."""

    def read() -> object:
        with tempfile.TemporaryDirectory() as folder:
            template = Path(folder, "chat.jinja")
            template.write_text(TEMPLATE)
            keys = {"task": "sft", "output_dir": "", "model.family": "qwen3", "chat_template_path": template}
            return TASKS["sft"](load_config(keys | {"data": data, "max_length": None}), None)

    return read


CASES = {
    "Planning rows of 1,536 tokens": (rows, 96),
    "Planning candidates after 64 prompts of 1,000": (candidates, 20),
    "Reading 10 chats, by their turns": (turns, 20),
    "Reading 1,000 rows, by their instruction's tokens": (instruction, 200),
}


def cost(work: Work) -> tuple[float, float]:
    """The least processor time of three runs, and the MB that Python and NumPy hold at the peak of another."""
    seconds = []
    for _ in range(3):
        started = time.process_time()
        work()
        seconds.append(time.process_time() - started)
    tracemalloc.start()
    work()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return min(seconds), peak / 1e6


def table() -> Iterator[list[str]]:
    for name, (work_of, size) in CASES.items():
        cells = [name, f"{size} to {10 * size:,}"]
        for small, large in zip(cost(work_of(size)), cost(work_of(10 * size)), strict=True):
            cells += [f"{small:.3g} to {large:.3g}", f"{large / small:.1f}"]
        yield cells


if __name__ == "__main__":
    print_table(["Work", "Size", "Seconds", "Ratio", "MB", "Ratio"], table())
