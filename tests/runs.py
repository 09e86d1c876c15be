"""Small training runs."""

import json

from jaxprefix.tasks import TASKS
from jaxprefix.training.config import load_config

TINY = {"family": "llama", "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def count_ones(completions, **_):
    return [completion.count("1") for completion in completions]


def grpo_config(folder, **keys):
    rows = write_rows(folder / "rows.jsonl", [{"prompt": f"say {n % 3}{n % 4}:", "answer": n % 2} for n in range(10)])
    return {
        "output_dir": str(folder / "run"),
        "model": TINY,
        "data": {"train": rows, "eval": rows},
        "reward_funcs": [count_ones],
        "num_generations": 4,
        "max_completion_length": 4,
        "token_budget": 64,
        "max_steps": 3,
        "learning_rate": 1e-2,
        "lr_scheduler_type": "constant",
        **keys,
    }


def task_of(config):
    settings = load_config(config)
    return TASKS[settings.task](settings, None)
