"""Find the reward functions and reward models that a config names."""

from collections.abc import Callable, Sequence
from typing import Any

from jaxprefix.checkpoints import checksum
from jaxprefix.errors import InputError
from jaxprefix.plugins import Finder, file_of, name_of, short_name
from jaxprefix.rollouts import answers
from jaxprefix.rollouts.reward_model import RewardModel, reward_model_fingerprint
from jaxprefix.settings import suggest
from jaxprefix.text import text_fingerprint, user_path

__all__ = ["RewardFunction", "find_rewards", "rewards_fingerprint"]

RewardFunction = Callable[..., Any]


def find_rewards(
    rewards: Sequence[str | RewardFunction], finder: Finder, **model_options: Any
) -> list[RewardFunction | RewardModel]:
    """Turn each name into the function or the model that it stands for. `model_options` go to `RewardModel`."""
    found: list[RewardFunction | RewardModel] = []
    for reward in rewards:
        if not isinstance(reward, str):
            found.append(reward)
        elif _names_a_model(reward):
            found.append(RewardModel(reward, **model_options))
        else:
            found.append(_find_function(reward, finder))
    return found


def rewards_fingerprint(rewards: Sequence[str | RewardFunction]) -> str | None:
    """The fingerprint of the rewards' names, files and models. It is None if no reward has a file or a model."""
    identities = [_identity(reward) for reward in rewards]
    if not any(contents for contents, _ in identities):
        return None
    return checksum(identities)


def _identity(reward: str | RewardFunction) -> tuple[str | None, str]:
    """A reward's contents, if it has any, and its name. Neither depends on where a file or a folder lies."""
    if not isinstance(reward, str):
        return None, name_of(reward)
    if file_of(reward):
        return text_fingerprint(file_of(reward)), short_name(reward)
    if _names_a_model(reward):
        return reward_model_fingerprint(reward), "reward model"
    return None, reward


def _names_a_model(name: str) -> bool:
    """A reward model is a folder, or has a slash in its name as a hub id does."""
    if name in answers.__all__ or file_of(name) or name.endswith(".py"):
        return False
    return user_path(name).is_dir() or "/" in name


def _find_function(name: str, finder: Finder) -> RewardFunction:
    if name in answers.__all__:
        return getattr(answers, name)
    if short_name(name) == name or name.endswith(".py"):
        raise InputError(
            f"reward_funcs: {name!r} is not of the form file.py:function, an import path, a reward model's folder or "
            f"hub id, or one of {', '.join(answers.__all__)}.{suggest(name, answers.__all__)}"
        )
    return finder.function("reward_funcs", name)
