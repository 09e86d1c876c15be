"""Describe Python functions to a model, and run its calls of them as TRL does."""

import concurrent.futures
import copy
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jaxprefix.errors import InputError
from jaxprefix.plugins import name_of
from jaxprefix.rollouts.calls import Refusal, awaited, refuse_if_thread_bound

__all__ = ["Results", "Tool", "methods_of", "run_calls", "schemas_of"]

Tool = Callable[..., Any]


class Results(NamedTuple):
    """A `tool` message for each of a turn's calls, in their order, and how many of the calls failed."""

    messages: list[dict[str, Any]]
    failures: int


def methods_of(environment: object) -> list[Tool]:
    """The tools of an environment from `environment_factory`: its public methods, in alphabetical order."""
    names = [name for name, _ in inspect.getmembers(type(environment), inspect.isfunction)]
    public = [name for name in names if not name.startswith("_") and name not in ("reset", "get_reward")]
    return [getattr(environment, name) for name in public]


def schemas_of(tools: Sequence[Tool]) -> list[dict[str, Any]]:
    """The JSON schema of each tool, which transformers makes from its type hints and its docstring."""
    from transformers.utils import chat_template_utils

    names = [name_of(tool) for tool in tools]
    schemas = []
    for name, tool in zip(names, tools, strict=True):
        if names.count(name) > 1:
            raise InputError(f"tools: two tools are named {name}, so the model could not call them both.")
        if not (inspect.isfunction(tool) or inspect.ismethod(tool)):
            raise InputError(f"tools: {name} must be a function or a method, but it is a {type(tool).__name__}.")
        try:
            schemas.append(chat_template_utils.get_json_schema(tool))
        except (chat_template_utils.DocstringParsingException, chat_template_utils.TypeHintParsingException) as error:
            raise InputError(
                f"tools: {name} needs type hints, and a docstring that describes each argument under `Args:`. {error}"
            ) from None
    return schemas


def run_calls(calls: Sequence[dict[str, Any]], tools: Sequence[Tool], timeout: float | None) -> Results:
    """Run a turn's calls: the plain functions in order, and then the async ones together.

    The result of an unknown tool, or of one that raises, is `{"error": message}`.
    """
    by_name = {tool.__name__: tool for tool in tools}
    started = [_start(call["function"], by_name) for call in calls]
    messages = []
    failures = 0
    for call, future in zip(calls, awaited(started, timeout), strict=True):
        result = _outcome(future)
        if isinstance(result, _Raised):
            failures += 1
            result = {"error": result.message}
        content = _as_content(result, call["function"]["name"])
        refuse_if_thread_bound(content)
        messages.append({"role": "tool", "name": call["function"]["name"], "content": content})
    return Results(messages, failures)


def _as_content(result: Any, name: str) -> str:
    """As in TRL, a list of content blocks is the message's content, and any other result is printed."""
    blocks = result if isinstance(result, list) else []
    kinds = [block.get("type") if isinstance(block, dict) else None for block in blocks]
    if not kinds or any(kind not in ("text", "image") for kind in kinds):
        return str(result)
    if "image" in kinds:
        raise Refusal(f"tools: {name} returned an image, but the model reads only text.")
    if any("text" not in block for block in blocks):
        return str(result)
    return "".join(str(block["text"]) for block in blocks)


class _Raised(NamedTuple):
    message: str


def _start(function: dict[str, Any], by_name: dict[str, Tool]) -> Any:
    if function["name"] not in by_name:
        return _Raised(f"Tool {function['name']} not found.")
    try:
        # A tool that edits its arguments must not change the record of what the model wrote.
        return by_name[function["name"]](**copy.deepcopy(function["arguments"]))
    except Exception as error:
        return _Raised(str(error))


def _outcome(future: concurrent.futures.Future) -> Any:
    error = future.exception()
    return future.result() if error is None else _Raised(str(error))
