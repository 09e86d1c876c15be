"""Read ShareGPT's layout, in which a chat is a list named `conversations` of objects with `from` and `value`."""

import json
from typing import Any

from jaxprefix.data.messages import Message, as_text
from jaxprefix.errors import InputError

__all__ = ["from_sharegpt", "sharegpt_messages"]

_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "model": "assistant",
    "observation": "tool",
    "function_response": "tool",
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
}


def sharegpt_messages(columns: dict[str, Any], place: str) -> list[Message]:
    """Return a row's `conversations` as messages. A `system` column becomes the first message."""
    turns = columns["conversations"]
    if not isinstance(turns, list) or not turns:
        raise InputError(f"{place}: conversations must be a list of turns; got {as_text(turns):.80}.")
    messages = [from_sharegpt(turn, place) for turn in turns]
    system = {"role": "system", "content": columns.get("system")}
    if system["content"] and system != messages[0]:
        return [system, *messages]
    return messages


def from_sharegpt(turn: object, place: str) -> Message:
    """Return one turn as a message, with any other keys that it has, such as `weight`."""
    if isinstance(turn, dict) and "role" in turn:
        return turn
    if not isinstance(turn, dict) or turn.get("from") is None or turn.get("value") is None:
        raise InputError(f"{place}: a turn must be an object with from and value; got {as_text(turn):.80}.")
    others = {key: value for key, value in turn.items() if key not in ("from", "value")}
    speaker = str(turn["from"]).lower()
    if speaker == "function_call":
        return others | {"role": "assistant", "content": "", "tool_calls": _tool_calls(turn["value"], place)}
    if speaker not in _ROLES:
        raise InputError(f"{place}: a turn is from {turn['from']!r}. Use one of {', '.join(_ROLES)} or function_call.")
    return others | {"role": _ROLES[speaker], "content": turn["value"]}


def _tool_calls(value: object, place: str) -> list[dict[str, Any]]:
    try:
        parsed = json.loads(value) if isinstance(value, str) else value
    except json.JSONDecodeError as error:
        raise InputError(f"{place}: the value of a function_call must be JSON: {error.msg}.") from None
    functions = parsed if isinstance(parsed, list) else [parsed]
    return [{"type": "function", "function": function} for function in functions]
