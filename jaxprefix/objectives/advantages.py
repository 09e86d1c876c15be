"""Turn the rewards of groups of completions into advantages, on the host."""

from typing import Literal

import numpy as np
from jaxtyping import ArrayLike, Float

from jaxprefix.errors import InputError

__all__ = ["RewardScale", "group_advantages", "leave_one_out_advantages", "mean_and_std"]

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
    mean, std = mean_and_std(values)
    divisors = {"group": std[:, None] + _EPSILON, "batch": mean_and_std(values.ravel())[1] + _EPSILON, "none": 1}
    if scale not in divisors:
        raise InputError(f"scale must be 'group', 'batch' or 'none', got {scale!r}.")
    return np.nan_to_num((values - mean[:, None]) / divisors[scale]).astype(np.float32)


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


def _as_groups(rewards: ArrayLike) -> Float[np.ndarray, "groups n"]:
    values = np.asarray(rewards, float)
    if values.ndim != 2:
        raise InputError(f"The rewards must have one row for each prompt, but have the shape {values.shape}.")
    return values
