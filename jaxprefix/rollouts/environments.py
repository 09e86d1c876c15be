"""What answers the model in an episode: its tools and its environment, which can be forked."""

import collections
import contextlib
import copy
import dataclasses
import inspect
import logging
import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxprefix.data import Example
from jaxprefix.errors import InputError
from jaxprefix.plugins import Finder
from jaxprefix.rollouts.agent_config import AgentConfig
from jaxprefix.rollouts.calls import Call, Calls, Refusal, Worker, awaited
from jaxprefix.rollouts.tools import Tool, methods_of, run_calls, schemas_of
from jaxprefix.settings import suggest

__all__ = ["NO_PROMPT", "Answer", "Session", "World"]

logger = logging.getLogger(__name__)

NO_PROMPT = [{"role": "user", "content": ""}]
"""The prompt of a row that has none, and leaves it to the environment."""

Message = dict[str, Any]


class Answer(NamedTuple):
    """What follows a turn of the model's.

    Attributes:
        reward: That of a stepping environment. Tools give none.
        failures: How many of the turn's tool calls failed.
    """

    messages: list[Message]
    reward: float | None = None
    is_last: bool = False
    failures: int = 0


@dataclasses.dataclass(eq=False)
class _Seat:
    """An environment that is reused from one episode to the next, and the only thread that calls it."""

    name: str | None
    worker: Worker = dataclasses.field(default_factory=Worker)
    environment: Any = None


@dataclasses.dataclass(eq=False)
class Session:
    """One episode's hold on an environment.

    Attributes:
        observation: What `reset` returned.
        history: Each reply of the model's so far, with its answer.
        is_behind: Whether the session is a fork whose environment has yet to be reset and taken through `history`.
        generators: The state of the global random generators after its latest exclusive call.
        copies: Copies of its environment after the latest answer, for the forks that follow it.
    """

    seat: _Seat
    example: Example
    seed: int
    observation: str = ""
    history: tuple[tuple[Message, Answer], ...] = ()
    is_behind: bool = False
    generators: Any = None
    copies: list[Any] = dataclasses.field(default_factory=list)

    @property
    def environment(self) -> Any:
        return self.seat.environment


class World:
    """A run's tools and environments. Its methods make the `Call`s that run the user's code.

    An environment may keep its state in the global generators of `random` and NumPy, as GEM's do. Once its resets are
    seen to use them, they run one at a time, each episode with generators of its own. So do its steps if they draw.

    Attributes:
        schemas: The tools' JSON schemas, by the name of the environment. Without a choice of them, the name is None.
        reward_names: The classes of the environments that have `get_reward`.
    """

    def __init__(self, config: AgentConfig, finder: Finder) -> None:
        self._config = config
        self._is_stepping = config.environment is not None
        self._tools: list[Tool] = [finder.function("tools", tool) for tool in config.tools]
        self._key = "environment" if self._is_stepping else "environment_factory"
        given = config.environment if self._is_stepping else config.environment_factory
        named = given if isinstance(given, Mapping) else {None: given}
        self._factories: dict[str | None, Callable[[], Any] | None] = {
            name: finder.function(self._key, factory) for name, factory in named.items()
        }
        self._idle: dict[str | None, list[_Seat]] = collections.defaultdict(list)
        self._exclusive_resets = False
        self._exclusive_steps = False
        self._generators = _global_generators()

        self.schemas: dict[str | None, list[dict[str, Any]]] = {}
        self.reward_names: list[str] = []
        for name in self._factories:
            environment = self._first_environment(name)
            self.schemas[name] = schemas_of(self._tools_of(environment))
            if self._has_reward(environment) and type(environment).__name__ not in self.reward_names:
                self.reward_names.append(type(environment).__name__)

    def new_calls(self) -> Calls:
        return Calls(self._config.environment_timeout, threads=self._config.environment_threads)

    def name_for(self, example: Example) -> str | None:
        """The environment that a row asks for."""
        if None in self._factories:
            return None
        name = str(example.columns["environment"])
        if name not in self._factories:
            known = [str(known) for known in self._factories]
            raise InputError(
                f"{example.place}: environment_factory has no environment {name!r}, only {', '.join(known)}."
                f"{suggest(name, known)}"
            )
        return name

    def begin(self, examples: Sequence[Example], seeds: Sequence[int]) -> list[Call]:
        """Reset an environment for each example, side by side. Each call's `owner` is its session."""
        random.random()  # A reset that seeds the generator as the last one left it must not go unseen.
        self._generators = _global_generators()
        calls = self.new_calls()
        resets = []
        for example, seed in zip(examples, seeds, strict=True):
            session = Session(self._seat(self.name_for(example)), example, seed)
            resets.append(self._call(session, session, self._begin, self._exclusive_resets))
            if self._config.has_environment:
                calls.submit(resets[-1])
        calls.collect()
        self._refuse_sharing([call.owner for call in resets])
        if self._config.has_environment and not self._exclusive_resets and self._have_generators_moved():
            self._exclusive_resets = True
            self._exclusive_steps = self._config.forks_environments  # A fork resets among the others' steps.
            self.release([call.owner for call in resets if not call.failure])
            return self.begin(examples, seeds)
        self._generators = _global_generators()
        return resets

    def have_steps_raced(self) -> bool:
        """Whether the steps since `begin` drew from the global generators side by side. Later ones will not."""
        if self._exclusive_steps or not self._exclusive_resets or not self._have_generators_moved():
            return False
        logger.info("The environment's steps use the global random generators, so they will run one at a time.")
        self._exclusive_steps = True
        return True

    def answer(self, owner: object, session: Session, reply: Message, forks: int) -> Call:
        """The call that answers `reply`, after which the session will be forked `forks` times."""

        def job(session: Session) -> Answer:
            self._catch_up(session)
            answer = self._answer(session, reply, self._tools)
            session.history += ((reply, answer),)
            if not answer.is_last and hasattr(type(session.environment), "__deepcopy__"):
                session.copies = [copy.deepcopy(session.environment) for _ in range(forks)]
            return answer

        return self._call(owner, session, job, self._exclusive_steps)

    def fork(self, session: Session) -> Session:
        """A session in the same state, with a copy of the environment or else one that will replay its history."""
        fork = dataclasses.replace(session, seat=self._seat(session.seat.name), copies=[])
        if session.copies:
            fork.seat.environment = session.copies.pop()
        else:
            fork.is_behind = self._config.has_environment
        return fork

    def finish(self, owner: object, session: Session) -> Call:
        """The call that ends an episode of `environment_factory`. Its result maps a class's name to its reward."""

        def job(session: Session) -> dict[str, float | None]:
            self._catch_up(session)
            if not self._has_reward(session.environment):
                return {}
            reward = self._resolved(session.environment.get_reward())
            return {type(session.environment).__name__: None if reward is None else _checked_reward(reward)}

        return self._call(owner, session, job, self._exclusive_steps)

    def release(self, sessions: Sequence[Session]) -> None:
        """Let later episodes reuse these sessions' environments, in this order. One that has failed is never given."""
        for session in reversed(sessions):
            self._idle[session.seat.name].append(session.seat)

    def _refuse_sharing(self, sessions: Sequence[Session]) -> None:
        environments = [session.environment for session in sessions if session.environment is not None]
        if len(set(map(id, environments))) < len(environments):
            raise InputError(
                f"{self._key} gave the same object twice, so episodes that run side by side would change each other's "
                "state. It must make a new environment each time that it is called."
            )

    def _seat(self, name: str | None) -> _Seat:
        return self._idle[name].pop() if self._idle[name] else _Seat(name)

    def _first_environment(self, name: str | None) -> Any:
        """Make an environment before the run begins, to check it and to learn its tools."""
        factory = self._factories[name]
        if factory is None:
            return None
        seat = _Seat(name)
        calls = self.new_calls()
        calls.submit(Call(None, seat.worker, factory))
        (call,) = calls.collect()
        if call.failure:
            raise InputError(f"{self._key} is called without arguments, to make an environment. {call.failure}")
        for method in ("reset", "step") if self._is_stepping else ("reset",):
            if not callable(getattr(call.result, method, None)):
                raise InputError(f"{self._key} gave a {type(call.result).__name__}, which has no method `{method}`.")
        seat.environment = call.result
        self._idle[name].append(seat)
        return seat.environment

    def _tools_of(self, environment: Any) -> list[Tool]:
        return self._tools + self._methods_of(environment)

    def _methods_of(self, environment: Any) -> list[Tool]:
        return [] if self._is_stepping else methods_of(environment)

    def _has_reward(self, environment: Any) -> bool:
        return not self._is_stepping and hasattr(type(environment), "get_reward")

    def _call(self, owner: object, session: Session, job: Callable[[Session], Any], is_exclusive: bool) -> Call:
        def run() -> Any:
            # A reused environment is not made again, so making one must not draw from the session's generators.
            factory = self._factories[session.seat.name]
            if session.environment is None and factory is not None:
                session.seat.environment = factory()
            with _own_generators(session) if is_exclusive else contextlib.nullcontext():
                return job(session)

        allowance = 2 + len(session.history) if session.is_behind else 1
        return Call(owner, session.seat.worker, run, is_exclusive, allowance)

    def _have_generators_moved(self) -> bool:
        python, numpy = _global_generators()
        python_before, numpy_before = self._generators
        return python != python_before or not all(map(np.array_equal, numpy, numpy_before))

    def _resolved(self, result: Any) -> Any:
        if not inspect.iscoroutine(result):
            return result
        return awaited([result], self._config.environment_timeout)[0].result()

    def _begin(self, session: Session) -> None:
        session.observation = self._reset(session)

    def _reset(self, session: Session) -> str:
        seat = session.seat
        if self._is_stepping:
            result = self._resolved(seat.environment.reset(seed=session.seed))
            return _text_of(*_unpacked(result, "reset", ("text", "info")))
        row = dict(session.example.columns)
        if session.example.prompt != NO_PROMPT:
            row["prompt"] = session.example.prompt
        if seat.name is not None:
            del row["environment"]
        observation = self._resolved(seat.environment.reset(**copy.deepcopy(row)))
        return "" if observation is None else _text_of(observation, None)

    def _answer(self, session: Session, reply: Message, tools: list[Tool]) -> Answer:
        if "tool_calls" in reply:
            available = tools + self._methods_of(session.environment)
            results = run_calls(reply["tool_calls"], available, self._config.environment_timeout)
            return Answer(results.messages, failures=results.failures)
        result = self._resolved(session.environment.step(reply["content"]))
        names = ("text", "reward", "terminated", "truncated", "info")
        text, reward, terminated, truncated, info = _unpacked(result, "step", names)
        if terminated or truncated:
            return Answer([], _checked_reward(reward), is_last=True)
        return Answer([{"role": "user", "content": _text_of(text, info)}], _checked_reward(reward))

    def _catch_up(self, session: Session) -> None:
        """Take a fork's environment through the episode so far. Tools that are not its methods are not run again."""
        if not session.is_behind:
            return
        session.is_behind = False
        _check_repeated(session.observation, self._reset(session), "reset")
        own_tools = {tool.__name__ for tool in self._tools}
        for number, (reply, answer) in enumerate(session.history, start=1):
            again = self._answer(session, reply, tools=[])
            for message, repeated in zip(answer.messages, again.messages, strict=False):
                if message.get("name") not in own_tools:
                    _check_repeated(message["content"], repeated["content"], f"the answer to turn {number}")
            _check_repeated(answer.reward, again.reward, f"the reward of turn {number}")
            _check_repeated(answer.is_last, again.is_last, f"whether turn {number} ends the episode")


def _global_generators() -> tuple[Any, Any]:
    return random.getstate(), np.random.get_state()


@contextlib.contextmanager
def _own_generators(session: Session) -> Iterator[None]:
    if session.generators is None or session.is_behind:
        random.seed(session.seed)
        np.random.seed(session.seed)
    else:
        random.setstate(session.generators[0])
        np.random.set_state(session.generators[1])
    yield
    session.generators = _global_generators()


def _unpacked(result: Any, method: str, names: tuple[str, ...]) -> Sequence[Any]:
    if not isinstance(result, tuple | list) or len(result) != len(names):
        raise Refusal(f"environment: {method} must return ({', '.join(names)}), but it returned {result!r:.80}.")
    return result


def _text_of(observation: Any, info: Any) -> str:
    """GEM's games keep the end of an observation, such as the board, in `info["suffix"]`."""
    if not isinstance(observation, str):
        raise Refusal(f"An environment's observation must be text, but it gave {observation!r:.80}.")
    suffix = info.get("suffix") if isinstance(info, Mapping) else None
    return f"{observation}\n{suffix}" if suffix else observation


def _checked_reward(reward: Any) -> float:
    if not hasattr(reward, "__float__") or np.ndim(reward) or not math.isfinite(reward):
        raise ValueError(f"a reward must be a finite number, but it gave {reward!r:.80}.")
    return float(reward)


def _check_repeated(first: object, again: object, what: str) -> None:
    if first != again:
        raise Refusal(
            "branching forks an environment by resetting another and replaying the actions, but this one does not "
            f"repeat itself: {what} was {first!r:.80}, and then {again!r:.80}. Draw its randomness from the seed "
            "or the row, or give its class a `__deepcopy__` method, with which it is copied instead."
        )
