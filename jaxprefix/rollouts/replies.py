"""Read the tool calls in what a model wrote, with transformers' response parser."""

import re
from collections.abc import Iterator
from typing import Any

from jaxprefix.data import Tokenizer
from jaxprefix.data.messages import Message
from jaxprefix.errors import InputError, UnsupportedError
from jaxprefix.language.completer import Completion

__all__ = ["ReplyParser"]

_NAMED_CALL = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
# How templates write a call, in the terms of transformers' `response_template`. `{end}` stands for an end token.
_CALL_FORMATS: list[dict[str, Any]] = [
    {  # Qwen2.5, Qwen3 and Granite 4.
        "open_pattern": r"\n?<tool_call>",
        "close_pattern": r"</tool_call>\s*",
        "content": "json",
        "transform": {"type": "function", "function": "{content}"},
    },
    {  # Llama 3.1 and 3.2.
        "open_pattern": r'(?:<\|python_tag\|>)?\{\s*"name":\s*"(?P<name>[^"]+)",\s*"parameters":',
        "close_pattern": r"\}\s*(?:{end}|\Z)",
        "content": "json",
        "transform": _NAMED_CALL,
    },
    {  # Qwen3-Coder and Qwen3.5.
        "open_pattern": r"\n*<tool_call>\s*<function=(?P<name>[^>\n]+)>",
        "close_pattern": r"</tool_call>\s*",
        "content": "xml-inline",
        "content_args": {
            "tag_pattern": r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>",
            "value_parser": {"name": "text", "args": {"strip": False}},
        },
        "transform": _NAMED_CALL,
    },
]
_THINK = "<think>"
_REASONING = {"open": _THINK, "close_pattern": r"</think>\s*", "content": "text"}

_QUESTION = {"role": "user", "content": "A question."}
_CALL = {"type": "function", "function": {"name": "some_tool", "arguments": {"key": "value"}}}
_RESULT = {"role": "tool", "name": "some_tool", "content": "A result."}


class ReplyParser:
    """Turns a sampled turn into the assistant's message.

    A tokenizer's own `response_template` is used if it has one. Otherwise the format is the one that reads back a call
    which the chat template has written.

    Args:
        options: The chat template's options, with the tools' schemas as `tools`.
    """

    def __init__(self, tokenizer: Tokenizer, options: dict[str, Any]) -> None:
        from transformers.utils.chat_parsing.response_templates import load_response_template

        self._tokenizer = tokenizer
        self._options = options
        self._schemas = options["tools"]
        own = getattr(tokenizer.backend, "response_template", None)
        self._is_own = own is not None
        prompt, turn = self._sample_call(options)
        for candidate in [own] if own else self._known_templates():
            self._template = load_response_template(candidate)
            if self._parse(turn, prompt).get("tool_calls") == [_CALL]:
                return
        raise UnsupportedError(
            f"tools: the chat template writes a call as {turn!r:.160}, which cannot be parsed. The formats of Qwen, "
            "Llama 3 and Granite 4 can. For another, give the tokenizer a `response_template`, as transformers "
            "describes it, or set chat_template_path."
        )

    def __call__(self, completion: Completion, prompt: str) -> Message:
        """A malformed call stays plain content, as in TRL. So does all of a turn that the length limit has cut."""
        text = self._tokenizer.decode_continuation(completion.ids)
        parsed = {} if completion.truncated else self._parse(text, prompt)
        plain = {"role": "assistant", "content": completion.text}
        if not parsed.get("tool_calls") and not parsed.get("reasoning_content"):
            return plain
        reply = {"role": "assistant", "content": ""} | {key: value for key, value in parsed.items() if value}
        if "tool_calls" in reply and not self._can_be_written(reply):
            return plain
        return reply

    def _can_be_written(self, reply: Message) -> bool:
        """Whether the chat template takes the reply's calls. Llama's, for one, takes a single call and no other text.

        If such calls were run, their episode would fail, and so the model would never learn to avoid them.
        """
        results = [_RESULT] * len(reply["tool_calls"])
        chat = [_QUESTION, reply, *results]
        try:
            self._tokenizer.apply_template(chat, "tools", add_generation_prompt=True, **self._options)
        except InputError:
            return False
        return True

    def _parse(self, text: str, prompt: str) -> Message:
        """The parser's message, or an empty one if the text is malformed."""
        if not self._is_own:
            prompt = _THINK if prompt.rstrip().endswith(_THINK) else ""
        try:
            parsed = self._tokenizer.backend.parse_response(text, self._template, prefix=prompt, tools=self._schemas)
        except (ValueError, TypeError, RecursionError):
            return {}
        for call in parsed.get("tool_calls", ()):
            function = call.get("function")
            if not isinstance(function, dict) or not isinstance(function.get("name"), str):
                return {}
            # As in TRL, a call that has its arguments under another key is run without any.
            arguments = function.get("arguments")
            call["function"] = {"name": function["name"], "arguments": {} if arguments is None else arguments}
        return parsed

    def _sample_call(self, options: dict[str, Any]) -> tuple[str, str]:
        """The text of a prompt, and of a call that follows it. This also checks that the template writes results."""
        call = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
        try:
            self._tokenizer.apply_template([_QUESTION, call, _RESULT], "tools", add_generation_prompt=True, **options)
        except InputError as error:
            raise UnsupportedError(f"{error} The chat was a question, a tool call and its result.") from None
        chat = self._tokenizer.chat([_QUESTION, call], "tools", **options)
        reply = chat.reply(chat.messages)
        turn = reply.text.rpartition(_QUESTION["content"])[2]
        if reply.text.startswith(reply.prompt):
            return reply.prompt, reply.text[len(reply.prompt) :]
        return reply.text.removesuffix(turn), turn

    def _known_templates(self) -> Iterator[dict[str, Any]]:
        tokenizer = self._tokenizer
        end = "|".join(re.escape(tokenizer.decode([token], special=True)) for token in sorted(tokenizer.end_tokens))
        content = {"close_pattern": rf"(?:{end})\s*\Z", "content": "text", "join": "", "repeats": True}
        fields: dict[str, Any] = {"content": content | {"content_args": {"strip": False}}}
        if "reasoning_content" in tokenizer.template("tools", self._schemas):
            fields["reasoning_content"] = _REASONING
        for call in _CALL_FORMATS:
            calls = call | {"repeats": True, "close_pattern": call["close_pattern"].replace("{end}", end)}
            yield {"start_anchor_pattern": r"\A", "fields": fields | {"tool_calls": calls}}
