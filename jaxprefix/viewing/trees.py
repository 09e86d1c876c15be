"""Merge a group's episodes into a tree of turns, and decode each turn's ids for display."""

import dataclasses
import json
import math
import statistics
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from jaxprefix.data import Tokenizer
from jaxprefix.data.order import shared_length
from jaxprefix.rollouts.trajectories import Episode, Turn

__all__ = ["Branch", "Piece", "tree_of"]

_MAX_BYTES_IN_A_CHARACTER = 4


class Piece(NamedTuple):
    """The text of a sampled token, or of the few that make one character, and its probability if that is known."""

    text: str
    probability: float | None = None


@dataclasses.dataclass
class Branch:
    """A turn, with the turns that followed it. Episodes that saw and wrote the same tokens share one branch.

    Attributes:
        shown: The text that the model was given since its previous turn. At the root, what all episodes begin with.
        written: What the model sampled.
        rewritten_from: If the history was rewritten, the number of its tokens that stayed. `shown` follows those.
        turns: The record of this turn in each episode that has it.
        endings: The episodes that end here, by their numbers in the group.
    """

    shown: str
    written: list[Piece] = dataclasses.field(default_factory=list)
    rewritten_from: int | None = None
    turns: list[Turn] = dataclasses.field(default_factory=list)
    endings: dict[int, Episode] = dataclasses.field(default_factory=dict)
    children: dict[Any, "Branch"] = dataclasses.field(default_factory=dict)

    @property
    def is_learned(self) -> bool:
        return any(turn.weight != 0 for turn in self.turns)

    def mean(self, field: str) -> float | None:
        """The mean of a field of `Turn` over the episodes that recorded it."""
        values = [getattr(turn, field) for turn in self.turns if getattr(turn, field) is not None]
        return statistics.fmean(values) if values else None

    def chain(self) -> Iterator["Branch"]:
        """This branch and its descendants, up to the first at which episodes part."""
        branch = self
        yield branch
        while len(branch.children) == 1 and not branch.endings:
            (branch,) = branch.children.values()
            yield branch


def tree_of(episodes: Sequence[Episode], tokenizer: Tokenizer) -> Branch:
    """The tree of one group. An episode that has no turns is shown by its messages."""
    prompts = [list(episode.turns[0].prompt_ids) for episode in episodes if episode.turns]
    common = prompts[0][: min(shared_length(prompts[0], prompt) for prompt in prompts)] if prompts else []
    root = Branch(tokenizer.decode(common, special=True))
    for number, episode in enumerate(episodes):
        if episode.turns:
            last = _add_turns(root, common, episode.turns, tokenizer)
        else:
            last = _add_messages(root, episode.messages)
        last.endings[number] = episode
    return root


def _add_turns(branch: Branch, history: list[int], turns: Iterable[Turn], tokenizer: Tokenizer) -> Branch:
    """Add the turns below `branch`, whose tokens end with `history`, and return the branch of the last."""
    for turn in turns:
        kept = shared_length(history, turn.prompt_ids)
        key = (kept, tuple(turn.prompt_ids[kept:]), tuple(turn.output_ids))
        if key not in branch.children:
            shown = tokenizer.decode(turn.prompt_ids[kept:], special=True)
            rewritten_from = kept if kept < len(history) else None
            branch.children[key] = Branch(shown, _pieces(turn, tokenizer), rewritten_from)
        branch = branch.children[key]
        branch.turns.append(turn)
        history = [*turn.prompt_ids, *turn.output_ids]
    return branch


def _add_messages(branch: Branch, messages: Iterable[dict[str, Any]]) -> Branch:
    for message in messages:
        text = f"{message.get('role')}: {message.get('content') or ''}"
        if message.get("tool_calls"):
            text += json.dumps(message["tool_calls"], ensure_ascii=False)
        branch = branch.children.setdefault(text, Branch(text))
    return branch


def _pieces(turn: Turn, tokenizer: Tokenizer) -> list[Piece]:
    """Decode each token after the ones before it, since a tokenizer may drop the space at the start of a text."""
    pieces = []
    before = list(turn.prompt_ids[-1:])
    start = 0
    for stop in range(1, len(turn.output_ids) + 1):
        ids = list(turn.output_ids[start:stop])
        text = tokenizer.decode(before + ids, special=True)
        can_go_on = stop < len(turn.output_ids) and len(ids) < _MAX_BYTES_IN_A_CHARACTER
        if text.endswith("\N{REPLACEMENT CHARACTER}") and can_go_on:
            continue
        text = text.removeprefix(tokenizer.decode(before, special=True))
        pieces.append(Piece(text, math.exp(sum(turn.logprobs[start:stop])) if turn.logprobs else None))
        before = ids
        start = stop
    return pieces
