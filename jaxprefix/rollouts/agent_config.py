"""The config keys for episodes of several turns, with tools or an environment."""

import math
from collections.abc import Callable, Mapping
from typing import Any, Self

import pydantic
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from jaxprefix.checkpoints import checksum
from jaxprefix.data import DataConfig
from jaxprefix.plugins import code_fingerprint, passed_in_python
from jaxprefix.rollouts.config import GroupConfig
from jaxprefix.rollouts.reward_files import RewardFunction
from jaxprefix.settings import Several

__all__ = ["AgentConfig"]

Code = str | Callable[..., Any]

# A reply follows an observation directly, as a completion follows its prompt, and is closed by the end token.
_PLAIN_TEMPLATE = (
    "{% for m in messages %}{{ m.content }}"
    "{% if m.role == 'assistant' %}{{ eos_token }}{% elif m.role != 'user' %}{{ '\\n' }}{% endif %}{% endfor %}"
)
_ONLY_IN_EPISODES = (
    "max_turns",
    "max_turn_length",
    "branching",
    "context",
    "environment_timeout",
    "environment_characters",
)


class OptionalDataConfig(DataConfig):
    train: Any = None
    """The training rows. An environment that makes its own prompts needs none."""

    @pydantic.model_validator(mode="before")
    @classmethod
    def _null_is_unset(cls, values: Any) -> Any:
        if isinstance(values, Mapping) and values.get("train") is None:
            return {key: value for key, value in values.items() if key != "train"}
        return values


class AgentConfig(GroupConfig):
    data: OptionalDataConfig = OptionalDataConfig()
    reward_funcs: Several[str | RewardFunction] = ()
    """The reward functions, as for any task. An environment that gives rewards needs none."""
    tools: Several[Code] = ()
    """Functions that the model may call, plain or async, with type hints and a docstring. Each is `file.py:name`, an
    import path or, in Python, the function."""
    environment_factory: Code | dict[str, Code] | None = None
    """As in TRL: makes an object with `reset(**row)`, optionally `get_reward()`, and public methods that are tools. In
    a mapping of several, a row's `environment` column chooses."""
    environment: Code | None = None
    """Makes an object with `reset(seed=)`, which gives `(text, info)`, and `step(text)`, which gives
    `(text, reward, terminated, truncated, info)`."""
    max_turns: PositiveInt | None = None
    """The most assistant turns in an episode. By default only `max_completion_length` limits them."""
    max_tool_calling_iterations: NonNegativeInt | None = None
    """The most turns of an episode whose tool calls are run. By default, all are."""
    max_turn_length: PositiveInt | None = None
    """The most tokens in one turn. `max_completion_length` counts all of an episode's turns and results together."""
    branching: Several[PositiveInt] | None = None
    """The number of siblings at each turn, such as `[4, 2]`; later turns have one. Their product takes the place of
    `num_generations`, and `scale_rewards` is then `none` by default."""
    context: Code | None = None
    """A function from the messages so far to those that the model is shown."""
    environment_timeout: PositiveFloat | None = None
    """The most seconds for a reset, or for the answer to a turn. Past it the episode fails. By default, no limit."""
    environment_threads: bool = True
    """Run each episode's tools and environment on a thread of its own. Otherwise they take turns on the main thread."""
    environment_characters: str | None = None
    """The characters of all observations and actions, for the tokenizer of a model with random weights. By default,
    printable ASCII."""

    @property
    def has_environment(self) -> bool:
        return self.environment is not None or self.environment_factory is not None

    @property
    def plays_episodes(self) -> bool:
        return self.has_environment or bool(self.tools)

    @property
    def siblings(self) -> tuple[int, ...]:
        """The shape of a group's tree. Plain episodes part at the first turn."""
        return self.branching or (self.num_generations,)

    @property
    def forks_environments(self) -> bool:
        return math.prod(self.siblings[1:]) > 1

    @property
    def new_chat_template(self) -> str | None:
        return _PLAIN_TEMPLATE if self.plays_episodes else None

    def fingerprints(self) -> dict[str, str | None]:
        fingerprints = super().fingerprints()
        if any(map(code_fingerprint, self.tools)):
            fingerprints["tools"] = checksum([code_fingerprint(tool) or self._name_code(tool) for tool in self.tools])
        named: dict[str, object] = {
            key: getattr(self, key) for key in ("environment", "environment_factory", "context")
        }
        if isinstance(self.environment_factory, dict):
            named |= {f"environment_factory.{name}": code for name, code in self.environment_factory.items()}
        return fingerprints | {key: code_fingerprint(code) for key, code in named.items()}

    def at_its_heaviest(self) -> Self:
        """An episode's first turn then takes all of its tokens."""
        heaviest = super().at_its_heaviest()
        if not self.plays_episodes:
            return heaviest
        return heaviest.model_copy(update={"max_turns": 1, "max_turn_length": None, "branching": None})

    @pydantic.model_validator(mode="before")
    @classmethod
    def _branching_sets_the_group(cls, values: Any) -> Any:
        given = values.get("branching") if isinstance(values, Mapping) else None
        if not given:
            return values
        try:
            siblings = pydantic.TypeAdapter(Several[PositiveInt]).validate_python(given)
        except pydantic.ValidationError:
            return values  # The field's own check says what is wrong.
        return {"scale_rewards": "none", **values, "num_generations": max(math.prod(siblings), 2)}

    @pydantic.field_validator("branching")
    @classmethod
    def _has_siblings(cls, siblings: tuple[int, ...] | None) -> tuple[int, ...] | None:
        if siblings and math.prod(siblings) < 2:
            raise ValueError("some turn needs at least 2 siblings, or no episode has a baseline.")
        return siblings or None

    @pydantic.field_validator("tools", mode="before")
    @classmethod
    def _none_is_no_tools(cls, tools: object) -> object:
        return () if tools is None else tools

    @pydantic.field_serializer("tools", "environment_factory", "environment", "context")
    def _name_code(self, code: Any) -> Any:
        if isinstance(code, tuple):
            return [self._name_code(each) for each in code]
        if isinstance(code, dict):
            return {name: self._name_code(each) for name, each in code.items()}
        return code if code is None or isinstance(code, str) else passed_in_python(code)

    @pydantic.model_validator(mode="after")
    def _keys_fit_together(self) -> Self:
        if self.environment is not None and self.environment_factory is not None:
            raise ValueError("Set either environment or environment_factory, and not both.")
        if self.data.train is None and (not self.has_environment or isinstance(self.environment_factory, dict)):
            raise ValueError("data.train must be set.")
        if self.data.train is None and self.max_steps is None:
            raise ValueError("max_steps must be set, since without data.train there are no epochs.")
        if self.environment_factory == {}:
            raise ValueError("environment_factory must name at least one environment.")
        for key in _ONLY_IN_EPISODES:
            if getattr(self, key) and not self.plays_episodes:
                raise ValueError(f"{key} has no effect without tools, environment or environment_factory.")
        if self.share_latent == "none" and self.forks_environments:
            raise ValueError("The branches of a tree share their earlier turns, so share_latent cannot be none.")
        return self
