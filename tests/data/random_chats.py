"""Random chats, and the rule that they test: all that a row holds reaches the tokens, or the row is refused.

Every text has a word of its own, such as `w17x`. What a template does with a chat is found from transformers alone.
"""

import itertools
import json
import re
from typing import NamedTuple

import jinja2
import tokenizers
import transformers

from jaxprefix import InputError
from jaxprefix.data import Tokenizer
from jaxprefix.data.prompts import checked_prompt
from jaxprefix.data.turns import encode_conversation

WORD = re.compile(r"w\d+x")
SPECIAL = re.compile(r"<\|\w+\|?>|<\w+\|>|<\uff5c[^<>]+\uff5c>|<\w+_of_turn>|\[/?INST\]|</?assistant>|<end>")
PYTHON_LITERAL = re.compile("True|None")
DECORATIONS = ["", " é", " e\u0301 語", ' "so"', " a\nb", " c:\\n", " it's", " <b>&", " 😀", " {{ x }}", "  "]


class Turn(NamedTuple):
    """A message as a user gives it and in its plainest form, and the words that it holds."""

    given: dict
    plain: dict
    thoughts: list[str]
    content: list[str]
    calls: list[str]
    is_learned: bool = False


def byte_tokenizer(template):
    """A token for each byte, and for each special token that the template spells."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({byte: n for n, byte in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(sorted(set(SPECIAL.findall(template))))
    backend = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<bos>", eos_token="<eos>", chat_template=template
    )
    return Tokenizer(backend, {})


class ChatDrawer:
    """Draws one chat. Each feature is left out of most chats, so that every template can write some of them."""

    def __init__(self, random):
        self.random = random
        self.words = (f"w{n}x" for n in itertools.count())
        self.reasons = random.random() < 0.35
        self.tools = None
        if random.random() < 0.35:
            schema = {"type": "object", "properties": {"city": {"type": "string", "description": "A city."}}}
            function = {"name": next(self.words), "description": "Looks up.", "parameters": schema}
            self.tools = [{"type": "function", "function": function}]

    def chat(self):
        opening = self.random.choices([[], ["system"], ["developer"]], [5, 4, 1])[0]
        turns = [self.said(role) for role in opening]
        for _ in range(self.random.choice([1, 1, 2, 3, 5])):
            turns.append(self.said("user"))
            if self.tools and self.random.random() < 0.6:
                turns += self.tool_use()
            turns.append(self.answer())
        return turns

    def text(self):
        word = next(self.words)
        return word, word + self.random.choice(DECORATIONS)

    def said(self, role, **extras):
        word, text = self.text()
        content = text
        kind = self.random.random()
        if kind < 0.25:
            content = [{"type": "text", "text": text[:2]}, {"type": "text", "text": text[2:]}]
        elif kind < 0.35:
            content = {"said": word, "ok": True, "more": None}
            text = json.dumps(content)
        plain = {"role": role, "content": text, **extras}
        return Turn(plain | {"content": content}, plain, [], [word], [])

    def answer(self, **extras):
        turn = self.said("assistant", **extras)
        if extras and self.random.random() < 0.7:
            turn = Turn(turn.given | {"content": None}, turn.plain | {"content": ""}, [], [], [])
        if self.reasons and self.random.random() < 0.7:
            word, thought = self.text()
            turn.thoughts.append(word)
            key = self.random.choice(["reasoning_content", "thinking", "content"])
            value = f"<think>\n{thought}\n</think>\n\n{turn.plain['content']}" if key == "content" else thought
            turn.given[key] = turn.plain[key] = value
        flag = self.random.choices([{}, {"weight": 1}, {"weight": 0}, {"train": False}], [8, 1, 1, 1])[0]
        turn.given.update(flag)
        return turn._replace(is_learned=all(flag.values()))

    def tool_use(self):
        name = self.tools[0]["function"]["name"]
        calls = []
        values = []
        for _ in range(self.random.choice([1, 1, 2])):
            word, text = self.text()
            values.append(word)
            arguments = {"city": text, "days": [1, 2], "exact": self.random.choice([True, None])}
            function = {"name": name, "arguments": arguments}
            calls.append({"type": "function", "id": f"id{word[1:-1]:0>7}", "function": function})
        turn = self.answer(tool_calls=calls)._replace(calls=values)
        if self.random.random() < 0.5:
            turn.given["tool_calls"] = with_argument_text(turn.plain)["tool_calls"]
        return [turn, *(self.said("tool", name=name, tool_call_id=call["id"]) for call in calls)]


def with_argument_text(message):
    if "tool_calls" not in message:
        return message
    calls = []
    for call in message["tool_calls"]:
        text = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        calls.append(call | {"function": call["function"] | {"arguments": text}})
    return message | {"tool_calls": calls}


def rendered(tokenizer, messages, tools, **options):
    """What transformers makes of plain messages. Without `options`, only what is in any generation tags is kept."""
    for form in (messages, list(map(with_argument_text, messages))):
        try:
            text = tokenizer.backend.apply_chat_template(form, tools=tools, tokenize=False, **options)
        except (jinja2.TemplateError, TypeError, ValueError, AttributeError):
            continue
        if "{'city'" in text:
            continue
        if options or "endgeneration" not in tokenizer.backend.chat_template:
            return text
        encoded = tokenizer.backend.apply_chat_template(form, tools=tools, return_assistant_tokens_mask=True)
        return tokenizer.backend.decode(list(itertools.compress(encoded["input_ids"], encoded["assistant_masks"])))
    return ""


def prompt_of(tokenizer, turns, tools):
    return rendered(tokenizer, [turn.plain for turn in turns], tools, add_generation_prompt=True)


def is_clean(tokenizer, turns, tools):
    """Whether the template generates each learned turn in full, after a prompt that has all but earlier reasoning."""
    question = [{"role": "user", "content": "hi"}]
    if tools and tools[0]["function"]["name"] not in rendered(tokenizer, question, tools, add_generation_prompt=True):
        return False
    # Gemma 4's template prints a null as Python does, and puts quotes around any text that might stand for it.
    if "exact:None" in prompt_of(tokenizer, turns, tools):
        return False
    for number, turn in enumerate(turns):
        if not turn.is_learned:
            continue
        prompt = prompt_of(tokenizer, turns[:number], tools)
        generated = rendered(tokenizer, [each.plain for each in turns[: number + 1]], tools)
        history = [word for earlier in turns[:number] for word in earlier.content + earlier.calls]
        own = turn.thoughts + turn.content + turn.calls
        if not all(word in prompt for word in history) or not all(word in generated for word in own):
            return False
    return True


def check_rule(tokenizer, random):
    """Draw a chat and assert the rule for it. Return whether the chat was accepted."""
    drawer = ChatDrawer(random)
    turns = drawer.chat()
    while not any(turn.is_learned for turn in turns):
        turns = drawer.chat()
    tools = drawer.tools
    messages = checked_prompt([turn.given for turn in turns], "f:1")
    try:
        sequences = encode_conversation(tokenizer, messages, 0, "f:1", tools=tools)
    except InputError as error:
        if is_clean(tokenizer, turns, tools) or not str(error).startswith("f:1: "):
            raise AssertionError(f"This chat is refused wrongly: {messages}") from error
        return False

    def decode(ids):
        return tokenizer.decode(ids.tolist(), special=True)

    learned = "".join(decode(ids[scored]) for ids, scored in sequences)
    tool_name = tools and tools[0]["function"]["name"]
    learned_words = [word for word in WORD.findall(learned) if word != tool_name]
    wanted = [word for turn in turns if turn.is_learned for word in turn.thoughts + turn.content + turn.calls]
    assert sorted(learned_words) == sorted(wanted), (learned, messages)

    for number, turn in enumerate(turns):
        if not turn.is_learned:
            continue
        word = (turn.content + turn.calls)[0]
        (text,) = [decode(ids) for ids, scored in sequences if word in decode(ids[scored])]
        # The turn follows the very prompt that sampling would give, but for a header that opens its reasoning.
        prompt = prompt_of(tokenizer, turns[:number], tools)
        if f"{tool_name}(" not in text:  # A call may be written in Python.
            prompt = PYTHON_LITERAL.sub(lambda found: {"True": "true", "None": "null"}[found[0]], prompt)
            assert not PYTHON_LITERAL.search(text), text
        last_word = list(WORD.finditer(prompt))[-1]
        assert text.startswith(prompt[: last_word.end()]), (text, prompt)
        read = [earlier for earlier in turns[:number] if earlier.plain["role"] != "assistant"]
        assert all(earlier.content[0] in text for earlier in read)
        assert not tools or tool_name in text
        assert "{'" not in text
    return True
