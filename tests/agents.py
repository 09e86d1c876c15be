"""Small agents: templates with tools, tools and environments, and a way to put words in a model's mouth."""

import json
import random
import re
import string
from pathlib import Path

import numpy as np

import jaxprefix as jp
from jaxprefix.data import Tokenizer
from jaxprefix.kernels.filters import Filters
from jaxprefix.sampling import Turn
from jaxprefix.sampling.turns import TurnCache
from tests.runs import step_of, task_of
from tests.tiny import tiny_model

# The turns and calls of Qwen and Granite: a newline follows the token that closes a turn.
TAGGED = (
    "{% if tools %}[s]{{ tools | map(attribute='function.name') | join(',') }}<end>\n{% endif %}"
    "{% for m in messages %}[{{ m.role[0] }}]{{ m.content }}{% for call in m.tool_calls or [] %}"
    "<tool_call>\n{{ call.function | tojson }}\n</tool_call>{% endfor %}<end>\n{% endfor %}"
    "{{ '[a]' if add_generation_prompt }}"
)
# As Llama 3 does, this trims each turn, writes a call as bare JSON and quotes a result.
BARE = (
    "{% if tools %}[s]{{ tools | map(attribute='function.name') | join(',') }}<end>{% endif %}"
    "{% for m in messages %}[{{ m.role[0] }}]{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}"
    '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'
    "{% elif m.role == 'tool' %}{{ m.content | tojson }}{% else %}{{ m.content | trim }}{% endif %}<end>{% endfor %}"
    "{{ '[a]' if add_generation_prompt }}"
)
# As Qwen3 does, this drops the reasoning of earlier turns.
FORGETFUL = (
    "{% for m in messages %}[{{ m.role[0] }}]{{ m.content if loop.last else m.content.split('</think>')[-1] }}<end>\n"
    "{% endfor %}{{ '[a]' if add_generation_prompt }}"
)


def agent_tokenizer(template=TAGGED):
    """A token for each character, and `hello`, which a model can also spell letter by letter."""
    backend = Tokenizer.of_characters([string.printable]).backend
    backend.add_tokens(["hello"])
    backend.chat_template = template
    return Tokenizer(backend, {"eos_token_id": 0})


def save_agent(folder, template=TAGGED, **config):
    tokenizer = agent_tokenizer(template)
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 1024}
    jp.save_pretrained(tiny_model(**sizes, eos_token_id=0, bos_token_id=None, **config), folder)
    tokenizer.save(folder)
    return str(folder)


def agent_config(source, **keys):
    """All tests that keep these sizes share their compiled programs."""
    sizes = {"per_device_train_batch_size": 8, "per_device_eval_batch_size": 8, "num_generations": 4}
    limits = {"max_completion_length": 200, "token_budget": 256, "max_steps": 2, "log_completions": True}
    return {"output_dir": "unused", "model": {"source": source}, **sizes, **limits, **keys}


def first_step(config):
    """The gradient and the report of a run's first step, and its model."""
    task = task_of(config)
    model = task.initial_model()
    return *step_of(task, model, 0), model


def documented():
    """What the examples in docs/agents.md define."""
    page = (Path(__file__).parents[1] / "docs/agents.md").read_text("utf-8")
    names = {"__name__": "agent"}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    return names


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def script(monkeypatch, reply, tokenizer=None):
    """Make every model draw `reply(row, turn)` and its end token, letter by letter unless a `tokenizer` is given."""
    letters = agent_tokenizer().backend.convert_tokens_to_ids

    def generate(cache, starts, limits, *_):
        outputs = []
        for start, limit in zip(starts, limits, strict=True):
            turn = 0
            earlier = start
            while earlier.parent is not None:
                turn += 1
                earlier = cache._turns[earlier.parent].start
            text = reply(start.row, turn)
            ids = tokenizer.encode(text, "script") if tokenizer else [*letters(list(text)), 0]
            outputs.append(ids[:limit])
        cache.follow(starts, outputs, 1.0, Filters())
        tokens, logprobs = np.zeros((2, len(starts), max(limits)))
        for row, stored in enumerate(cache._turns[-len(starts) :]):
            tokens[row, : len(outputs[row])] = outputs[row]
            logprobs[row, : len(outputs[row])] = stored.records["logprobs"][len(stored.start.prompt) :, -1]
        return Turn(tokens.astype(int), np.array([len(ids) for ids in outputs]), logprobs, 0 * logprobs)

    monkeypatch.setattr(TurnCache, "generate", generate)


def add(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a + b


class Walk:
    """A game that any text can play. Its answers and rewards depend on the seed and on all that was said."""

    def reset(self, seed):
        self.random = random.Random(seed)
        self.position = self.random.randrange(100)
        return f"at {self.position}", {}

    def step(self, action):
        self.position = (self.position + sum(action.encode()) + self.random.randrange(7)) % 100
        return f"at {self.position}", self.position / 100, self.position % 5 == 0, False, {}
