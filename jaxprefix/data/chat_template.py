"""Render a chat template, and learn its conventions by rendering sample chats."""

import functools
import json
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jinja2

from jaxprefix.data.messages import Message, as_text, function_of
from jaxprefix.errors import InputError

__all__ = ["ChatTemplate", "Closers", "Rendering"]

_GENERATION_TAG = re.compile(r"\{%[-+]?\s*generation")
_QUESTION = {"role": "user", "content": "jaxprefix_question"}
_ANSWER = {"role": "assistant", "content": "jaxprefix_answer"}
_NEXT_QUESTION = {"role": "user", "content": "jaxprefix_next"}
_ARGUMENTS = {"key": "jaxprefix_value"}


class Rendering(NamedTuple):
    """A chat's text, and the spans of it that are in `{% generation %}`, or None if the template has no such tag."""

    text: str
    generated: list[tuple[int, int]] | None


class Closers(NamedTuple):
    """The tokens that close the assistant's answer, its tool calls and the user's turn. None stands for no token."""

    answer: str | None = None
    calls: str | None = None
    question: str | None = None


class ChatTemplate:
    """A Jinja chat template, which is rendered as transformers renders it. It checks nothing: `Chat` does that.

    Args:
        source: The template's text.
        special_tokens: The variables that a tokenizer gives its template, such as `bos_token`.
    """

    def __init__(self, source: str, special_tokens: Mapping[str, Any]) -> None:
        from transformers.utils.chat_template_utils import render_jinja_template

        self._render = functools.partial(render_jinja_template, chat_template=source, **special_tokens)
        self._has_generation_tags = bool(_GENERATION_TAG.search(source))
        self._call_with = functools.cache(self._render_call_with)

    def render(self, messages: list[Message], place: str, *, spans: bool = False, **options: Any) -> Rendering:
        """Render messages with the options of `apply_chat_template`. With `spans`, also find the generated spans."""
        spans = spans and self._has_generation_tags
        try:
            texts, generated = self._render([messages], return_assistant_tokens_mask=spans, **options)
        except (jinja2.TemplateError, ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise InputError(f"{place}: the chat template cannot render this chat: {error}") from None
        return Rendering(texts[0], generated[0] if spans else None)

    def try_render(self, messages: list[Message], **options: Any) -> str:
        """Return the text of a chat that no user wrote. It is empty if the template refuses that chat."""
        try:
            return self.render(messages, "", **options).text
        except InputError:
            return ""

    def with_arguments(self, message: Message, place: str) -> Message:
        """Give each tool call of a message its arguments as an object, or as JSON if the template writes only text."""
        if "tool_calls" not in message:
            return message
        calls = []
        for call in message["tool_calls"]:
            function = function_of(call)
            function = function | {"arguments": self._arguments(function, place)}
            calls.append(call | {"function": function} if call.get("function") else function)
        return message | {"tool_calls": calls}

    def closers(self, tokens: Sequence[str]) -> Closers:
        """Find which of a tokenizer's added `tokens` close each kind of turn."""
        if not tokens:
            return Closers()
        pattern = re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))))
        short_chat = self.try_render([_QUESTION, _ANSWER])
        long_chat = self.try_render([_QUESTION, _ANSWER, _NEXT_QUESTION])
        after_question = pattern.findall(_between(short_chat, _QUESTION, _ANSWER))
        after_last_answer = pattern.findall(short_chat.partition(_ANSWER["content"])[2])
        after_earlier_answer = pattern.findall(_between(long_chat, _ANSWER, _NEXT_QUESTION))
        question = after_question[0] if after_question else None
        if not after_last_answer:  # As in GLM's template, a turn ends only where the next one opens.
            return Closers(after_earlier_answer[0] if after_earlier_answer else None, None, question)

        # What follows the closer is the end of the whole chat, or the opening of another turn.
        after_any_answer = os.path.commonprefix([after_last_answer, after_earlier_answer])  # noqa: RUF071
        closing = [token for token in after_any_answer if token not in after_question[1:]]
        answer = (closing or after_last_answer)[-1]
        call_chat = self._render_call(_ARGUMENTS) or self._render_call(json.dumps(_ARGUMENTS))
        after_calls = pattern.findall(call_chat.partition(_ARGUMENTS["key"])[2])
        calls = after_calls[-1] if after_calls and answer not in after_calls else answer
        return Closers(answer, calls, question)

    def _arguments(self, function: dict[str, Any], place: str) -> Any:
        arguments = function.get("arguments") or {}
        if self._takes_argument_text and not self._takes_argument_objects:
            return as_text(arguments)
        if isinstance(arguments, str):
            try:
                arguments = json.loads(arguments)
            except json.JSONDecodeError:
                if not self._takes_argument_text:
                    raise InputError(f"{place}: a tool call's arguments must be JSON; got {arguments!r:.80}.") from None
        if not isinstance(arguments, dict):
            return arguments
        return {key: self._with_json_literals(value, place, is_nested=False) for key, value in arguments.items()}

    def _with_json_literals(self, value: Any, place: str, is_nested: bool = True) -> Any:
        """Replace each boolean and null in an argument that the template would print as `True`, `False` or `None`."""
        if isinstance(value, dict):
            return {key: self._with_json_literals(inner, place) for key, inner in value.items()}
        if isinstance(value, list):
            return [self._with_json_literals(inner, place) for inner in value]
        if value is not None and not isinstance(value, bool):
            return value

        opening, _, written = self._call_with(value, is_nested).rpartition("key")
        is_python_call = opening.endswith("(")
        if is_python_call or repr(value) not in written:
            return value
        spelling = json.dumps(value)
        if self._call_with(spelling, is_nested).endswith(written.replace(repr(value), spelling)):
            return spelling
        raise InputError(
            f"{place}: the chat template would write a tool call's {spelling} as {value!r}. Leave that argument out, "
            "or set chat_template_path to another template."
        )

    def _render_call_with(self, value: object, is_nested: bool) -> str:
        return self._render_call({"key": [value, {"inner": value}] if is_nested else value})

    @functools.cached_property
    def _takes_argument_objects(self) -> bool:
        text = self._render_call(_ARGUMENTS)
        return _ARGUMENTS["key"] in text and repr(_ARGUMENTS) not in text

    @functools.cached_property
    def _takes_argument_text(self) -> bool:
        return json.dumps(_ARGUMENTS) in self._render_call(json.dumps(_ARGUMENTS))

    def _render_call(self, arguments: object) -> str:
        call = {"type": "function", "id": "call00001", "function": {"name": "f", "arguments": arguments}}
        return self.try_render([_QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}])


def _between(text: str, first: Message, second: Message) -> str:
    """Return what the template wrote between the contents of two messages."""
    return text.partition(first["content"])[2].partition(second["content"])[0]
