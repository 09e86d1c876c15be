"""Convert the common layouts of demonstration and preference data to one: a prompt and what follows it."""

import os
from typing import Any

from jaxprefix.data.prompts import Prompt, checked_prompt
from jaxprefix.errors import InputError

__all__ = ["DEMONSTRATION_COLUMNS", "PREFERENCE_COLUMNS", "as_demonstration", "as_preference"]

DEMONSTRATION_COLUMNS = ("messages", "text", "prompt", "completion", "answer")
PREFERENCE_COLUMNS = ("prompt", "chosen", "rejected", "input", "preferred_output", "non_preferred_output")


def as_demonstration(place: str, columns: dict[str, Any], *, templated: bool = False) -> dict[str, Any]:
    """Give a row a `prompt` and a `completion`. The completion is None if the prompt is the entire text or chat.

    Args:
        place: Where the row came from, for error messages.
        columns: The row's columns.
        templated: Whether a template made the `answer` column, which then takes precedence over `messages` and
            `completion`. Otherwise `answer` is used only in a row that has neither of those.
    """
    given = {name: value for name, value in columns.items() if value is not None}
    if "messages" in given and not templated:
        if not isinstance(given["messages"], list):
            raise InputError(f"{place}: messages must be a list of messages; got {given['messages']!r:.80}.")
        return columns | {"prompt": given["messages"], "completion": None}
    answer_column = "completion" if "completion" in given and not templated else "answer"
    if "prompt" in given and answer_column in given:
        return columns | {"completion": _checked_answer(given[answer_column], answer_column, place)}
    if "text" in given:
        return columns | {"prompt": given["text"], "completion": None}
    raise InputError(
        f"{place}: a row needs messages, or text, or prompt and completion; this one has {list(given)}. "
        "The templates data.prompt and data.answer make the last two from other columns."
    )


def as_preference(place: str, columns: dict[str, Any]) -> dict[str, Any]:
    """Give a row a `prompt`, and `chosen` and `rejected` answers that do not repeat the prompt."""
    if isinstance(columns.get("input"), dict) and "preferred_output" in columns:
        columns = _from_openai_layout(columns)
    chosen = _checked_answer(columns.get("chosen"), "chosen", place)
    rejected = _checked_answer(columns.get("rejected"), "rejected", place)
    if type(chosen) is not type(rejected):
        raise InputError(f"{place}: chosen and rejected must both be text, or both be lists of messages.")

    prompt = columns.get("prompt")
    answers_include_prompt = isinstance(chosen, list) and chosen[0]["role"] in ("system", "user")
    if prompt is None or answers_include_prompt:
        length = _implicit_prompt_length(chosen, rejected)
        if length == 0:
            raise InputError(f"{place}: there is no prompt, and chosen and rejected have no common prefix.")
        prompt = chosen[:length]
        chosen = chosen[length:]
        rejected = rejected[length:]
    return columns | {"prompt": prompt, "chosen": chosen, "rejected": rejected}


def _from_openai_layout(columns: dict[str, Any]) -> dict[str, Any]:
    return columns | {
        "chosen": columns["preferred_output"],
        "rejected": columns.get("non_preferred_output"),
        "prompt": columns["input"].get("messages"),
        "tools": columns["input"].get("tools"),
    }


def _checked_answer(value: object, name: str, place: str) -> Prompt:
    """An answer has the same form as a prompt, except that it may be empty."""
    return "" if value == "" else checked_prompt(value, place, name)


def _implicit_prompt_length(chosen: Prompt, rejected: Prompt) -> int:
    """Return the length of the prompt that both answers begin with, in characters or in messages."""
    if isinstance(chosen, str) and isinstance(rejected, str):
        common = os.path.commonprefix([chosen, rejected])  # noqa: RUF071
        # The prompt ends before the last common space, so that no word is split and each answer begins with a space.
        return common.rindex(" ") if " " in common.lstrip() else len(common)
    # Each answer keeps at least its last message.
    longest = min(len(chosen), len(rejected)) - 1
    length = 0
    while length < longest and chosen[length] == rejected[length]:
        length += 1
    return length
