"""Call reward functions as TRL does."""

import asyncio
import collections
import contextlib
import copy
import functools
import inspect
import threading
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxprefix.data import Example
from jaxprefix.errors import RewardError, UnsupportedError
from jaxprefix.interrupts import Alarm, Overdue, interruptible, is_main_thread
from jaxprefix.language.completer import Completion
from jaxprefix.objectives.advantages import mean_and_std
from jaxprefix.rollouts.reward_files import RewardFunction, describe_error, find_rewards, function_name
from jaxprefix.sharding import any_process, broadcast_from_first

__all__ = ["Rewarded", "Rewards"]

_SUPPLIED = {"prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric"}
_ELSEWHERE = "A reward function failed in another process, whose log has the cause."


class Rewarded(NamedTuple):
    """Rewards, with NaN for None, and what the functions logged.

    Attributes:
        total: The weighted sum over the functions that scored a completion; NaN if none did.
    """

    total: Float[np.ndarray, " B"]
    each: Float[np.ndarray, "functions B"]
    metrics: dict[str, float]
    extras: dict[str, list[Any]]


class Rewards:
    """A weighted sum of reward functions."""

    def __init__(
        self, functions: Sequence[str | RewardFunction], weights: Sequence[float] | None, timeout: float | None = None
    ) -> None:
        if timeout and not is_main_thread():
            raise UnsupportedError("reward_timeout needs jp.train to run on the main thread, which alone gets signals.")
        self._timeout = timeout
        self._functions: dict[str, RewardFunction] = {}
        for index, function in enumerate(find_rewards(functions)):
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
            "log_metric": lambda name, value: logged[name].append(float(np.mean(value))),
            "log_extra": lambda column, values: extras[column].extend(values),
        }
        each = self._score_together(examples, completions, hooks)
        total = np.where(np.isnan(each).all(axis=0), np.nan, self._weights @ np.nan_to_num(each))
        metrics = {name: float(np.mean(values)) for name, values in logged.items()}
        for name, row in zip(self._functions, each, strict=True):
            if not np.isnan(row).all():
                metrics[f"rewards/{name}/mean"], metrics[f"rewards/{name}/std"] = map(float, mean_and_std(row))
        if not np.isnan(total).all():
            metrics["reward"], metrics["reward_std"] = map(float, mean_and_std(total))
        return Rewarded(total, each, metrics | {"num_unscored": int(np.isnan(total).sum())}, dict(extras))

    def _score_together(self, examples: list[Example], completions: list[Completion], hooks: dict) -> np.ndarray:
        """Give every process the first one's rewards, or raise in all, so that they can save together."""
        try:
            each = [self._score(name, examples, completions, hooks) for name in self._functions]
        except (RewardError, Overdue) as error:
            any_process(True)
            if any_process(isinstance(error, RewardError)) and isinstance(error, Overdue):
                raise RewardError(_ELSEWHERE) from None
            raise
        if any_process(False):
            raise RewardError(_ELSEWHERE) if any_process(False) else Overdue
        # A function need not be repeatable, and processes that disagreed would plan different trees.
        return broadcast_from_first(np.array(each))

    def _score(self, name: str, examples: list[Example], completions: list[Completion], hooks: dict) -> list[float]:
        culprit = f"The batch that begins with {examples[0].place}: the reward function {name}"
        alarm = Alarm(self._timeout or 0)
        try:
            with alarm if self._timeout else contextlib.nullcontext(), interruptible():
                rewards = self._rewards_of(name, examples, completions, hooks)
        except (Overdue, RewardError):
            if not alarm.has_rung:
                raise
        if alarm.has_rung:
            raise RewardError(f"{culprit} took longer than reward_timeout={self._timeout:g} seconds.")
        if not isinstance(rewards, list):
            raise RewardError(f"{culprit} returned {rewards!r:.80}, not a list with one reward for each completion.")
        if len(rewards) != len(examples):
            raise RewardError(f"{culprit} returned {len(rewards)} rewards for {len(examples)} completions.")
        return [_as_number(reward, name, example.place) for reward, example in zip(rewards, examples, strict=True)]

    def _rewards_of(self, name: str, examples: list[Example], completions: list[Completion], hooks: dict) -> Any:
        function = self._functions[name]
        try:
            return _call(function, examples, completions, hooks)
        except Exception as error:
            place = _first_failure(function, examples, completions, hooks, type(error))
            place = place or f"The batch that begins with {examples[0].place}"
            raise RewardError(f"{place}: the reward function {name} raised {describe_error(error)}") from error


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
    if inspect.iscoroutine(result):
        future = asyncio.run_coroutine_threadsafe(result, _event_loop())
        try:
            result = future.result()
        finally:
            future.cancel()
    return _as_list(result)


def _as_list(result: Any) -> Any:
    """Leave as it is whatever has no items in the completions' order. A mapping or a table would give its keys."""
    is_unordered = isinstance(result, Mapping | Set | str | bytes | bytearray) or hasattr(result, "columns")
    is_scalar = not isinstance(result, Iterable) or getattr(result, "ndim", 1) == 0
    return result if is_unordered or is_scalar else list(result)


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
    is_real = hasattr(reward, "__float__") and not isinstance(reward, np.character | np.complexfloating)
    if is_real and not np.shape(reward) and not np.isinf(float(reward)):
        return float(reward)
    raise RewardError(f"{place}: the reward function {name} gave {reward!r:.80}; a reward is a finite number or None.")
