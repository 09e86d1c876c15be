"""Turn the rewards of groups of completions into advantages, on the host."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np
from jaxtyping import ArrayLike, Float

from jaxprefix.errors import InputError

__all__ = ["RewardScale", "branching_advantages", "group_advantages", "leave_one_out_advantages", "mean_and_std"]

RewardScale = Literal["group", "batch", "none"]

_EPSILON = 1e-4


def mean_and_std(rewards: Float[np.ndarray, "... n"]) -> tuple[Float[np.ndarray, "..."], Float[np.ndarray, "..."]]:
    """The mean and sample deviation of the rewards that are not NaN; 0 where there are too few.

    Equal rewards give exactly their value and exactly 0, since the sums are taken of differences from one of them.
    """
    count = (~np.isnan(rewards)).sum(axis=-1)
    pivot = np.nan_to_num(np.fmax.reduce(rewards, axis=-1))
    mean = pivot + np.nansum(rewards - pivot[..., None], axis=-1) / np.maximum(count, 1)
    variance = np.nansum((rewards - mean[..., None]) ** 2, axis=-1) / np.maximum(count - 1, 1)
    return mean, np.sqrt(variance)


def group_advantages(
    rewards: Float[ArrayLike, "groups n"], scale: RewardScale = "group"
) -> Float[np.ndarray, "groups n"]:
    """GRPO's advantages: each reward less the mean of its group.

    Args:
        rewards: One row for each prompt. A NaN is an unscored completion, whose advantage is 0.
        scale: Divide by the standard deviation, plus 1e-4, of the "group" or of the "batch"; or "none".

    Example:
        >>> jp.objectives.group_advantages([[1.0, 0.0], [1.0, 1.0]], scale="none").tolist()
        [[0.5, -0.5], [0.0, 0.0]]
    """
    values = _as_groups(rewards)
    centred = values - mean_and_std(values)[0][:, None]
    return np.nan_to_num(centred / _divisor(values, scale)).astype(np.float32)


def leave_one_out_advantages(
    rewards: Float[ArrayLike, "groups n"], *, normalize: bool = False
) -> Float[np.ndarray, "groups n"]:
    """RLOO's advantages: each reward less the mean of the others in its group. That baseline adds no bias.

    Args:
        rewards: One row for each prompt. A NaN is an unscored completion. Its advantage is 0, and so is that of a
            completion with no scored sibling.
        normalize: Give the advantages of the whole batch the mean 0 and the standard deviation 1.

    Example:
        >>> jp.objectives.leave_one_out_advantages([[1.0, 0.0, 0.0]]).tolist()
        [[1.0, -0.5, -0.5]]
    """
    values = _as_groups(rewards)
    count = (~np.isnan(values)).sum(axis=1, keepdims=True)
    centred = values - mean_and_std(values)[0][:, None]
    advantages = np.where(count > 1, centred * count / np.maximum(count - 1, 1), np.nan)
    if normalize:
        mean, std = mean_and_std(advantages.ravel())
        advantages = (advantages - mean) / (std + _EPSILON)
    return np.nan_to_num(advantages).astype(np.float32)


def branching_advantages(
    returns: Float[ArrayLike, "groups n"], siblings: Sequence[int], scale: RewardScale = "none"
) -> Float[np.ndarray, "groups n levels"]:
    """The advantages in a tree of turns: the mean return below each turn, less the mean of that among its siblings.

    The result has, for each leaf, the advantage of its ancestor at each level. A turn without siblings has that of its
    parent. The mean over leaves of the sum of advantage times log-probability then has an unbiased gradient.

    Args:
        returns: Each tree's leaves in depth-first order. An episode that ends early fills the places of all the leaves
            that it would have had. A NaN is an unscored leaf.
        siblings: How many children each turn has, level by level. Their product is `n`.
        scale: As in `group_advantages`. Only "none" is unbiased.

    Example:
        >>> jp.objectives.branching_advantages([[1.0, 0.0, 0.0, 0.0]], siblings=[2, 2]).tolist()
        [[[0.5, 1.0], [0.5, -1.0], [-0.5, 0.0], [-0.5, 0.0]]]
    """
    leaves = _as_groups(returns)
    if leaves.shape[1] != math.prod(siblings):
        raise InputError(f"A tree of {list(siblings)} has {math.prod(siblings)} leaves, got {leaves.shape[1]} returns.")
    # The value of every turn, from the leaves up, with a row for each set of siblings.
    levels = []
    values = leaves
    for count in reversed(siblings):
        levels.append(values.reshape(-1, count))
        values = np.where(np.isnan(levels[-1]).all(axis=1), np.nan, mean_and_std(levels[-1])[0])

    advantages = np.nan_to_num(values)
    by_level = []
    for level in reversed(levels):
        if level.shape[1] > 1:
            advantages = leave_one_out_advantages(level).ravel()
        by_level.append(advantages.repeat(leaves.size // level.size).reshape(leaves.shape) / _divisor(leaves, scale))
    return np.stack(by_level, axis=-1).astype(np.float32)


def _divisor(rewards: Float[np.ndarray, "groups n"], scale: RewardScale) -> Float[np.ndarray, "..."] | float:
    if scale == "group":
        return mean_and_std(rewards)[1][:, None] + _EPSILON
    if scale == "batch":
        return mean_and_std(rewards.ravel())[1] + _EPSILON
    if scale != "none":
        raise InputError(f"scale must be 'group', 'batch' or 'none', got {scale!r}.")
    return 1.0


def _as_groups(rewards: ArrayLike) -> Float[np.ndarray, "groups n"]:
    values = np.asarray(rewards, float)
    if values.ndim != 2:
        raise InputError(f"The rewards must have one row for each prompt, but have the shape {values.shape}.")
    return values
