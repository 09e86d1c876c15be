"""Convert the common layouts of demonstration and preference data to one: a prompt and what follows it."""

import os
from typing import Any

from jaxprefix.data.messages import Message, content_text
from jaxprefix.data.prompts import Prompt, as_messages, checked_prompt
from jaxprefix.data.sharegpt import from_sharegpt, sharegpt_messages
from jaxprefix.errors import InputError

__all__ = ["DEMONSTRATION_COLUMNS", "PREFERENCE_COLUMNS", "PRETOKENIZED", "as_demonstration", "as_preference"]

DEMONSTRATION_COLUMNS = ("messages", "text", "prompt", "completion", "answer", "conversations", "input_ids")
PREFERENCE_COLUMNS = (
    "prompt",
    "chosen",
    "rejected",
    "input",
    "preferred_output",
    "non_preferred_output",
    "conversations",
)
PRETOKENIZED = "(pretokenized)"  # A column that is added to a row whose token ids are learned in place of any text.
_MASK_COLUMNS = ("labels", "completion_mask", "assistant_masks", "loss_mask")


def as_demonstration(place: str, columns: dict[str, Any], *, templated: bool = False) -> dict[str, Any]:
    """Give a row a `prompt` and a `completion`. The completion is None if the prompt is the entire text or chat.

    A row's text comes before its `input_ids`, which may be another tokenizer's, unless a mask says which ids to learn.

    Args:
        place: Where the row came from, for error messages.
        columns: The row's columns.
        templated: Whether a template made the `answer` column, which then takes precedence over `input_ids`,
            `messages` and `completion`. Otherwise `answer` is used only in a row that has none of those.
    """
    given = {name: value for name, value in columns.items() if value is not None}
    has_tokens = "input_ids" in given and not templated
    if has_tokens and given.keys() & _MASK_COLUMNS:
        return _as_tokens(columns)
    if "messages" in given and not templated:
        if not isinstance(given["messages"], list):
            raise InputError(f"{place}: messages must be a list of messages; got {given['messages']!r:.80}.")
        return columns | {"prompt": given["messages"], "completion": None}
    answer_column = "completion" if "completion" in given and not templated else "answer"
    if "prompt" in given and answer_column in given:
        return columns | {"completion": _checked_answer(given[answer_column], answer_column, place)}
    lacks_its_completion = "prompt" in given and "completion" in columns
    if "text" in given and not lacks_its_completion:
        return columns | {"prompt": given["text"], "completion": None}
    if "conversations" in given and not templated and "completion" not in given:
        messages = sharegpt_messages(columns, place)
        return columns | {"prompt": messages, "messages": messages, "completion": None}
    if has_tokens:
        return _as_tokens(columns)
    raise InputError(
        f"{place}: a row needs messages, conversations, input_ids, text, or prompt and completion; this one has "
        f"{list(given)}. The templates data.prompt and data.answer make the last two from other columns."
    )


def _as_tokens(columns: dict[str, Any]) -> dict[str, Any]:
    return columns | {"prompt": "(input_ids)", "completion": None, PRETOKENIZED: True}


def as_preference(place: str, columns: dict[str, Any]) -> dict[str, Any]:
    """Give a row a `prompt`, and `chosen` and `rejected` answers that do not repeat the prompt."""
    if isinstance(columns.get("input"), dict) and "preferred_output" in columns:
        columns = _from_openai_layout(columns)
    elif columns.get("conversations") is not None and isinstance(columns.get("chosen"), dict):
        columns = _from_sharegpt_layout(columns, place)
    chosen = _checked_answer(columns.get("chosen"), "chosen", place)
    rejected = _checked_answer(columns.get("rejected"), "rejected", place)
    if type(chosen) is not type(rejected):
        raise InputError(f"{place}: chosen and rejected must both be text, or both be lists of messages.")

    prompt = columns.get("prompt")
    if prompt is None:
        length = _implicit_prompt_length(chosen, rejected)
        if length == 0:
            raise InputError(f"{place}: there is no prompt, and chosen and rejected have no common prefix.")
        prompt = chosen[:length]
    elif isinstance(chosen, list) and chosen[0]["role"] in ("system", "developer", "user"):
        length = _implicit_prompt_length(chosen, rejected)
        prompt = _joined_prompt(checked_prompt(prompt, place), chosen[:length], place)
    else:
        length = 0
    return columns | {"prompt": prompt, "chosen": chosen[length:], "rejected": rejected[length:]}


def _joined_prompt(prompt: Prompt, opening: list[Message], place: str) -> list[Message]:
    """Put in front of the `opening` that both answers have those messages of the `prompt` that it does not repeat."""

    def key(message: Message) -> tuple[str, str]:
        return message["role"], content_text(message["content"], place).strip()

    messages = as_messages(prompt, "user")
    repeated = {key(message) for message in opening}
    count = len(messages)
    while count and key(messages[count - 1]) in repeated:
        count -= 1
    return messages[:count] + opening


def _from_sharegpt_layout(columns: dict[str, Any], place: str) -> dict[str, Any]:
    return columns | {
        "chosen": [from_sharegpt(columns["chosen"], place)],
        "rejected": [from_sharegpt(columns.get("rejected"), place)],
        "prompt": sharegpt_messages(columns, place),
    }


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
