import json

import numpy as np
import pytest

from jaxprefix import InputError
from jaxprefix.data import DataConfig, load_examples
from jaxprefix.data.shapes import DEMONSTRATION_COLUMNS, PREFERENCE_COLUMNS, as_demonstration, as_preference
from jaxprefix.data.turns import encode_answer, encode_conversation
from tests.runs import TEMPLATE, chat, chat_tokenizer

WITH_TOOLS = TEMPLATE.replace(
    "<end>",
    "{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}<end>",
)


def learned(messages, template=TEMPLATE):
    """Each sequence's text, with a dot for each token that is not learned and $ for the end token."""
    tokenizer = chat_tokenizer(template)
    return [
        "".join((tokenizer.decode([token]) or "$") if scored else "." for token, scored in zip(*sequence, strict=True))
        for sequence in encode_conversation(tokenizer, messages, 0, "f:1")
    ]


def test_only_the_assistants_turns_are_learned_though_the_template_marks_none():
    assert learned(chat("hi", "hi", "x", "ok", "bye")) == [".........hi$........ok$"]


def test_the_assistant_may_speak_first_and_twice():
    assert learned(chat("", "a")[1:] * 2) == ["...a$...a$"]


def test_a_templates_own_marks_are_followed():
    marked = TEMPLATE.replace("{{ m.content }}", "{% generation %}{{ m.content }}{% endgeneration %}")
    assert learned(chat("hi", "yo", "x", "ok"), marked) == [".........yo.........ok."]


def test_a_turn_that_the_template_later_rewrites_is_learned_as_it_was_said():
    forgetful = TEMPLATE.replace("{{ m.content }}", "{{ m.content if loop.last else m.content.split('|')[-1] }}")
    assert learned(chat("q", "hm|a", "q", "oh|b"), forgetful) == ["........hm|a$", "..................oh|b$"]


def test_tool_calls_are_learned_and_their_results_are_not(shared_data):
    config = DataConfig(train=str(shared_data / "chat/coffee_tool_calls.jsonl"))
    examples, _ = load_examples(config, optional=DEMONSTRATION_COLUMNS, reshape=as_demonstration)
    (text,) = learned(examples[0].prompt, WITH_TOOLS)
    assert '...get_menu_items{"query": "Mocha"}$...' in text
    assert 'menu_items":[' not in text
    with pytest.raises(InputError, match=r"f:1: the chat has tool calls.*chat_template_path"):
        learned(examples[0].prompt)


def pairs(source):
    examples, _ = load_examples(DataConfig(train=source), optional=PREFERENCE_COLUMNS, reshape=as_preference)
    return [(example.prompt, example.columns["chosen"], example.columns["rejected"]) for example in examples]


def test_every_published_preference_shape_gives_the_same_tokens(shared_data):
    tokenizer = chat_tokenizer()

    def tokens(name):
        rows = pairs(str(shared_data / f"preference/{name}.jsonl"))
        answered = [(prompt, answer) for prompt, *answers in rows for answer in answers]
        return [np.stack(encode_answer(tokenizer, *pair, name)[0]).tolist() for pair in answered]

    wanted = tokens("llmbar_conversational")
    assert tokens("llmbar_implicit_prompt") == tokens("llmbar_openai") == wanted
    assert len(wanted) == len(tokens("llmbar_standard")) == 176
    assert len(tokens("coffee_multiturn")) == 56


def test_an_implicit_text_prompt_ends_at_a_word():
    assert pairs([{"chosen": "The sky is blue.", "rejected": "The sky is black."}]) == [
        ("The sky is", " blue.", " black.")
    ]


def test_json_parquet_lists_and_datasets_give_the_same_examples(tmp_path):
    import pyarrow.parquet

    call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f", "arguments": {"a": 1}}}]}
    other = call | {"tool_calls": [{"function": {"name": "g", "arguments": {"b": 2}}}]}
    rows = [{"messages": chat("a", "b")}, {"messages": [*chat("c"), call, other]}]
    (tmp_path / "rows.json").write_text(json.dumps(rows, indent=2))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "rows.parquet")

    def prompts(source):
        examples, _ = load_examples(DataConfig(train=source), optional=DEMONSTRATION_COLUMNS, reshape=as_demonstration)
        return [example.prompt for example in examples]

    assert prompts(tmp_path / "rows.json") == prompts(tmp_path / "rows.parquet") == prompts(rows)
    assert prompts(pytest.importorskip("datasets").Dataset.from_list(rows)) == prompts(rows)
