"""The messages of a chat: which ones are valid, what text they hold, and which ones are learned."""

import json
from collections.abc import Iterator
from typing import Any

from jaxprefix.errors import InputError

__all__ = [
    "REASONING_KEYS",
    "Message",
    "as_text",
    "content_text",
    "function_of",
    "is_learned",
    "plain_message",
    "texts_in",
]

Message = dict[str, Any]

# transformers gives a template a message's reasoning under any of these names.
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_ROLES = ("system", "developer", "user", "assistant", "tool")
_TEXT_PARTS = ("text", "input_text", "output_text")
_FLAGS = {"0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}


def as_text(value: object) -> str:
    """Return a value's text. An object, a list, a boolean or a null is written as JSON, and not as Python prints it."""
    if value is None or isinstance(value, dict | list | bool):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)


def content_text(content: object, place: str) -> str:
    """Return the text of a message's content. Parts are joined, and a part that is not text is refused."""
    if not _is_parts(content):
        return as_text(content)
    texts = []
    for part in content:  # type: ignore[attr-defined]
        if part["type"] not in _TEXT_PARTS or not isinstance(part.get("text"), str):
            raise InputError(f"{place}: a part of a message's content must be text; got {as_text(part):.80}.")
        texts.append(part["text"])
    return "".join(texts)


def plain_message(message: Message, place: str) -> Message:
    """Return a message in the form that all chat templates read: text for content, and no null or empty extras."""
    plain = {key: value for key, value in message.items() if value is not None}
    role = plain.get("role")
    if not isinstance(role, str) or (role not in _ROLES and role.strip().lower() in _ROLES):
        raise InputError(f"{place}: a message has the role {role!r}. Write it as one of {', '.join(_ROLES)}.")
    content = plain.get("content", "")
    if not isinstance(content, str):
        thoughts, content = _split_thoughts(content)
        plain.update(thoughts)
    plain["content"] = content_text(content, place)
    for key in REASONING_KEYS:
        if key in plain:
            plain[key] = content_text(plain[key], place)

    calls = _tool_calls(plain, place)
    plain.pop("function_call", None)
    plain.pop("tool_calls", None)
    if calls:
        plain["tool_calls"] = calls
    return plain


def function_of(call: dict[str, Any]) -> dict[str, Any]:
    """Return the part of a tool or a tool call that has its name. OpenAI's layout keeps it under `function`."""
    return call.get("function") or call


def is_learned(message: Message, place: str) -> bool:
    """Return whether a message is the assistant's, and has neither `weight: 0` nor `train: false`."""
    if message["role"] != "assistant":
        return False
    for key in ("weight", "train"):
        value = message.get(key)
        if value is None:
            continue
        flag = _FLAGS.get(str(value).strip().lower())
        if flag is None:
            raise InputError(f"{place}: a message's {key} must be 0 or 1, or true or false; got {as_text(value):.80}.")
        if not flag:
            return False
    return True


def texts_in(value: object) -> Iterator[str]:
    """Yield the ways in which a template may write a value: as JSON, and each text inside it as it is."""
    yield as_text(value)
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from texts_in(inner)


def _is_parts(content: object) -> bool:
    return isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)


def _split_thoughts(content: Any) -> tuple[Message, Any]:
    """Take a leading part of the type `thinking` out of the content, and return it as the message's reasoning."""
    if not content or not _is_parts(content) or content[0]["type"] != "thinking" or "thinking" not in content[0]:
        return {}, content
    return {"reasoning_content": content[0]["thinking"]}, content[1:]


def _tool_calls(message: Message, place: str) -> list[dict[str, Any]]:
    calls = message.get("tool_calls") or []
    if not isinstance(calls, list):
        raise InputError(f"{place}: tool_calls must be a list; got {as_text(calls):.80}.")
    if message.get("function_call"):  # This is OpenAI's older layout.
        calls = [*calls, {"type": "function", "function": message["function_call"]}]
    for call in calls:
        function = function_of(call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise InputError(f"{place}: a tool call must be an object with a name; got {as_text(call):.80}.")
    return calls
