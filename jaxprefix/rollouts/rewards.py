"""Call reward functions and reward models as TRL does."""

import asyncio
import collections
import contextlib
import copy
import inspect
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import Float, Int

from jaxprefix.data import Example, Prompt
from jaxprefix.errors import RewardError, UnsupportedError
from jaxprefix.interrupts import Alarm, Overdue, interruptible, is_main_thread
from jaxprefix.language.completer import Completion
from jaxprefix.objectives.advantages import mean_and_std
from jaxprefix.plugins import Finder, describe_error, name_of
from jaxprefix.rollouts.calls import event_loop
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
        names: Those of the functions.
    """

    total: Float[np.ndarray, " B"]
    each: Float[np.ndarray, "functions B"]
    metrics: dict[str, float]
    extras: dict[str, list[Any]]
    names: list[str]

    @classmethod
    def joined(cls, batches: Sequence[Self]) -> Self:
        """The rewards of several batches, as if they had been one, but without their `extras`."""
        total = np.concatenate([batch.total for batch in batches])
        each = np.concatenate([batch.each for batch in batches], axis=1)
        logged: dict[str, list[float]] = collections.defaultdict(list)
        for batch in batches:
            for name, value in batch.metrics.items():
                logged[name] += [value] * len(batch.total)
        metrics = {name: float(np.mean(values)) for name, values in logged.items()}
        names = batches[0].names
        return cls(total, each, metrics | _all_statistics(names, each, total), {}, names)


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
        finder: The run's, if other keys may name the same files.
    """

    def __init__(
        self,
        functions: Sequence[str | RewardFunction],
        weights: Sequence[float] | None,
        timeout: float | None = None,
        *,
        bf16: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        finder: Finder | None = None,
    ) -> None:
        if timeout and not is_main_thread():
            raise UnsupportedError("reward_timeout needs jp.train to run on the main thread, which alone gets signals.")
        self._timeout = timeout
        self._weights = np.array(weights or [1.0] * len(functions))
        self._names: list[str] = []
        self._functions: dict[str, RewardFunction] = {}
        self._models: dict[str, RewardModel] = {}
        finder = finder or Finder("reward_funcs")
        found = find_rewards(functions, finder, bf16=bf16, chat_template_kwargs=chat_template_kwargs)
        for index, reward in enumerate(found):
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

    def __call__(
        self,
        examples: list[Example],
        completions: list[Completion],
        trainer_state: object,
        own: Mapping[str, Sequence[float | None]] | None = None,
        owners: Int[np.ndarray, " B"] | None = None,
    ) -> Rewarded:
        """Score each completion, given its example.

        Args:
            own: The rewards that environments have given the completions, by name. Each has the weight 1.
            owners: The completion of each row of the result, or -1 for a row without one. By default, each in turn.
        """
        logged: dict[str, list[float]] = collections.defaultdict(list)
        extras: dict[str, list[Any]] = collections.defaultdict(list)
        hooks = {
            "trainer_state": trainer_state,
            "log_metric": lambda name, value: logged[name].append(float(np.mean(value))),
            "log_extra": lambda column, values: extras[column].extend(values),
        }
        by_name: dict[str, Any] = {name: [] for name in self._names}
        if completions:
            # The processes run a model together, so the models go first, before a function can fail in only one.
            by_name |= {name: model.score(examples, completions) for name, model in self._models.items()}
            by_name |= self._call_functions(_Batch(examples, completions, hooks))
        for name, rewards in (own or {}).items():
            by_name[f"{name}_{len(by_name)}" if name in by_name else name] = rewards
        # A function need not be repeatable, and processes that disagreed about the rewards would plan different trees.
        each = broadcast_from_first(np.array(list(by_name.values()), np.float64))
        if owners is not None:
            each = np.pad(each, [(0, 0), (0, 1)], constant_values=np.nan)[:, owners]
            extras = {name: [dict(enumerate(values)).get(row) for row in owners] for name, values in extras.items()}

        weights = np.pad(self._weights, (0, len(own or ())), constant_values=1)
        total = np.where(np.isnan(each).all(axis=0), np.nan, weights @ np.nan_to_num(each))
        metrics = {name: float(np.mean(values)) for name, values in logged.items()}
        return Rewarded(total, each, metrics | _all_statistics(list(by_name), each, total), dict(extras), list(by_name))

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


def _all_statistics(
    names: list[str], each: Float[np.ndarray, "functions B"], total: Float[np.ndarray, " B"]
) -> dict[str, float]:
    metrics: dict[str, float] = {}
    for name, rewards in zip(names, each, strict=True):
        metrics |= _statistics(rewards, f"rewards/{name}/mean", f"rewards/{name}/std")
    return metrics | _statistics(total, "reward", "reward_std") | {"num_unscored": int(np.isnan(total).sum())}


def _statistics(rewards: Float[np.ndarray, " B"], mean_name: str, std_name: str) -> dict[str, float]:
    """The mean and the standard deviation of the rewards that are not NaN, if there are any."""
    if np.isnan(rewards).all():
        return {}
    mean, std = mean_and_std(rewards)
    return {mean_name: float(mean), std_name: float(std)}


def _call(function: RewardFunction, batch: _Batch) -> Any:
    # The arguments are copied, so that a function which edits them cannot change what is trained on.
    arguments = copy.deepcopy(_arguments(batch)) | batch.hooks
    if batch.completions[0].environment is not None:
        arguments["environments"] = [completion.environment for completion in batch.completions]
    result = function(**arguments)
    if inspect.iscoroutine(result):
        future = asyncio.run_coroutine_threadsafe(result, event_loop())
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
    arguments["completions"] = [_like_prompt(example.prompt, completion) for example, completion in pairs]
    return arguments


def _like_prompt(prompt: Prompt, completion: Completion) -> Prompt:
    """The completion of a text is text, and that of a chat is a list of messages."""
    return completion.text if isinstance(prompt, str) else completion.as_messages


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


def _as_number(reward: Any, name: str, place: str) -> float:
    if reward is None:
        return np.nan
    is_real = hasattr(reward, "__float__") and not isinstance(reward, np.character | np.complexfloating)
    if is_real and not np.shape(reward) and not np.isinf(float(reward)):
        return float(reward)
    raise RewardError(f"{place}: the reward function {name} gave {reward!r:.80}; a reward is a finite number or None.")
