"""Check that a chat template writes all that a chat holds.

There are two searches. Each text of the chat is looked for in the rendering, which finds a template that edits text.
But a short text, such as `7`, may be found by chance. So the chat is also rendered with a unique stand-in for each
text, which finds a template that skips a role or a field. That is done once for all chats of the same shape.
"""

import itertools
import json
import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

from jaxprefix.data.chat_template import ChatTemplate
from jaxprefix.data.messages import REASONING_KEYS, Message, function_of
from jaxprefix.errors import InputError

__all__ = ["Parsed", "TemplateCheck"]

_THINK_TAGS = re.compile("(</?think>)")
_SPACES_AND_ESCAPES = re.compile(r"\\+[nrt]|[\s\\]")
_MAX_SHAPES = 4096
_TOOL_NAME = "jaxprefix_tool"
_TOOL_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
_TOOL = {"type": "function", "function": {"name": _TOOL_NAME, "description": "A tool.", "parameters": _TOOL_PARAMETERS}}


class Parsed(NamedTuple):
    """A message, with the texts that a template is to write for it.

    Attributes:
        number: The message's place in its chat, counted from 1.
        fields: What the template is given.
        texts: Each text that is not blank, after its kind: "reasoning", "content" or "tool calls".
        shape: All that a template's control flow usually depends on.
    """

    number: int
    fields: Message
    texts: list[tuple[str, str]]
    shape: Hashable

    @classmethod
    def of(cls, number: int, fields: Message) -> Self:
        """Find the texts of a message that `plain_message` has given."""
        thoughts = dict.fromkeys(fields[key].strip() for key in REASONING_KEYS if key in fields)
        texts = [("reasoning", thought) for thought in thoughts if thought]
        # Some templates take the content apart at these tags, and write tags of their own.
        pieces = _THINK_TAGS.split(fields["content"]) if fields["role"] == "assistant" else [fields["content"]]
        for index in range(0, len(pieces), 2):
            kind = "content" if index == len(pieces) - 1 else "reasoning"
            if pieces[index].strip():
                texts.append((kind, pieces[index].strip()))
        calls = fields.get("tool_calls", ())
        shape = (fields["role"], tuple(fields), tuple(kind for kind, _ in texts), tuple(pieces[1::2]), len(calls))
        for call in calls:
            function = function_of(call)
            texts.append(("tool calls", function["name"]))
            texts.extend(("tool calls", text) for text in _argument_texts(function["arguments"]))
        return cls(number, fields, texts, shape)

    @property
    def role(self) -> str:
        return self.fields["role"]


class TemplateCheck:
    """Raises `InputError` for a chat of which `template` leaves something out."""

    def __init__(self, template: ChatTemplate) -> None:
        self.template = template
        self._good_shapes: set[Hashable] = set()

    def history(self, messages: Sequence[Parsed], text: str, place: str, options: Mapping[str, Any]) -> None:
        """Check the `text` of messages that are only read. A template may shorten the assistant's turns by design."""
        self._check_shape(messages, place, options, is_reply=False)
        search = _Search(text)
        for tool in options.get("tools") or ():
            name = function_of(tool).get("name") if isinstance(tool, dict) else None
            if isinstance(name, str) and not search.finds(name):
                raise _tools_error(place)
        for message in messages:
            for kind, wanted in message.texts:
                is_needed = message.role != "assistant" or kind == "tool calls"
                if is_needed and not search.finds(wanted):
                    raise _omission_error(message, kind, place)

    def reply(self, messages: Sequence[Parsed], learned: str, place: str, options: Mapping[str, Any]) -> None:
        """Check that all of the last message, with its reasoning, is in the text that is `learned`."""
        self._check_shape(messages, place, options, is_reply=True)
        search = _Search(learned)
        for kind, wanted in messages[-1].texts:
            if not search.finds(wanted):
                raise _omission_error(messages[-1], kind, place)

    def whole(self, messages: Sequence[Parsed], text: str, place: str) -> None:
        """Check that the `text` of a chat that is learned from start to end has all of every message."""
        search = _Search(text)
        for message in messages:
            omitted = _omitted_kinds(message, search)
            if omitted:
                raise InputError(
                    f"{place}: the config asks to learn every token, but the chat template drops the {omitted[0]} of "
                    f"message {message.number} once other messages follow it. Leave assistant_only_loss and "
                    "completion_only_loss at true, so that each turn is learned as it would be sampled."
                )

    def _check_shape(self, messages: Sequence[Parsed], place: str, options: Mapping[str, Any], is_reply: bool) -> None:
        if options.get("tools"):
            options = {**options, "tools": [_TOOL]}
        shape = (is_reply, repr(options), *(message.shape for message in messages))
        if shape in self._good_shapes:
            return
        stand_ins = [_stand_in(message) for message in messages]
        text = self._render(stand_ins, options)
        if text and is_reply:
            _refuse_omissions(stand_ins[-1], _omitted_kinds(stand_ins[-1], _Search(text)), place)
        elif text:
            self._check_history_shape(stand_ins, text, place, options)
        if len(self._good_shapes) >= _MAX_SHAPES:
            self._good_shapes.clear()
        self._good_shapes.add(shape)

    def _check_history_shape(self, stand_ins: list[Parsed], text: str, place: str, options: Mapping[str, Any]) -> None:
        search = _Search(text)
        for count, message in enumerate(stand_ins, start=1):
            omitted = _omitted_kinds(message, search, with_reasoning=message.role != "assistant")
            if omitted == ["content"] and message.role == "assistant":
                # Content is dropped by design if it was written while its turn was the last, as under gpt-oss.
                as_last = self._render(stand_ins[:count], {**options, "add_generation_prompt": False})
                omitted = _omitted_kinds(message, _Search(as_last), with_reasoning=False)
            _refuse_omissions(message, omitted, place)
        if options.get("tools") and _TOOL_NAME not in text:
            raise _tools_error(place)

    def _render(self, messages: Sequence[Parsed], options: Mapping[str, Any]) -> str:
        return self.template.try_render([message.fields for message in messages], **options)


class _Search:
    """Looks for texts in a rendering. It takes linear time if they are asked for in the order that they have there."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._position = 0
        self._bare_text: str | None = None

    def finds(self, wanted: str) -> bool:
        """Return whether `wanted` is there, as it is or with other spacing or the escapes of a quoted string."""
        start = self._text.find(wanted, self._position)
        if start < 0:
            start = self._text.find(wanted)
        if start >= 0:
            self._position = start + len(wanted)
            return True
        if self._bare_text is None:
            self._bare_text = _SPACES_AND_ESCAPES.sub("", self._text)
        forms = (wanted, json.dumps(wanted, ensure_ascii=False)[1:-1], json.dumps(wanted)[1:-1])
        return any(_SPACES_AND_ESCAPES.sub("", form) in self._bare_text for form in forms)


def _argument_texts(value: Any) -> Iterator[str]:
    """Yield the keys, strings and whole numbers in arguments. Templates differ in how they spell the other values."""
    if isinstance(value, dict):
        for key, inner in value.items():
            yield str(key)
            yield from _argument_texts(inner)
    elif isinstance(value, list):
        for inner in value:
            yield from _argument_texts(inner)
    elif isinstance(value, str | int) and not isinstance(value, bool):
        yield str(value).strip()


def _stand_in(message: Parsed) -> Parsed:
    """Return a message of the same shape, each of whose texts occurs nowhere else."""
    marks = (f"jaxprefix_{message.number}_{count}_" for count in itertools.count())
    fields = dict(message.fields)
    thought = next(marks)
    for key in REASONING_KEYS:
        if fields.get(key, "").strip():
            fields[key] = thought
    if message.role == "assistant":
        pieces = _THINK_TAGS.split(fields["content"])
        pieces[::2] = [next(marks) if piece.strip() else piece for piece in pieces[::2]]
        fields["content"] = "".join(pieces)
    elif fields["content"].strip() or message.role != "system":  # Even an empty question or result is a turn.
        fields["content"] = next(marks)
    if "tool_calls" in fields:
        fields["tool_calls"] = [_call_with_value(call, next(marks)) for call in fields["tool_calls"]]
    return Parsed.of(message.number, fields)


def _call_with_value(call: dict[str, Any], value: str) -> dict[str, Any]:
    is_text = isinstance(function_of(call)["arguments"], str)
    arguments = json.dumps({"key": value}) if is_text else {"key": value}
    function = function_of(call) | {"arguments": arguments}
    return call | {"function": function} if call.get("function") else function


def _omitted_kinds(message: Parsed, search: _Search, with_reasoning: bool = True) -> list[str]:
    texts = [(kind, text) for kind, text in message.texts if with_reasoning or kind != "reasoning"]
    return [kind for kind, text in texts if not search.finds(text)]


def _refuse_omissions(message: Parsed, kinds: list[str], place: str) -> None:
    if kinds:
        raise _omission_error(message, kinds[0], place)


def _omission_error(message: Parsed, kind: str, place: str) -> InputError:
    return InputError(
        f"{place}: the chat has {kind} in message {message.number}, whose role is {message.role!r}, that this chat "
        "template leaves out or changes. Change the message, or set chat_template_path to a template that writes it."
    )


def _tools_error(place: str) -> InputError:
    return InputError(
        f"{place}: the chat has tools, which this chat template cannot render. Set chat_template_path to one that can."
    )
