"""A prompt, which is text or a chat, and the templates that make one from a row."""

from typing import Any

import jinja2
import jinja2.meta
import jinja2.sandbox

from jaxprefix.data.messages import as_text
from jaxprefix.errors import InputError

__all__ = ["TEMPLATES", "Prompt", "as_messages", "checked_prompt", "delimited", "template_columns"]

Prompt = str | list[dict[str, Any]]

TEMPLATES = jinja2.sandbox.SandboxedEnvironment(
    undefined=jinja2.StrictUndefined, keep_trailing_newline=True, finalize=as_text
)


def template_columns(template: str) -> set[str]:
    """Return the names of the columns that a template reads."""
    return jinja2.meta.find_undeclared_variables(TEMPLATES.parse(template))


def checked_prompt(prompt: object, place: str, name: str = "a prompt") -> Prompt:
    """Return `prompt` as text or as a list of messages, or raise `InputError` if it is neither.

    A number or a boolean becomes text. The null keys that tables add to messages are dropped.
    """
    if isinstance(prompt, str | int | float) and prompt != "":
        return as_text(prompt)
    if isinstance(prompt, list) and prompt and all(_is_message(message) for message in prompt):
        return [_normalized(message) for message in prompt]
    problem = f"{place}: {name} must be text, or a list of messages with role and content; got"
    if isinstance(prompt, list) and prompt:
        index = next(index for index, message in enumerate(prompt) if not _is_message(message))
        raise InputError(f"{problem} {prompt[index]!r:.80} as message {index + 1}.")
    raise InputError(f"{problem} {prompt!r:.80}.")


def as_messages(text: Prompt, role: str) -> list[dict[str, Any]]:
    """Turn text into a chat with one message from `role`. A chat is returned unchanged."""
    return [{"role": role, "content": text}] if isinstance(text, str) else text


def delimited(prompt: Prompt, answer: str, delimiter: str) -> str:
    """Put `delimiter` before `answer`, unless `prompt` is a chat or a space already separates the two."""
    if not isinstance(prompt, str):
        return answer
    if prompt[-1].isspace() or answer[:1].isspace():
        return answer
    return delimiter + answer


def _is_message(message: object) -> bool:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        return False
    return any(message.get(key) is not None for key in ("content", "tool_calls", "function_call"))


def _normalized(message: dict[str, Any]) -> dict[str, Any]:
    """Drop a message's null keys, and make its content text unless it is a list of parts."""
    message = {key: value for key, value in message.items() if value is not None}
    content = message.get("content", "")
    message["content"] = content if isinstance(content, list) else as_text(content)
    return message
