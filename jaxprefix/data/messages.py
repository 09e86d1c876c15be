"""The messages of a chat: which ones are valid, what text they hold, and which ones are learned."""

import difflib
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
_ASSISTANT_ALIASES = ("ai", "bot", "chatbot", "chatgpt", "gpt", "model")
_CALL_KEYS = ("name", "id", "call_id", "type", "index", "description")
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
        if part.get("type", "text") not in _TEXT_PARTS or not isinstance(part.get("text"), str):
            raise InputError(f"{place}: a part of a message's content must be text; got {as_text(part):.80}.")
        if not _has_weight(part, place):
            raise InputError(f"{place}: only a whole message can have weight 0 or train false, and not a part of it.")
        texts.append(part["text"])
    return "".join(texts)


def plain_message(message: Message, place: str) -> Message:
    """Return a message in the form that all chat templates read: text for content, and no null or empty extras."""
    plain = {key: value for key, value in message.items() if value is not None}
    role = plain.get("role")
    if not isinstance(role, str) or (role not in _ROLES and role.strip().lower() in ("", *_ROLES)):
        raise InputError(f"{place}: a message has the role {role!r}. Write it as one of {', '.join(_ROLES)}.")
    content = plain.get("content", "")
    if role == "tool" and not _has_types(content):  # A tool's result may well be a list of objects with a `text`.
        content = as_text(content)
    if not isinstance(content, str):
        thought, content = _split_thought(content)
        if thought:
            if any(plain.get(key) and plain[key] != thought for key in REASONING_KEYS):
                raise InputError(f"{place}: a message has one reasoning in its content, and another beside it.")
            plain["reasoning_content"] = thought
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
    role = message["role"]
    if role not in _ROLES and _stands_for_assistant(role):
        raise InputError(f"{place}: a message has the role {role!r}, which is never learned. Write it as assistant.")
    return role == "assistant" and _has_weight(message, place)


def texts_in(value: object) -> Iterator[str]:
    """Yield the ways in which a template may write a value: as JSON, and each text inside it as it is."""
    yield as_text(value)
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from texts_in(inner)


def _stands_for_assistant(role: str) -> bool:
    """Whether a role is a misspelling of the assistant's, or another format's name for it."""
    name = role.strip().lower()
    return name in _ASSISTANT_ALIASES or bool(difflib.get_close_matches(name, ["assistant"], cutoff=0.8))


def _has_weight(message: Message, place: str) -> bool:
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


def _is_parts(content: object) -> bool:
    """A part has a type, or only a text, as Amazon Bedrock and Gemini write it."""
    if not isinstance(content, list):
        return False
    return all(isinstance(part, dict) and ("type" in part or part.keys() == {"text"}) for part in content)


def _has_types(content: object) -> bool:
    return isinstance(content, list) and any(isinstance(part, dict) and "type" in part for part in content)


def _split_thought(content: Any) -> tuple[Any, Any]:
    """Return the reasoning in a leading part of the type `thinking`, or None, and the rest of the content."""
    if not content or not _is_parts(content) or content[0].get("type") != "thinking" or "thinking" not in content[0]:
        return None, content
    return content[0]["thinking"], content[1:]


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
        # Other formats name the arguments `args`, `input` or `parameters`. A template would write a call without any.
        unread = [key for key, value in function.items() if value and key not in _CALL_KEYS]
        if unread and not function.get("arguments"):
            raise InputError(f"{place}: a tool call has {unread[0]!r} and no arguments. Name that key arguments.")
    return calls
