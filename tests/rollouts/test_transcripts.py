"""The ids of a conversation: sampled ones are kept, and the rest are the template's."""

import random
from pathlib import Path

import pytest

import jaxprefix as jp
from jaxprefix.data import Tokenizer
from jaxprefix.language.completer import Completer, Completion
from jaxprefix.rollouts.replies import ReplyParser
from jaxprefix.rollouts.tools import schemas_of
from jaxprefix.rollouts.transcripts import Scribe
from tests.agents import BARE, FORGETFUL, TAGGED, add, agent_tokenizer, call
from tests.marks import long
from tests.runs import chat
from tests.tiny import tiny_model

OPTIONS = {"tools": schemas_of([add])}
QUESTION = chat("1+2?")
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1, "b": 2}}}
RESULT = {"role": "tool", "name": "add", "content": "3"}
SPECIAL = ["<|im_end|>", "<|im_start|>", "<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>"]


def letters(tokenizer, text, end=(0,)):
    return [*tokenizer.backend.convert_tokens_to_ids(list(text)), *end]


def after(scribe, transcript, ids, content):
    return scribe.extend(transcript, ids, {"role": "assistant", "content": content}, chat("and?"))


@pytest.mark.parametrize(("template", "text"), [(TAGGED, "hello"), (BARE, " hello ")])
@pytest.mark.parametrize("end", [(0,), ()])
def test_sampled_ids_are_never_encoded_again(template, text, end):
    """M1. A turn that the limit has cut is closed by the template's own token."""
    tokenizer = agent_tokenizer(template)
    scribe = Scribe(tokenizer, None)
    first = scribe.begin(QUESTION, "row", {})
    sampled = letters(tokenizer, text, end)
    assert len(tokenizer.encode(text, "row")) < len(text)
    second = after(scribe, first, sampled, text)
    rest = "\n[u]and?<end>\n[a]" if template == TAGGED else "[u]and?<end>[a]"
    assert second.ids == first.ids + letters(tokenizer, text) + tokenizer.encode(rest, "row")
    assert not second.is_rewritten


def test_a_rewritten_history_is_the_templates_and_keeps_the_ids_before_the_change():
    """M2."""
    tokenizer = agent_tokenizer(FORGETFUL)
    scribe = Scribe(tokenizer, None)
    second = after(scribe, scribe.begin(QUESTION, "row", {}), letters(tokenizer, "hello"), "hello")
    third = after(scribe, second, letters(tokenizer, "<think>hm</think>3"), "<think>hm</think>3")
    assert (second.is_rewritten, third.is_rewritten) == (False, True)
    assert third.ids == second.ids + tokenizer.encode("3<end>\n[u]and?<end>\n[a]", "row")


@pytest.mark.parametrize("seed", range(8))
def test_the_ids_read_as_the_template_renders_what_context_chooses(seed):
    draw = random.Random(seed)
    tokenizer = agent_tokenizer(draw.choice([TAGGED, FORGETFUL]))
    kept = draw.choice([1, 3, 99])

    def context(messages):
        return messages[:1] + messages[1:][-kept:]

    scribe = Scribe(tokenizer, context)
    transcript = scribe.begin(QUESTION, "row", {})
    for _ in range(6):
        text = "".join(draw.choices(["hello", " ", "</think>", "\n", "a"], k=draw.randrange(4)))
        transcript = after(
            scribe, transcript, letters(tokenizer, text, draw.choice([(0,), ()]) if text else (0,)), text
        )
        wanted = tokenizer.backend.apply_chat_template(
            context(transcript.messages), tokenize=False, add_generation_prompt=True
        )
        assert tokenizer.decode(transcript.ids, special=True) == wanted


@pytest.mark.parametrize("context", [lambda messages: messages[9], lambda messages: None])
def test_a_faulty_context_is_named(context):
    with pytest.raises(jp.InputError, match=r"row: context (raised IndexError|must return a list)"):
        Scribe(agent_tokenizer(), context).begin(QUESTION, "row", {})


def test_sampling_stops_at_the_token_that_closes_a_call_in_the_template():
    """M5. The model's own end token is another."""
    backend = agent_tokenizer(TAGGED.replace("<end>", "<close>")).backend
    backend.add_special_tokens({"additional_special_tokens": ["<close>"]})
    tokenizer = Tokenizer(backend, {"eos_token_id": 0})
    stops = Completer(tiny_model().module.arch, tokenizer, 8).stops
    assert stops.ends(tokenizer.encode(call("add") + "<close>", "row"))


def published(name):
    """A template that TRL ships, on a tokenizer of characters that has its special tokens."""
    source = (Path(pytest.importorskip("trl").__file__).parent / "chat_templates" / f"{name}.jinja").read_text()
    backend = agent_tokenizer(source).backend
    backend.add_special_tokens({"additional_special_tokens": SPECIAL, "bos_token": "<|begin_of_text|>"})
    return Tokenizer(backend, {"eos_token_id": 0})


@pytest.mark.parametrize(
    "name",
    [
        TAGGED,
        BARE,
        *("qwen2_5", "qwen3", "qwen3_instruct_2507", "qwen3_coder", "qwen3_5_think", "llama3_1", "llama3_2"),
        long("ibm-granite/granite-4.0-350m"),
    ],
    ids=lambda name: {TAGGED: "tagged", BARE: "bare"}.get(name, name),
)
def test_a_call_is_read_back_and_its_result_joins_as_the_template_has_it(name):
    """M3: nothing is lost between a turn's end token and the result, such as a newline."""
    load = agent_tokenizer if "{" in name else Tokenizer.load if "/" in name else published
    tokenizer = load(name)
    scribe = Scribe(tokenizer, None)
    parse = ReplyParser(tokenizer, OPTIONS)
    reply = {"role": "assistant", "content": "", "tool_calls": [CALL]}
    if name in ("qwen3", "qwen3_5_think"):
        reply["reasoning_content"] = "I add."

    def render(messages, **options):
        return tokenizer.backend.apply_chat_template(messages, tokenize=False, **OPTIONS, **options)

    transcript = scribe.begin(QUESTION, "row", OPTIONS)
    for _ in range(2):
        written = render([*transcript.messages, reply]).removeprefix(transcript.text).rstrip("\n")
        sampled = tokenizer.encode(written, "row")
        assert parse(Completion(sampled, written, False, 0), transcript.text) == reply
        earlier = transcript
        transcript = scribe.extend(earlier, sampled, reply, [RESULT])
        assert transcript.ids[: len(earlier.ids) + len(sampled)] == earlier.ids + sampled
    whole = render(transcript.messages, add_generation_prompt=True)
    assert transcript.ids == tokenizer.backend.encode(whole, add_special_tokens=False)


def test_calls_that_the_template_cannot_write_stay_plain_content():
    tokenizer = agent_tokenizer(BARE)
    parse = ReplyParser(tokenizer, OPTIONS)
    bare = '{"name": "add", "parameters": {"a": 1, "b": 2}}'
    assert parse(Completion(letters(tokenizer, bare), bare, False, 0), "")["tool_calls"] == [CALL]
    with_words = f"I add. {bare}"
    reply = parse(Completion(letters(tokenizer, with_words), with_words, False, 0), "")
    assert reply == {"role": "assistant", "content": with_words}


@pytest.mark.parametrize("name", ["qwen3", "llama3_2"])
def test_replies_are_read_as_trl_reads_them(name):
    utilities = pytest.importorskip("trl.chat_template_utils")
    ours = published(name)
    theirs = published(name)
    utilities.add_response_schema(theirs.backend)
    end = ours.closers.answer
    bare = '{"name": "add", "parameters": {"a": "1", "b": 2}}'
    texts = ["3", call("add", a="1", b=2), f"So:\n{call('add')}\n{call('x')}", call("add")[:-5], bare, bare[:-1]]
    texts += ['<tool_call>{"name": "add"}</tool_call>', "<tool_call>[]</tool_call>", f"<think>a</think>{call('add')}"]
    prompt = Scribe(ours, None).begin(QUESTION, "row", OPTIONS)
    for text in texts:
        ids = ours.encode(text + end, "row")
        wanted = utilities.parse_response(theirs.backend, ids, prompt.ids, [add])
        for tokenizer in (ours, theirs):  # The second has a `response_template` of its own.
            got = ReplyParser(tokenizer, OPTIONS)(Completion(ids, text, False, 0), prompt.text)
            assert got.get("tool_calls") == wanted.get("tool_calls"), text
            assert got["content"].strip() == wanted["content"].strip(), text
