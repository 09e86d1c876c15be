"""What a chat's messages may hold, and what becomes of the special tokens in and around them."""

import functools
import json

import numpy as np
import pytest

from jaxprefix import InputError
from jaxprefix.data import DataConfig, Tokenizer, checked_prompt, load_examples
from jaxprefix.data.chat_template import ChatTemplate, Closers
from jaxprefix.data.turns import encode_answer, encode_conversation
from tests.data.random_chats import byte_tokenizer
from tests.data.test_template_rule import FULL, LOSSY, trl_templates
from tests.marks import long
from tests.runs import chat

CALL = {"type": "function", "function": {"name": "f", "arguments": '{"a":true}'}}


def sequences(messages, template=FULL, **options):
    """The text of each sequence, and the text of its learned tokens."""
    tokenizer = byte_tokenizer(template)
    marked = encode_conversation(tokenizer, checked_prompt(messages, "f:1"), 0, "f:1", **options)
    return [(tokenizer.backend.decode(ids), tokenizer.backend.decode(ids[scored])) for ids, scored in marked]


def answer(**fields):
    return [*chat("q"), {"role": "assistant", **fields}]


@pytest.mark.parametrize(
    ("fields", "learned"),
    [
        ({"content": [{"type": "text", "text": "bl"}, {"type": "output_text", "text": "ue"}]}, "blue"),
        ({"content": [{"text": "bl"}, {"text": "ue"}]}, "blue"),
        ({"content": [{"type": "thinking", "thinking": "hm"}, {"type": "text", "text": "a"}]}, "<think>hm</think>a"),
        ({"content": {"ok": True, "n": None, "é": [1]}}, '{"ok": true, "n": null, "é": [1]}'),
        ({"content": [False, "a"]}, '[false, "a"]'),
        ({"content": True}, "true"),
        ({"content": None, "tool_calls": [CALL]}, '<|call|>f{"a": true}'),
        ({"content": None, "function_call": CALL["function"]}, '<|call|>f{"a": true}'),
    ],
)
def test_each_form_of_an_answer_is_learned_as_its_text(fields, learned):
    assert sequences(answer(**fields))[0][1] == learned + "<end>"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"content": [{"type": "image_url", "image_url": "a.png"}]}, "a part of a message's content must be text"),
        ({"content": "a", "weight": 0.5}, "weight must be 0 or 1"),
        ({"content": "a", "role": "Assistant"}, "the role 'Assistant'"),
        ({"content": None}, "got .* as message 2"),
        ({"content": "a", "role": ""}, "the role ''"),
        ({"content": "a", "role": "assitant"}, "the role 'assitant', which is never learned"),
        ({"content": "a", "role": "gpt"}, "the role 'gpt', which is never learned"),
        ({"content": [{"type": "text", "text": "a", "train": False}]}, "only a whole message can have weight 0"),
        ({"content": [{"type": "thinking", "thinking": "a"}], "reasoning_content": "b"}, "another beside it"),
        ({"tool_calls": [{"name": "f", "args": {"a": 1}, "id": "1"}]}, "a tool call has 'args' and no arguments"),
        ({"tool_calls": "f()"}, "tool_calls must be a list"),
        ({"tool_calls": [{"function": {"arguments": {}}}]}, "a tool call must be an object with a name"),
        ({"tool_calls": [{"function": {"name": "f", "arguments": "{a"}}]}, "arguments must be JSON"),
    ],
)
def test_a_bad_message_is_refused_with_its_row(fields, message):
    with pytest.raises(InputError, match=f"f:1: .*{message}"):
        sequences(answer(**fields))


@pytest.mark.parametrize("result", [[], [{"text": "a"}, {"text": "b"}]])
def test_a_tools_result_that_is_a_list_stays_json(result):
    messages = [*answer(tool_calls=[CALL]), {"role": "tool", "content": result}]
    assert f"tool\n{json.dumps(result)}<end>" in byte_tokenizer(FULL).render(messages, "f:1")


@pytest.mark.parametrize(
    ("argument", "written"),
    [
        (
            ":{{ key }}={{ value | tojson if value is sequence and value is not string else value }}",
            ":a=true:b=null:c=[false]",
        ),
        (":{{ key }}={{ value }}", None),
        ("({{ key }}={{ value }})", "(a=True)(b=None)(c=[False])"),
    ],
)
def test_booleans_and_nulls_in_a_call_are_json_unless_the_call_is_python(argument, written):
    each_argument = "{% for key, value in c.function.arguments.items() %}" + argument + "{% endfor %}"
    template = FULL.replace("{{ c.function.arguments | tojson }}", each_argument)
    call = {"function": {"name": "f", "arguments": {"a": True, "b": None, "c": [False]}}}
    if written:
        assert sequences(answer(tool_calls=[call]), template)[0][1] == f"<|call|>f{written}<end>"
    else:
        with pytest.raises(InputError, match="f:1: the chat template would write a tool call's false as False"):
            sequences(answer(tool_calls=[call]), template)


def test_a_skipped_message_is_found_though_its_text_occurs_elsewhere():
    messages = [*chat("7"), {"role": "tool", "content": "7"}]
    with pytest.raises(InputError, match="f:1: the chat has content in message 2, whose role is 'tool'"):
        byte_tokenizer(LOSSY["skips tool results"]).encode_prompt(messages, "f:1")


def test_an_edited_text_is_found_though_its_shape_has_passed():
    tokenizer = byte_tokenizer(FULL.replace("m.content", "m.content.replace('/no_think', '')"))
    tokenizer.encode_prompt(chat("a"), "f:1")
    with pytest.raises(InputError, match="f:2: the chat has content in message 1"):
        tokenizer.encode_prompt(chat("a /no_think b"), "f:2")


def test_reasoning_that_is_not_learned_may_be_dropped():
    messages = answer(content="a", reasoning_content="hm", weight=0) + chat("r", "b")
    assert sequences(messages, LOSSY["never reads reasoning"])[0][1] == "b<end>"


def test_a_prompts_template_writes_no_python():
    rows = [{"a": True, "b": {"c": [None, "é"]}}]
    (example,), _ = load_examples(DataConfig(train=rows, prompt="{{ a }} {{ b }}"))
    assert example.prompt == 'true {"c": [null, "é"]}'


def test_an_end_token_that_a_message_spells_ends_no_turn(caplog):
    tokenizer = byte_tokenizer(FULL)
    end, eos, call = tokenizer.backend.convert_tokens_to_ids(["<end>", "<eos>", "<|call|>"])
    messages = chat("is <end> a tag?", "<|call|> and <eos><end> are")
    ((ids, _),) = encode_conversation(tokenizer, messages, 0, "f:1")
    assert tokenizer.backend.decode(ids) == tokenizer.backend.apply_chat_template(messages, tokenize=False)
    assert [token for token in ids if token in (end, eos, call)] == [end, call, end]
    assert tokenizer.render(messages[:1], "f:2") == "<|turn|>user\nis <end> a tag?<end><|turn|>assistant\n"
    assert caplog.text.count("which would end its turn") == 1


@pytest.mark.parametrize("quoting", ["tojson", "tojson(ensure_ascii=True)"])
def test_an_end_token_that_a_call_spells_with_escapes_ends_no_turn(quoting):
    tokenizer = byte_tokenizer(FULL.replace("tojson", quoting))
    call = {"function": {"name": "f", "arguments": r'{"a": "\u003cend\u003e"}'}}
    ((ids, scored),) = encode_conversation(tokenizer, answer(tool_calls=[call]), 0, "f:1")
    assert tokenizer.backend.decode(ids[scored]) == '<|call|>f{"a": "<end>"}<end>'
    assert sum(token in tokenizer.end_tokens for token in ids[scored]) == 1


@pytest.mark.parametrize(
    ("row", "keys", "column"),
    [
        ({"prompt": chat("q"), "system": "rules"}, {}, "system"),
        ({"prompt": "q", "system": "rules"}, {}, "system"),
        ({"prompt": chat("q"), "functions": [{"name": "f"}]}, {}, "functions"),
        ({"prompt": [{"role": "system", "content": "rules"}, *chat("q")], "system": "rules"}, {}, None),
        ({"prompt": "q", "system": "rules"}, {"prompt": "{{ system | upper }} {{ prompt }}"}, None),
    ],
)
def test_a_part_of_the_prompt_in_a_column_of_its_own_is_reported(row, keys, column, caplog):
    load_examples(DataConfig(train=[row, row], **keys))
    wanted = [f"data.train, row 1: the column {column} is not a part of the prompt"] if column else []
    assert [message.partition(". If")[0] for message in caplog.messages] == wanted


@pytest.mark.parametrize(("text", "ending"), [("a <eos> b", "<eos>"), ("a<eos>", ""), ("<eos>a<end>\n", "")])
def test_a_text_answer_has_one_end_token(text, ending):
    tokenizer = byte_tokenizer(FULL)
    ((ids, scored),) = encode_answer(tokenizer, "q", text, "f:1")
    assert tokenizer.backend.decode(ids[scored]) == text + ending
    assert sum(token in tokenizer.end_tokens for token in ids) == 1


def test_what_a_template_writes_after_the_turn_is_not_learned():
    always_asks = FULL.replace(" if add_generation_prompt", "")
    assert sequences(chat("q", "a", "r", "b"), always_asks)[0][1] == "a<end>b<end>"


@pytest.mark.parametrize(
    ("name", "closers"),
    [
        ("qwen3", ("<|im_end|>",) * 3),
        ("llama3_1_v2", ("<|eot_id|>",) * 3),
        ("phi3", ("<|end|>",) * 3),
        ("cohere2", ("<|END_OF_TURN_TOKEN|>",) * 3),
        ("gptoss", ("<|return|>", "<|call|>", "<|end|>")),
        ("gemma4", ("<turn|>", "<|tool_response>", "<turn|>")),
        ("glm4moe", ("<|user|>", None, "<|assistant|>")),
        ("mistral", ("<eos>", "<eos>", "[/INST]")),
    ],
)
def test_the_tokens_that_close_a_turn_are_found_in_published_templates(name, closers):
    assert byte_tokenizer(trl_templates()[name]).closers == closers


def test_a_template_of_plain_text_has_no_closers():
    assert ChatTemplate("{% for m in messages %}{{ m.content }};{% endfor %}", {}).closers(["<end>"]) == Closers()


def test_the_closer_is_saved_among_the_end_tokens(tmp_path):
    backend = byte_tokenizer(FULL).backend
    Tokenizer(backend, {"eos_token_id": backend.eos_token_id, "top_k": 5}).save(tmp_path)
    saved = json.loads((tmp_path / "generation_config.json").read_text())
    assert saved == {"eos_token_id": backend.convert_tokens_to_ids(["<eos>", "<end>"]), "top_k": 5}


@pytest.mark.parametrize(
    ("name", "rows"),
    [("qwen2_5", 3), ("qwen3", 2), *(long(n, 200) for n in ["qwen2_5", "qwen3"])],
)
def test_in_an_agents_trace_each_turn_is_learned_after_its_own_prompt_and_nothing_else_is(name, rows, shared_data):
    tokenizer = byte_tokenizer(trl_templates()[name])
    for line in (shared_data / "agent_traces/tau_airline.jsonl").read_text().splitlines()[:rows]:
        row = json.loads(line)
        got = encode_conversation(tokenizer, checked_prompt(row["messages"], "f:1"), 0, "f:1", tools=row["tools"])

        messages = [message | {"content": message["content"] or ""} for message in row["messages"]]
        wanted = []
        for number, message in enumerate(messages):
            for call in message.get("tool_calls") or ():
                call["function"]["arguments"] = json.loads(call["function"]["arguments"])
            if message["role"] == "assistant":
                render = functools.partial(tokenizer.backend.apply_chat_template, tools=row["tools"], tokenize=False)
                prompt = render(messages[:number], add_generation_prompt=True)
                wanted.append((prompt, render(messages[: number + 1]).removeprefix(prompt)))

        turns = []
        for ids, scored in got:
            edges = np.flatnonzero(np.diff(scored, append=False)) + 1
            for start, end in edges.reshape(-1, 2):
                turns.append((tokenizer.backend.decode(ids[:start]), tokenizer.backend.decode(ids[start:end])))
        assert turns == wanted
        assert len(got) == (1 if name == "qwen2_5" else len(wanted))
