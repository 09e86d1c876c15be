"""The record of an episode: one line of `trajectories.jsonl`, which a run writes and `policy_gradient` reads."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, Self

import numpy as np
import pydantic
from pydantic import Field

from jaxprefix.errors import InputError

__all__ = ["TRAJECTORIES", "Episode", "Turn", "grouped"]

TRAJECTORIES = "trajectories.jsonl"

# A sampler's rounding may leave a certain token's log-probability just above 0. A probability is further above.
_ROUNDING = 1e-3

_Number = Annotated[float, Field(allow_inf_nan=False)]
_TokenId = Annotated[int, Field(ge=0, lt=2**31)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Turn:
    """One reply of the model, under the very ids that it was sampled under.

    Attributes:
        prompt_ids: All that the model saw before this turn.
        output_ids: The tokens that it sampled, with the end token if it wrote one.
        logprobs: The log-probability that the sampler gave each of `output_ids`, if it was recorded.
        reward: What the environment gave for this turn.
        advantage: The advantage of this turn's tokens. Without one, it follows from the rewards of the group.
        weight: How much this turn counts in the loss, where a turn of a plain episode counts 1. At 0 it is not learned.
        node: A name for this turn within its group. Episodes that branched after it give it the same name, and the
            turn is then learned once, with its `weight`.
    """

    prompt_ids: Annotated[Sequence[_TokenId], Field(min_length=1)]
    output_ids: Sequence[_TokenId]
    logprobs: Sequence[Annotated[_Number, Field(le=_ROUNDING)]] | None = None
    reward: _Number | None = None
    advantage: _Number | None = None
    weight: Annotated[_Number, Field(ge=0)] | None = None
    node: int | str | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Episode:
    """One try at a task, from its prompt to its last turn.

    Attributes:
        step: The training step that sampled it.
        group: Episodes of the same step and group tried the same task, and are compared with each other.
        reward: The episode's return, which includes the rewards of its turns. It is None if there is none.
        messages: The whole conversation, with the prompt.
        turns: The model's replies, in order. A record from elsewhere may have only `messages`.
        failure: Why the episode ended without a reward, such as a time-out.
    """

    step: int | None = None
    group: int | str
    reward: _Number | None
    messages: Sequence[dict[str, Any]] = ()
    turns: Sequence[Turn] = ()
    failure: str | None = None

    def as_json(self) -> dict[str, Any]:
        """The episode's line, ready for `json.dumps`. Arrays become lists, and unset fields are left out."""
        line = _plain_fields(self)
        line["reward"] = line.get("reward")
        line["messages"] = list(self.messages)
        line["turns"] = [_plain_fields(turn) for turn in self.turns]
        return line

    @classmethod
    def from_json(cls, line: Mapping[str, Any], place: str) -> Self:
        """Check and read a parsed line. Keys of other names are ignored, and a null `messages` or `turns` is empty.

        Raises:
            InputError: The line is malformed. The message begins with `place`.
        """
        given = {key: value for key, value in line.items() if value is not None or key not in ("messages", "turns")}
        try:
            episode = _EPISODE.validate_python(given)
        except pydantic.ValidationError as error:
            raise InputError(f"{place}: {_explain(error.errors()[0])}") from None
        for number, turn in enumerate(episode.turns):
            if turn.logprobs is not None and len(turn.logprobs) != len(turn.output_ids):
                raise InputError(
                    f"{place}: turns[{number}] has {len(turn.output_ids)} output_ids but {len(turn.logprobs)} logprobs."
                )
        return episode


_EPISODE: pydantic.TypeAdapter = pydantic.TypeAdapter(Episode)


def grouped(episodes: Iterable[Episode]) -> list[list[int]]:
    """The numbers of the episodes in each group, with the groups in the order of their first episodes."""
    groups: dict[tuple, list[int]] = {}
    for number, episode in enumerate(episodes):
        groups.setdefault((episode.step, episode.group), []).append(number)
    return list(groups.values())


def _plain_fields(record: Episode | Turn) -> dict[str, Any]:
    """The fields that are set, apart from the lists of messages and turns, as Python's own numbers and lists."""
    fields = {}
    for name, value in vars(record).items():
        if value is not None and name not in ("messages", "turns"):
            fields[name] = np.asarray(value).tolist()
    return fields


def _explain(details: Mapping[str, Any]) -> str:
    """Turn one of pydantic's errors into a sentence that names the field, such as `turns[2].logprobs[0]`."""
    fields = {field.name for field in (*dataclasses.fields(Episode), *dataclasses.fields(Turn))}
    path = ""
    for part in details["loc"]:
        if isinstance(part, int):
            path += f"[{part}]"
        elif part in fields:
            path += f".{part}"
    path = path.removeprefix(".")
    if details["type"] == "missing":
        return f"{path} is missing."
    if path.endswith(("group", "node")):
        return f"{path} must be a whole number or text, got {details['input']!r:.80}."
    return f"{path}: {details['msg']}, got {details['input']!r:.80}."
