"""Decide what recorded episodes teach: the advantage and the weight of each of their tokens."""

import collections
import dataclasses
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float

from jaxprefix.data.turns import Marked
from jaxprefix.errors import InputError
from jaxprefix.objectives.advantages import RewardScale, group_advantages
from jaxprefix.rollouts.trajectories import Episode, Turn, grouped

__all__ = ["Lesson", "LossInputs", "joined", "lessons_of"]


@dataclasses.dataclass(frozen=True)
class Lesson:
    """What one episode teaches.

    Attributes:
        group: The number of the episode's group.
        advantage: That of the whole episode, from its reward.
        turns: The turns that are learned, each with an advantage and a weight. An episode of only messages has none.
    """

    group: int
    advantage: float | None
    turns: list[Turn]

    @property
    def has_advantage(self) -> bool:
        return any(turn.advantage for turn in self.turns) if self.turns else bool(self.advantage)

    @property
    def has_logprobs(self) -> bool:
        return bool(self.turns) and all(turn.logprobs for turn in self.turns)


class LossInputs(NamedTuple):
    """The constants of `PolicyLoss`, for each episode's learned tokens in order. An unknown log-probability is NaN."""

    old_logprobs: Float[np.ndarray, "episodes R"]
    advantages: Float[np.ndarray, "episodes R"]
    mask: Bool[np.ndarray, "episodes R"]
    weights: Float[np.ndarray, "episodes R"]

    @classmethod
    def of(cls, lessons: Sequence[Lesson], lengths: Sequence[int], width: int, max_length: int | None) -> Self:
        """`lengths` are the numbers of learned tokens that are left once each sequence is cut at `max_length`."""
        mask = np.arange(width) < np.array(lengths)[:, None]
        old_logprobs = np.full(mask.shape, np.nan, np.float32)
        advantages = np.zeros(mask.shape, np.float32)
        weights = mask.astype(np.float32)
        for row, lesson in enumerate(lessons):
            if not lesson.turns:
                advantages[row, mask[row]] = lesson.advantage
            start = 0
            for turn in lesson.turns:
                room = max(max_length - len(turn.prompt_ids), 0) if max_length else None
                stop = start + len(turn.output_ids[:room])
                advantages[row, start:stop] = turn.advantage
                weights[row, start:stop] = turn.weight
                if turn.logprobs:
                    old_logprobs[row, start:stop] = turn.logprobs[:room]
                start = stop
        return cls(old_logprobs, advantages, mask, weights)


def lessons_of(episodes: Sequence[Episode], places: Sequence[str], scale: RewardScale) -> list[Lesson | None]:
    """The lesson of each episode, or None for one that has no reward or no turn to learn.

    An episode's advantage is GRPO's, in groups of any size. An episode without a reward is in no one's baseline.
    """
    groups = grouped(episodes)
    rewards = np.full((len(groups), max(map(len, groups))), np.nan)
    for group, numbers in enumerate(groups):
        rewards[group, : len(numbers)] = np.array([episodes[number].reward for number in numbers], float)
    advantages = group_advantages(rewards, scale)

    lessons: list[Lesson | None] = [None] * len(episodes)
    for group, numbers in enumerate(groups):
        sharers = _count_sharers((places[number], episodes[number]) for number in numbers)
        for member, number in enumerate(numbers):
            episode = episodes[number]
            advantage = None if episode.reward is None else float(advantages[group, member])
            turns = _learned_turns(episode, advantage, sharers)
            if turns or (advantage is not None and not episode.turns):
                lessons[number] = Lesson(group, advantage, turns)
    return lessons


def joined(rows: Iterable[Marked]) -> list[Marked]:
    """Merge each sequence into the next, if that one's marks begin after it. The marked tokens keep their order."""
    merged: list[Marked] = []
    for row in rows:
        prompt = row.ids[: row.scored.argmax()]
        if merged and np.array_equal(merged[-1].ids, prompt[: len(merged[-1].ids)]):
            earlier = merged.pop()
            row.scored[: len(earlier.ids)] = earlier.scored
        merged.append(row)
    return merged


def _learned_turns(episode: Episode, episode_advantage: float | None, sharers: collections.Counter) -> list[Turn]:
    """A turn that episodes share stays in each with an equal part of its weight, so any of them can make a batch."""
    turns = []
    for turn in episode.turns:
        if not _is_learned(turn, episode):
            continue
        advantage = episode_advantage if turn.advantage is None else turn.advantage
        weight = 1.0 if turn.weight is None else turn.weight
        if turn.node is not None:
            weight /= sharers[turn.node]
        turns.append(dataclasses.replace(turn, advantage=advantage, weight=weight))
    return turns


def _is_learned(turn: Turn, episode: Episode) -> bool:
    has_advantage = turn.advantage is not None or episode.reward is not None
    return has_advantage and turn.weight != 0 and bool(turn.output_ids)


def _count_sharers(group: Iterable[tuple[str, Episode]]) -> collections.Counter:
    """Count the episodes that learn each node, and refuse a name that stands for two different turns."""
    counts: collections.Counter = collections.Counter()
    first_seen: dict[int | str, tuple[str, Turn]] = {}
    for place, episode in group:
        for turn in episode.turns:
            if turn.node is None:
                continue
            first_place, first = first_seen.setdefault(turn.node, (place, turn))
            if (turn.prompt_ids, turn.output_ids) != (first.prompt_ids, first.output_ids):
                raise InputError(
                    f"{place}: the node {turn.node!r} has other tokens here than at {first_place}. Within a group, a "
                    "node must name one sampled turn."
                )
            counts[turn.node] += _is_learned(turn, episode)
    return counts
