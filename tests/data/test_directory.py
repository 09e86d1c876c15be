"""The questions, the tools and the chat template of the `tool_use` recipe."""

import ast
import re

import pytest

import jaxprefix as jp
from jaxprefix.data import directory
from jaxprefix.data.generated import generated_rows
from jaxprefix.data.templates import ChatFormat
from jaxprefix.language.completer import Completion
from jaxprefix.plugins import Finder
from jaxprefix.rollouts.replies import ReplyParser
from jaxprefix.rollouts.tools import run_calls, schemas_of
from jaxprefix.training.config import load_config
from tests.runs import chat_tokenizer


@pytest.fixture(scope="module")
def recipe():
    return load_config("tool_use")


@pytest.fixture(scope="module")
def tools(recipe):
    return [Finder("tools")(name) for name in recipe.tools]


def call(name, person):
    return {"type": "function", "function": {"name": name, "arguments": {"person": person}}}


def result_of(made, tools):
    results = run_calls([made], tools, None)
    assert results.failures == 0
    return results.messages[0]["content"]


def parts_of(row):
    """The person, the link and the attribute, read from the question's words."""
    question = row["prompt"][-1]["content"]
    patterns = [r"\b(?!What)[A-Z]\w+", "boss|friend", "city|job|pet"]
    return [re.search(pattern, question).group() for pattern in patterns]


def test_two_dependent_calls_answer_each_question_and_one_call_does_not(recipe, tools):
    rows = generated_rows(recipe.data.eval)
    lucky = 0
    for row in rows:
        person, link, attribute = parts_of(row)
        first = call(link, person)
        second = call(attribute, ast.literal_eval(result_of(first, tools))["person"])
        assert row["calls"] == [first["function"], second["function"]]
        assert row["answer"] == result_of(second, tools)
        lucky += row["answer"] == result_of(call(attribute, person), tools)
    assert lucky / len(rows) < 0.15


def test_no_person_of_the_evaluation_is_in_a_training_prompt_or_a_result(recipe):
    training = set(re.findall(r"\w+", str(generated_rows(recipe.data.train))))
    held_out = {made["arguments"]["person"] for row in generated_rows(recipe.data.eval) for made in row["calls"]}
    assert len(held_out) == 16
    assert not held_out & training


def test_partial_credit_is_for_the_right_calls_in_the_right_order():
    first = call("boss", "Amy")
    second = call("pet", "Tom")
    episodes = [[], [second, first], [first], [first, first], [first, second]]
    completions = [[{"role": "assistant", "tool_calls": [made]} for made in calls] for calls in episodes]
    needed = [[first["function"], second["function"]]] * len(episodes)
    assert directory.right_calls(completions, needed) == [0, 0, 0.5, 0.5, 1]


def test_a_call_that_the_bundled_template_writes_is_read_back(recipe, tools):
    tokenizer = chat_tokenizer()
    tokenizer.backend.add_tokens(["<|im_end|>"], special_tokens=True)
    tokenizer = ChatFormat.read(recipe.chat_template_path, "<|im_end|>").applied_to(tokenizer)
    options = {"tools": schemas_of(tools)}
    question, reply, *_ = generated_rows(recipe.data.train)[0]["prompt"]

    prompt = tokenizer.apply_template([question], "", add_generation_prompt=True, **options)
    assert "\ncity(person): Look up a person's city.\n" in prompt
    text = tokenizer.apply_template([question, reply], "", **options).removeprefix(prompt).removesuffix("\n")
    completion = Completion(tokenizer.encode(text, ""), text, False, 0.0)
    assert ReplyParser(tokenizer, options)(completion, prompt) == reply


def test_an_unknown_bundled_template_is_refused():
    with pytest.raises(jp.InputError, match=r"no template bundled:tools\. Choose one of: bundled:brief_tools"):
        ChatFormat.read("bundled:tools")
