"""A prompt, which is text or a chat, and the templates that make one from a row."""

from typing import Any

import jinja2
import jinja2.meta
import jinja2.sandbox

from jaxprefix.errors import InputError

__all__ = ["TEMPLATES", "Prompt", "as_messages", "checked_prompt", "delimited", "template_columns"]

Prompt = str | list[dict[str, Any]]

TEMPLATES = jinja2.sandbox.SandboxedEnvironment(undefined=jinja2.StrictUndefined, keep_trailing_newline=True)


def template_columns(template: str) -> set[str]:
    """The columns that a template reads."""
    return jinja2.meta.find_undeclared_variables(TEMPLATES.parse(template))


def checked_prompt(prompt: object, place: str, name: str = "a prompt") -> Prompt:
    """Accept text, a number as its text, or a list of messages, from which the nulls that tables add are dropped."""
    if isinstance(prompt, str | int | float) and prompt != "":
        return str(prompt)
    if isinstance(prompt, list) and prompt and all(isinstance(message, dict) for message in prompt):
        messages = [{key: value for key, value in message.items() if value is not None} for message in prompt]
        if all("role" in message and message.keys() & {"content", "tool_calls"} for message in messages):
            return [_with_text(message) for message in messages]
    raise InputError(f"{place}: {name} must be text, or a list of messages with role and content; got {prompt!r:.80}.")


def as_messages(text: Prompt, role: str) -> list[dict[str, Any]]:
    """Text as one message of `role`; a chat as it is."""
    return [{"role": role, "content": text}] if isinstance(text, str) else text


def delimited(prompt: Prompt, answer: str, delimiter: str) -> str:
    """An answer as it follows `prompt`: after `delimiter`, if the prompt is text and no space parts them."""
    return answer if not isinstance(prompt, str) or prompt[-1].isspace() or answer[:1].isspace() else delimiter + answer


def _with_text(message: dict[str, Any]) -> dict[str, Any]:
    content = message.get("content", "")
    return message | {"content": content if isinstance(content, list) else str(content)}
