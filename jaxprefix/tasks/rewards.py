"""Find reward functions, and call them as TRL does."""

import asyncio
import collections
import copy
import functools
import importlib.util
import inspect
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxprefix.data import Example
from jaxprefix.errors import InputError
from jaxprefix.objectives import mean_and_std
from jaxprefix.settings import suggest
from jaxprefix.sharding import agreed
from jaxprefix.tasks import answers
from jaxprefix.tasks.completer import Completion
from jaxprefix.text import user_path

__all__ = ["RewardFunction", "Rewarded", "Rewards", "function_name"]

RewardFunction = Callable[..., Any]

_SUPPLIED = {"prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric"}


class Rewarded(NamedTuple):
    """Rewards, with NaN for None, and what the functions logged.

    Attributes:
        total: The weighted sum over the functions that scored a completion; NaN if none did.
    """

    total: Float[np.ndarray, " B"]
    each: Float[np.ndarray, "functions B"]
    metrics: dict[str, float]
    extras: dict[str, list[Any]]


def function_name(function: RewardFunction) -> str:
    """The name under which TRL logs a function."""
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(function, "__name__", type(function).__name__)


class Rewards:
    """A weighted sum of reward functions."""

    def __init__(self, functions: Sequence[str | RewardFunction], weights: Sequence[float] | None) -> None:
        self._functions: dict[str, RewardFunction] = {}
        for index, function in enumerate(_find(f) if isinstance(f, str) else f for f in functions):
            name = function_name(function)
            self._functions[f"{name}_{index}" if name in self._functions else name] = function
        self._weights = np.array(weights or [1.0] * len(functions))

    def columns(self, *, required: bool) -> set[str]:
        """The data columns that some function cannot do without, or else those that one names with a default."""
        parameters = (p for f in self._functions.values() for p in inspect.signature(f).parameters.values())
        named = (p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY))
        return {p.name for p in named if (p.default is p.empty) == required} - _SUPPLIED

    def __call__(self, examples: list[Example], completions: list[Completion], trainer_state: object) -> Rewarded:
        """Score each completion, given its example."""
        logged: dict[str, list[float]] = collections.defaultdict(list)
        extras: dict[str, list[Any]] = collections.defaultdict(list)
        hooks = {
            "trainer_state": trainer_state,
            "log_metric": lambda name, value: logged[name].append(value),
            "log_extra": lambda column, values: extras[column].extend(values),
        }
        # A function need not be repeatable, and processes that disagreed would plan different trees.
        each = agreed(np.array([self._score(name, examples, completions, hooks) for name in self._functions]))
        total = np.where(np.isnan(each).all(axis=0), np.nan, self._weights @ np.nan_to_num(each))
        metrics = {name: float(np.mean(values)) for name, values in logged.items()}
        for name, row in zip(self._functions, each, strict=True):
            if not np.isnan(row).all():
                metrics[f"rewards/{name}/mean"], metrics[f"rewards/{name}/std"] = map(float, mean_and_std(row))
        if not np.isnan(total).all():
            metrics["reward"], metrics["reward_std"] = map(float, mean_and_std(total))
        return Rewarded(total, each, metrics | {"num_unscored": int(np.isnan(total).sum())}, dict(extras))

    def _score(self, name: str, examples: list[Example], completions: list[Completion], hooks: dict) -> list[float]:
        function, batch = self._functions[name], f"The batch that begins with {examples[0].place}"
        try:
            rewards = _call(function, examples, completions, hooks)
        except Exception as error:
            place = _first_failure(function, examples, completions, hooks, type(error)) or batch
            raise InputError(f"{place}: the reward function {name} raised {_describe(error)}") from error
        try:
            rewards = list(rewards)
        except TypeError:
            raise InputError(f"{batch}: the reward function {name} returned {rewards!r:.80}, not a list.") from None
        if len(rewards) != len(examples):
            raise InputError(
                f"{batch}: the reward function {name} returned {len(rewards)} rewards for {len(examples)} completions."
            )
        return [_as_number(reward, name, example.place) for reward, example in zip(rewards, examples, strict=True)]


def _call(function: RewardFunction, examples: list[Example], completions: list[Completion], hooks: dict) -> Any:
    names = {name for example in examples for name in example.columns} - {"completion"}
    arguments = {name: [example.columns.get(name) for example in examples] for name in sorted(names)}
    arguments["prompts"] = [example.prompt for example in examples]
    arguments["completion_ids"] = [completion.ids for completion in completions]
    arguments["completions"] = [
        completion.text if isinstance(example.prompt, str) else [{"role": "assistant", "content": completion.text}]
        for example, completion in zip(examples, completions, strict=True)
    ]
    # A copy, so that a function which edits its arguments cannot change what is trained on.
    result = function(**copy.deepcopy(arguments) | hooks)
    return asyncio.run_coroutine_threadsafe(result, _event_loop()).result() if inspect.iscoroutine(result) else result


def _first_failure(
    function: RewardFunction, examples: list[Example], completions: list[Completion], hooks: dict, kind: type[Exception]
) -> str | None:
    """Find the row that a failure is due to, by calling the function on one completion at a time."""
    for example, completion in zip(examples, completions, strict=True):
        try:
            _call(function, [example], [completion], hooks)
        except Exception as error:
            if type(error) is kind:
                return example.place
    return None


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One loop for all calls, since async clients stay tied to theirs; in a thread, since a notebook's is running."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def _as_number(reward: Any, name: str, place: str) -> float:
    if reward is None:
        return np.nan
    if hasattr(reward, "__float__") and not np.shape(reward) and not np.isinf(float(reward)):
        return float(reward)
    raise InputError(f"{place}: the reward function {name} gave {reward!r:.80}; a reward is a finite number or None.")


def _describe(error: Exception) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {error} ({frame.filename}:{frame.lineno})"


def _find(name: str) -> RewardFunction:
    if name in answers.__all__:
        return getattr(answers, name)
    file, _, attribute = name.rpartition(":")
    if not file.endswith(".py"):
        raise InputError(
            f"reward_funcs: {name!r} is neither of the form file.py:function nor one of "
            f"{', '.join(answers.__all__)}.{suggest(name, answers.__all__)}"
        )
    path = user_path(file)
    if not path.is_file():
        raise InputError(f"reward_funcs: there is no file {file}.")
    module = _run_file(path)
    if not callable(function := getattr(module, attribute, None)):
        raise InputError(f"reward_funcs: {file} has no function {attribute!r}.{suggest(attribute, dir(module))}")
    return function


def _run_file(path: Path) -> ModuleType:
    spec: Any = importlib.util.spec_from_file_location(f"jaxprefix_rewards_{path.stem}", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    if str(path.parent.resolve()) not in sys.path:
        sys.path.append(str(path.parent.resolve()))  # So that it can import its neighbours, as a script can.
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        raise InputError(f"reward_funcs: running {path} raised {_describe(error)}") from error
    return module
