"""Count what becomes of a task's rows and tokens, for `jaxprefix preview` and for the start of a run."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

from jaxprefix.data.order import shared_length
from jaxprefix.data.turns import Marked

__all__ = ["RowCounts", "TokenCounts"]


@dataclasses.dataclass
class RowCounts:
    """The rows of one split that were cut or dropped.

    Attributes:
        split: "train" or "eval".
        total: The number of rows that were read.
        cut: The places of the rows that were cut.
        dropped: The places of the rows that were dropped, by the reason. A reason completes "These rows ...".
    """

    split: str
    total: int
    max_length: int | None = None
    cut: list[str] = dataclasses.field(default_factory=list)
    dropped: dict[str, list[str]] = dataclasses.field(default_factory=dict)

    @property
    def num_dropped(self) -> int:
        return sum(map(len, self.dropped.values()))

    @property
    def metrics(self) -> dict[str, float]:
        return {f"data/{self.split}_rows_cut": len(self.cut), f"data/{self.split}_rows_dropped": self.num_dropped}

    def summary(self) -> str:
        return f"data.{self.split}: {self.total:,} rows, {len(self.cut):,} cut and {self.num_dropped:,} dropped."

    def causes(self) -> Iterator[str]:
        """Yield a sentence for each reason why rows were cut or dropped."""
        events = {f"are longer than max_length={self.max_length} and were cut": self.cut}
        for reason, places in self.dropped.items():
            events[f"{reason} and were dropped"] = places
        for event, places in events.items():
            if places:
                yield f"data.{self.split}: {len(places):,} of {self.total:,} rows {event}, such as {places[0]}."


class TokenCounts(NamedTuple):
    """The tokens of the training sequences.

    Attributes:
        sequences: The number of sequences.
        total: The sum of their lengths.
        learned: The tokens that are in the loss.
        shared: The tokens that repeat the start of another sequence. One tree of all the sequences has the others.
    """

    sequences: int
    total: int
    learned: int
    shared: int

    @classmethod
    def of(cls, sequences: Sequence[Marked]) -> Self:
        # In sorted order, the longest prefix that a sequence shares with any earlier one is shared with its neighbour.
        ordered = sorted((ids for ids, _ in sequences), key=lambda ids: ids.astype("i4").tobytes())
        shared = sum(itertools.starmap(shared_length, itertools.pairwise(ordered)))
        learned = sum(int(scored.sum()) for _, scored in sequences)
        return cls(len(sequences), sum(map(len, ordered)), learned, shared)

    def summary(self) -> str:
        learned = f"{self.learned:,} learned" if self.learned else "all in prompts"
        return f"data.train: {self.sequences:,} sequences of {self.total:,} tokens, {learned}, {self.shared:,} shared."
