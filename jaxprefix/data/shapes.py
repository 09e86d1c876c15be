"""Bring the shapes in which people keep demonstrations and preferences to one: a prompt, and what follows it."""

from typing import Any

from jaxprefix.data.order import shared_length
from jaxprefix.data.prompts import Prompt, checked_prompt
from jaxprefix.errors import InputError

__all__ = ["DEMONSTRATION_COLUMNS", "PREFERENCE_COLUMNS", "as_demonstration", "as_preference"]

DEMONSTRATION_COLUMNS = ("messages", "text", "prompt", "completion", "answer")
PREFERENCE_COLUMNS = ("prompt", "chosen", "rejected", "input", "preferred_output", "non_preferred_output")


def as_demonstration(place: str, columns: dict[str, Any], *, templated: bool = False) -> dict[str, Any]:
    """Give a row a `prompt` and a `completion`, which is None where the prompt is the whole text or conversation.

    An `answer` is the completion if it is `templated`, or if the row has no other.
    """
    given = {name: value for name, value in columns.items() if value is not None}
    if "messages" in given and not templated:
        if not isinstance(given["messages"], list):
            raise InputError(f"{place}: messages must be a list of messages; got {given['messages']!r:.80}.")
        return columns | {"prompt": given["messages"], "completion": None}
    name = "completion" if "completion" in given and not templated else "answer"
    if "prompt" in given and name in given:
        return columns | {"completion": _answer(given[name], name, place)}
    if "text" in given:
        return columns | {"prompt": given["text"], "completion": None}
    raise InputError(
        f"{place}: a row needs messages, or text, or prompt and completion; this one has {list(given)}. "
        "The templates data.prompt and data.answer make the last two from other columns."
    )


def as_preference(place: str, columns: dict[str, Any]) -> dict[str, Any]:
    """Give a row a `prompt`, and `chosen` and `rejected` answers that do not repeat it."""
    if isinstance(request := columns.get("input"), dict) and "preferred_output" in columns:  # OpenAI's shape.
        pair = {"chosen": columns["preferred_output"], "rejected": columns.get("non_preferred_output")}
        columns = columns | pair | {"prompt": request.get("messages"), "tools": request.get("tools")}
    chosen, rejected = (_answer(columns.get(name), name, place) for name in ("chosen", "rejected"))
    if type(chosen) is not type(rejected):
        raise InputError(f"{place}: chosen and rejected must both be text, or both be lists of messages.")
    prompt = columns.get("prompt")
    if prompt is None or (isinstance(chosen, list) and chosen[0]["role"] in ("system", "user")):
        split = _implicit_prompt_length(chosen, rejected)
        if not split:
            raise InputError(f"{place}: there is no prompt, and chosen and rejected do not begin alike.")
        prompt, chosen, rejected = chosen[:split], chosen[split:], rejected[split:]
    return columns | {"prompt": prompt, "chosen": chosen, "rejected": rejected}


def _answer(value: object, name: str, place: str) -> Prompt:
    return "" if value == "" else checked_prompt(value, place, name)


def _implicit_prompt_length(chosen: Prompt, rejected: Prompt) -> int:
    """The messages in common, or the text up to the last space in common, which goes with the answers' first words."""
    if isinstance(chosen, str) and isinstance(rejected, str):
        common = chosen[: shared_length([*map(ord, chosen)], [*map(ord, rejected)])]
        return common.rindex(" ") if " " in common.lstrip() else len(common)
    same = [a == b for a, b in zip(chosen[:-1], rejected[:-1], strict=False)]
    return [*same, False].index(False)
