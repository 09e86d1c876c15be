"""Small training runs."""

import json
import string

import jaxprefix as jp
from jaxprefix.data import Tokenizer
from jaxprefix.training.config import load_config
from tests.tiny import tiny_model

TINY = {"family": "llama", "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}

TEMPLATE = (
    "{% for m in messages %}[{{ m.role[0] }}]{{ m.content }}<end>{% endfor %}{{ '[a]' if add_generation_prompt }}"
)


def chat(*turns):
    """Messages from texts, the user and the assistant taking turns."""
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(turns)]


def chat_tokenizer(template=TEMPLATE):
    tokenizer = Tokenizer.of_characters([string.printable])
    tokenizer.backend.chat_template = template
    return tokenizer


def save_chat_model(folder, **config):
    model = tiny_model(vocab_size=len(chat_tokenizer()), eos_token_id=0, bos_token_id=None, **config)
    jp.save_pretrained(model, folder)
    chat_tokenizer().save(folder)
    return str(folder)


def config_for(task, source, rows, **keys):
    """A config whose one batch is all of `rows`, in order."""
    batch = {"per_device_train_batch_size": len(rows), "shuffle_dataset": False, "token_budget": 256}
    return {
        "task": task,
        "output_dir": "unused",
        "model": {"source": source},
        "data": {"train": rows, "eval": rows},
        **batch,
        **keys,
    }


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
    return settings.code("task")(settings, None)


def step_of(task, model, step, **state):
    """The gradient and the report of one step, from the first state with these changes."""
    grads, _, report = task.step(model, task.initial_state() | state, step)
    return grads, report


def evaluation_of(task, model):
    return task.evaluate(model, task.initial_state(), 0, lambda *_: None)


def snapshot(folder):
    """Every entry below `folder`, with a file's bytes."""
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}
