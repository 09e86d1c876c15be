"""A batch of episodes as trees of turns, and what is logged of them."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Literal, Self

import numpy as np
from jaxtyping import Float, Int

from jaxprefix.data.messages import Message
from jaxprefix.language.completer import Completion
from jaxprefix.rollouts.environments import Answer, Session
from jaxprefix.rollouts.transcripts import Transcript

__all__ = ["Leaves", "Node"]

Ending = Literal["finished", "overflow", "exhausted", "failed", "timed_out"]


@dataclasses.dataclass(eq=False)
class Node:
    """One turn of the model's, which is filled in as it is sampled and answered.

    A batch has a row for each leaf of its full trees. A node has the rows of all leaves below it, also if its episode
    ends before it could branch. So a mean over the rows weights each node by the probability of the path to it.

    Attributes:
        transcript: What the model saw. It is None if the environment could not be reset.
        limit: The most tokens that the turn may have.
        number: The turn's number in the cache, once it is sampled.
        ending: Why no turn follows this one, if none does.
        rewards: What the environment gave for the whole episode, by name, if this is its last turn.
    """

    rows: range
    parent: Self | None
    session: Session
    transcript: Transcript = None  # type: ignore[assignment]
    limit: int = 0
    number: int | None = None
    completion: Completion = None  # type: ignore[assignment]
    logprobs: Float[np.ndarray, " n"] = None  # type: ignore[assignment]
    reply: Message = None  # type: ignore[assignment]
    answer: Answer | None = None
    ending: Ending | None = None
    failure: str | None = None
    rewards: dict[str, float | None] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        self.depth: int = self.parent.depth + 1 if self.parent else 0

    @property
    def path(self) -> list["Node"]:
        """The sampled turns from the first to this one."""
        earlier = self.parent.path if self.parent else []
        return earlier if self.number is None else [*earlier, self]

    @property
    def messages(self) -> list[Message]:
        """The conversation up to and including this turn."""
        return [*self.transcript.messages, self.reply] if self.path else []

    def as_completion(self) -> Completion:
        """The episode that ends here. Its ids are only those that were sampled, and its text is its last reply's."""
        path = self.path
        return Completion(
            ids=[token for node in path for token in node.completion.ids],
            text=self.reply["content"],
            truncated=any(node.completion.truncated for node in path),
            entropy=sum(node.completion.entropy for node in path),
            messages=self.messages[len(path[0].transcript.messages) :],
            environment=self.session.environment,
        )


class Leaves:
    """The last turns of a batch's episodes, in the order of their rows.

    Attributes:
        scorable: Those that have not failed.
        owners: For each row, the place of its episode in `scorable`, or -1 if it failed.
    """

    def __init__(self, nodes: list[Node]) -> None:
        self._leaves = sorted((node for node in nodes if node.ending), key=lambda node: node.rows.start)
        self.scorable = [leaf for leaf in self._leaves if not leaf.failure]
        self.owners: Int[np.ndarray, " B"] = np.full(self._leaves[-1].rows.stop, -1)
        for number, leaf in enumerate(self.scorable):
            self.owners[leaf.rows.start : leaf.rows.stop] = number

    @classmethod
    def joined(cls, batches: Sequence[Self]) -> Self:
        """The leaves of several batches that have a row for each. They are renumbered."""
        leaves = [leaf for batch in batches for leaf in batch]
        for row, leaf in enumerate(leaves):
            leaf.rows = range(row, row + 1)
        return cls(leaves)

    def __iter__(self) -> Iterator[Node]:
        return iter(self._leaves)

    def by_row(self) -> list[Node]:
        return [leaf for leaf in self._leaves for _ in leaf.rows]

    def metrics(self, *, has_tools: bool) -> dict[str, float]:
        """Means over the rows, under TRL's names where it has any."""
        leaves = self.by_row()
        paths = [leaf.path for leaf in leaves]
        later_turns = [node.transcript.is_rewritten for path in paths for node in path[1:]]
        endings = [leaf.ending for leaf in leaves]
        metrics = {
            "rollout/turns_mean": float(np.mean([len(path) for path in paths])),
            "rollout/fork_frac": sum(later_turns) / max(len(later_turns), 1),
            "rollout/overflow_frac": endings.count("overflow") / len(leaves),
            "rollout/failure_frac": float(np.mean(self.owners < 0)),
            "rollout/timeout_frac": endings.count("timed_out") / len(leaves),
        }
        if has_tools:
            answered = [(node.reply, node.answer) for path in paths for node in path if node.answer]
            calls = sum(len(reply.get("tool_calls", ())) for reply, _ in answered)
            metrics["tools/call_frequency"] = calls / len(leaves)
            metrics["tools/failure_frequency"] = sum(answer.failures for _, answer in answered) / max(calls, 1)
            metrics["tools/loop_exhausted_frac"] = endings.count("exhausted") / len(leaves)
        return metrics
