"""Under any chat template, a chat is learned as it is written or is refused, and a clean chat is never refused."""

import importlib.util
import random
from pathlib import Path

import pytest

from tests.data.random_chats import byte_tokenizer, check_rule
from tests.marks import long

TOOLS = "{% if tools %}<|tools|>{{ tools | tojson }}<end>{% endif %}"
CALLS = "{% for c in m.tool_calls or [] %}<|call|>{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
THOUGHT = "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
ASK = "{{ '<|turn|>assistant\n' if add_generation_prompt }}"
BODY = THOUGHT + "{{ m.content }}" + CALLS + "<end>"
FULL = TOOLS + "{% for m in messages %}<|turn|>{{ m.role + '\n' }}" + BODY + "{% endfor %}" + ASK
MARKED = "{% if m.role == 'assistant' %}{% generation %}@{% endgeneration %}{% else %}@{% endif %}".replace("@", BODY)
FORGETFUL = "{% if loop.last %}" + THOUGHT + "{{ m.content }}{% else %}{{ m.content.split('</think>')[-1] }}{% endif %}"

# These write every chat.
COMPLETE = {
    "plain": FULL,
    "marks what is generated": FULL.replace(BODY, MARKED),
    "drops earlier reasoning": FULL.replace(THOUGHT + "{{ m.content }}", FORGETFUL),
    "trims and quotes": FULL.replace("{{ m.content }}", "{{ m.content | trim | tojson(ensure_ascii=True) }}"),
    "takes only strings": FULL.replace("{{ m.content }}", "{{ m.content if m.content is string }}"),
    "prints arguments": FULL.replace("arguments | tojson", "arguments"),
    "opens the reasoning": FULL.replace("assistant\n' if", "assistant\n<think>\n' if"),
    "drops the system message after a reply": FULL.replace(
        "in messages", "in messages if m.role != 'system' or add_generation_prompt"
    ),
}
# Each of these leaves something out of some chats.
LOSSY = {
    "skips a role": FULL.replace("in messages", "in messages if m.role != 'system'"),
    "skips tool results": FULL.replace("in messages", "in messages if m.role != 'tool'"),
    "never reads reasoning": FULL.replace(THOUGHT, ""),
    "cuts inline reasoning": FULL.replace("m.content", "m.content.split('</think>')[-1]"),
    "writes one call": FULL.replace("m.tool_calls or []", "(m.tool_calls or [])[:1]"),
    "has no tools": FULL.replace(TOOLS, "{# tools #}"),
    "leaves reasoning unmarked": FULL.replace(BODY, THOUGHT + MARKED.replace(THOUGHT, "")),
}


def count_accepted(template, count, seed=0):
    tokenizer = byte_tokenizer(template)
    draws = random.Random(seed)
    return sum(check_rule(tokenizer, draws) for _ in range(count))


@pytest.mark.parametrize("name", COMPLETE)
def test_a_template_that_writes_everything_refuses_no_chat(name):
    assert count_accepted(COMPLETE[name], 25) == 25


@pytest.mark.parametrize("name", LOSSY)
def test_a_template_that_loses_something_refuses_just_those_chats(name):
    assert 0 < count_accepted(LOSSY[name], 25) < 25


def trl_templates():
    """The text of each template that TRL ships, by name, but for those that read only images and parts."""
    spec = importlib.util.find_spec("trl")  # Importing TRL would import torch, which takes seconds.
    if spec is None:
        pytest.skip("TRL is not installed")
    files = sorted(Path(spec.origin).with_name("chat_templates").glob("*.jinja"))
    for_images = ("idefics", "llava", "smolvlm")
    return {file.stem: file.read_text() for file in files if not file.stem.startswith(for_images)}


@pytest.mark.parametrize("count", [2, long(40)])
def test_the_rule_holds_under_each_of_trls_templates(count):
    templates = trl_templates()
    accepted = 0
    for seed, (name, template) in enumerate(templates.items()):
        try:
            accepted += count_accepted(template, count, seed)
        except AssertionError as error:
            error.add_note(f"The template is {name}.")
            raise
    assert accepted > count * len(templates) / 2
