"""Call reward functions and reward models as TRL does."""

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

from jaxprefix.data import Example, Prompt
from jaxprefix.errors import RewardError, UnsupportedError
from jaxprefix.interrupts import Alarm, Overdue, interruptible, is_main_thread
from jaxprefix.language.completer import Completion
from jaxprefix.objectives.advantages import mean_and_std
from jaxprefix.plugins import describe_error, name_of
from jaxprefix.rollouts.reward_files import RewardFunction, find_rewards
from jaxprefix.rollouts.reward_model import RewardModel
from jaxprefix.sharding import any_process, broadcast_from_first

__all__ = ["Rewarded", "Rewards"]

_SUPPLIED = {"prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric"}
_FAILED_ELSEWHERE = "A reward function failed in another process, whose log has the cause."


class Rewarded(NamedTuple):
    """A batch's rewards, and what the reward functions logged.

    Attributes:
        total: The weighted sum over the functions that scored a completion. It is NaN if none did.
        each: Each function's rewards, with NaN where it returned None.
        metrics: The statistics of the rewards, and the means of what was given to `log_metric`.
        extras: The columns that were given to `log_extra`.
    """

    total: Float[np.ndarray, " B"]
    each: Float[np.ndarray, "functions B"]
    metrics: dict[str, float]
    extras: dict[str, list[Any]]


class _Batch(NamedTuple):
    """The completions to score, each with its example. `hooks` are the arguments that have no entry for each row."""

    examples: list[Example]
    completions: list[Completion]
    hooks: dict[str, Any]

    @property
    def place(self) -> str:
        return f"The batch that begins with {self.examples[0].place}"


class Rewards:
    """A weighted sum of reward functions and reward models.

    Args:
        functions: The entries of `reward_funcs`.
        weights: A weight for each entry; by default 1.
        timeout: The most seconds for one call of a function. A reward model has no limit.
        bf16, chat_template_kwargs: The run's settings, which reward models follow.
    """

    def __init__(
        self,
        functions: Sequence[str | RewardFunction],
        weights: Sequence[float] | None,
        timeout: float | None = None,
        *,
        bf16: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        if timeout and not is_main_thread():
            raise UnsupportedError("reward_timeout needs jp.train to run on the main thread, which alone gets signals.")
        self._timeout = timeout
        self._weights = np.array(weights or [1.0] * len(functions))
        self._names: list[str] = []
        self._functions: dict[str, RewardFunction] = {}
        self._models: dict[str, RewardModel] = {}
        for index, reward in enumerate(find_rewards(functions, bf16=bf16, chat_template_kwargs=chat_template_kwargs)):
            name = reward.name if isinstance(reward, RewardModel) else name_of(reward)
            while name in self._names:
                name = f"{name}_{index}"
            self._names.append(name)
            if isinstance(reward, RewardModel):
                self._models[name] = reward
            else:
                self._functions[name] = reward

    def columns(self, *, required: bool) -> set[str]:
        """The data columns that the functions name as parameters: those without a default, or else those with one."""
        columns = set()
        for function in self._functions.values():
            for parameter in inspect.signature(function).parameters.values():
                takes_keyword = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
                is_required = parameter.default is parameter.empty
                if takes_keyword and is_required == required:
                    columns.add(parameter.name)
        return columns - _SUPPLIED

    def __call__(self, examples: list[Example], completions: list[Completion], trainer_state: object) -> Rewarded:
        """Score each completion, given its example."""
        logged: dict[str, list[float]] = collections.defaultdict(list)
        extras: dict[str, list[Any]] = collections.defaultdict(list)
        hooks = {
            "trainer_state": trainer_state,
            "log_metric": lambda name, value: logged[name].append(float(np.mean(value))),
            "log_extra": lambda column, values: extras[column].extend(values),
        }
        # The processes run a model together, so the models go first, before a function can fail in only one process.
        by_name: dict[str, Any] = {name: model.score(examples, completions) for name, model in self._models.items()}
        by_name |= self._call_functions(_Batch(examples, completions, hooks))
        # A function need not be repeatable, and processes that disagreed about the rewards would plan different trees.
        each = broadcast_from_first(np.array([by_name[name] for name in self._names], np.float64))

        is_unscored = np.isnan(each).all(axis=0)
        total = np.where(is_unscored, np.nan, self._weights @ np.nan_to_num(each))
        metrics = {name: float(np.mean(values)) for name, values in logged.items()}
        for name, rewards in zip(self._names, each, strict=True):
            metrics |= _statistics(rewards, f"rewards/{name}/mean", f"rewards/{name}/std")
        metrics |= _statistics(total, "reward", "reward_std")
        metrics["num_unscored"] = int(is_unscored.sum())
        return Rewarded(total, each, metrics, dict(extras))

    def _call_functions(self, batch: _Batch) -> dict[str, list[float]]:
        """Each function's rewards. If one process fails, all raise the same kind of error, and so can save together."""
        rewards = {}
        failure: RewardError | Overdue | None = None
        try:
            rewards = {name: self._checked_rewards(name, batch) for name in self._functions}
        except (RewardError, Overdue) as error:
            failure = error
        if not any_process(failure is not None):
            return rewards
        has_any_function_failed = any_process(isinstance(failure, RewardError))
        if has_any_function_failed and not isinstance(failure, RewardError):
            raise RewardError(_FAILED_ELSEWHERE)
        raise failure or Overdue

    def _checked_rewards(self, name: str, batch: _Batch) -> list[float]:
        culprit = f"{batch.place}: the reward function {name}"
        alarm = Alarm(self._timeout or 0)
        try:
            with alarm if self._timeout else contextlib.nullcontext(), interruptible():
                rewards = self._call_naming_the_row(name, batch)
        except (Overdue, RewardError):
            if not alarm.has_rung:
                raise
        if alarm.has_rung:  # The function may have caught the alarm's exception and returned.
            raise RewardError(f"{culprit} took longer than reward_timeout={self._timeout:g} seconds.")
        if not isinstance(rewards, list):
            raise RewardError(f"{culprit} returned {rewards!r:.80}, not a list with one reward for each completion.")
        if len(rewards) != len(batch.examples):
            raise RewardError(f"{culprit} returned {len(rewards)} rewards for {len(batch.examples)} completions.")
        pairs = zip(rewards, batch.examples, strict=True)
        return [_as_number(reward, name, example.place) for reward, example in pairs]

    def _call_naming_the_row(self, name: str, batch: _Batch) -> Any:
        function = self._functions[name]
        try:
            return _call(function, batch)
        except Exception as error:
            place = _first_failing_row(function, batch, type(error)) or batch.place
            raise RewardError(f"{place}: the reward function {name} raised {describe_error(error)}") from error


def _statistics(rewards: Float[np.ndarray, " B"], mean_name: str, std_name: str) -> dict[str, float]:
    """The mean and the standard deviation of the rewards that are not NaN, if there are any."""
    if np.isnan(rewards).all():
        return {}
    mean, std = mean_and_std(rewards)
    return {mean_name: float(mean), std_name: float(std)}


def _call(function: RewardFunction, batch: _Batch) -> Any:
    # The arguments are copied, so that a function which edits them cannot change what is trained on.
    result = function(**copy.deepcopy(_arguments(batch)) | batch.hooks)
    if inspect.iscoroutine(result):
        future = asyncio.run_coroutine_threadsafe(result, _event_loop())
        try:
            result = future.result()
        finally:
            future.cancel()
    return _as_list(result)


def _arguments(batch: _Batch) -> dict[str, list[Any]]:
    """A list for each column of the data, and the prompts and completions in the form that TRL gives them."""
    columns: set[str] = set()
    for example in batch.examples:
        columns.update(example.columns)
    arguments = {}
    for column in sorted(columns - {"completion"}):
        arguments[column] = [example.columns.get(column) for example in batch.examples]
    arguments["prompts"] = [example.prompt for example in batch.examples]
    arguments["completion_ids"] = [completion.ids for completion in batch.completions]
    pairs = zip(batch.examples, batch.completions, strict=True)
    arguments["completions"] = [_like_prompt(example.prompt, completion.text) for example, completion in pairs]
    return arguments


def _like_prompt(prompt: Prompt, completion: str) -> Prompt:
    """The completion of a text is text, and that of a chat is a list of one message."""
    if isinstance(prompt, str):
        return completion
    return [{"role": "assistant", "content": completion}]


def _as_list(result: Any) -> Any:
    """Turn a sequence of rewards into a list. Anything else, such as a mapping or a table, is left to be refused."""
    is_unordered = isinstance(result, Mapping | Set | str | bytes | bytearray) or hasattr(result, "columns")
    is_scalar = not isinstance(result, Iterable) or getattr(result, "ndim", 1) == 0
    return result if is_unordered or is_scalar else list(result)


def _first_failing_row(function: RewardFunction, batch: _Batch, kind: type[Exception]) -> str | None:
    """Find the row that an error of this `kind` is due to, by calling the function on one completion at a time."""
    for example, completion in zip(batch.examples, batch.completions, strict=True):
        try:
            _call(function, _Batch([example], [completion], batch.hooks))
        except Exception as error:
            if type(error) is kind:
                return example.place
    return None


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """The one loop on which all async rewards run, since an async client stays tied to the loop that it first used.

    The loop has a thread of its own, because a notebook already runs a loop on the main thread.
    """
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
