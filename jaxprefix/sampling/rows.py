"""A prefix cache's rows on the host: their tokens, how each was drawn, and what the model made of it."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from jaxtyping import ArrayLike, Int, Shaped

from jaxprefix.errors import InputError
from jaxprefix.models import Architecture, Depths, as_tokens
from jaxprefix.programs import pad_rows
from jaxprefix.programs.trie import depth_first

__all__ = ["Rows", "as_inputs", "checked_rows", "lanes_for", "record_type", "token_ids"]

_KIND_SHIFT = 32


def record_type(depths: Depths) -> np.dtype:
    """What is known of one token. All but its id is 0 unless it was sampled. The last four fields are `Readout`'s."""
    at_each_depth = np.float32, (depths.depth if depths.all_depths else 1,)
    return np.dtype(
        [
            ("id", np.int32),
            ("sampled", bool),
            ("temperature", np.float32),
            ("floor", np.float32),
            ("logprobs", *at_each_depth),
            ("entropy", *at_each_depth),
            ("accuracy", *at_each_depth),
            ("exit_distribution", *at_each_depth),
        ],
        align=True,
    )


def as_inputs(tokens: Int[np.ndarray, "*rows S"], kinds: Int[ArrayLike, "*rows"]) -> Int[np.ndarray, "*rows S"]:
    """Tokens as the index knows them: a row's first also carries its kind, so rows of two kinds share nothing."""
    inputs = tokens.astype(np.int64)
    inputs[..., 0] += np.asarray(kinds, np.int64) << _KIND_SHIFT
    return inputs


def token_ids(inputs: Int[np.ndarray, "..."]) -> tuple[Int[np.ndarray, "..."], Int[np.ndarray, "..."]]:
    """Undo `as_inputs`: give the kinds and the token ids."""
    return np.divmod(inputs, 1 << _KIND_SHIFT)


def checked_rows(arch: Architecture, rows: Any, *, may_be_empty: bool = False) -> list[Int[np.ndarray, " _"]]:
    """Check a caller's ragged token ids."""
    checked = [np.asarray(as_tokens(row, ndim=1)).astype(np.int64) for row in rows]
    for number, row in enumerate(checked):
        if not len(row) and not may_be_empty:
            raise InputError(f"Prompt {number} is empty; a continuation's first token needs one to be predicted from.")
        arch.check_tokens(row[None], first_row=number)
    return checked


def lanes_for(inputs: Sequence[Int[np.ndarray, " _"]], lanes: int) -> Int[np.ndarray, " R"]:
    """Give every lane equally many rows. They are neighbours in depth-first order, and so share the most."""
    dealt = np.zeros(len(inputs), int)
    if lanes > 1:
        tokens, filled = pad_rows(inputs)
        order, _ = depth_first(tokens, filled.sum(axis=1))
        dealt[order] = np.arange(len(inputs)) * lanes // len(inputs)
    return dealt


@dataclasses.dataclass(frozen=True)
class Rows:
    """Ragged rows, padded on the right. Each method returns new ones.

    Attributes:
        records: One of `record_type` for each token.
        kinds: For each row, the number of the first prompt that is conditioned as it is.
        lanes: The lane of the mesh that stores each row.
    """

    records: Shaped[np.ndarray, "R S"]
    lengths: Int[np.ndarray, " R"]
    kinds: Int[np.ndarray, " R"]
    lanes: Int[np.ndarray, " R"]

    @classmethod
    def empty(cls, kinds: Int[np.ndarray, " R"], depths: Depths) -> Self:
        zeros = np.zeros(len(kinds), int)
        return cls(np.zeros((len(kinds), 0), record_type(depths)), zeros, kinds, zeros)

    def __len__(self) -> int:
        return len(self.lengths)

    def inputs(self) -> Int[np.ndarray, "R S"]:
        return as_inputs(self.records["id"], self.kinds)

    def ragged_inputs(self) -> list[Int[np.ndarray, " _"]]:
        return [row[:length] for row, length in zip(self.inputs(), self.lengths, strict=True)]

    def select(self, chosen: Int[np.ndarray, " _"]) -> Self:
        lengths = self.lengths[chosen]
        records = self.records[chosen, : lengths.max(initial=1)]
        return type(self)(records, lengths, self.kinds[chosen], self.lanes[chosen])

    def followed_by(self, others: Sequence[Self]) -> Self:
        """These rows, and then those of all `others`."""
        parts = [self, *others]
        width = max(part.records.shape[1] for part in parts)
        return type(self)(
            records=np.concatenate([part._widened(width) for part in parts]),
            lengths=np.concatenate([part.lengths for part in parts]),
            kinds=np.concatenate([part.kinds for part in parts]),
            lanes=np.concatenate([part.lanes for part in parts]),
        )

    def with_tokens(self, rows: Sequence[Int[np.ndarray, " _"]]) -> Self:
        """Go on with tokens that were not sampled."""
        if not rows:
            return self
        tokens, filled = pad_rows(rows)
        records = np.zeros(tokens.shape, self.records.dtype)
        records["id"] = tokens
        return self.with_records(records, filled.sum(axis=1))

    def with_records(self, records: Shaped[np.ndarray, "R N"], counts: Int[np.ndarray, " R"]) -> Self:
        """Go on with the first `counts` of each row's `records`."""
        lengths = self.lengths + counts
        grown = self._widened(lengths.max())
        rows, places = np.nonzero(np.arange(records.shape[1]) < counts[:, None])
        grown[rows, self.lengths[rows] + places] = records[rows, places]
        return dataclasses.replace(self, records=grown, lengths=lengths)

    def balanced(self, lanes: int) -> Self:
        """Deal the rows anew if a lane has far more than its share. A row that moves must be run again."""
        share = -(-len(self) // lanes)
        if np.bincount(self.lanes).max(initial=0) <= 1.5 * share:
            return self
        return dataclasses.replace(self, lanes=lanes_for(self.ragged_inputs(), lanes))

    def _widened(self, width: int) -> Shaped[np.ndarray, "R width"]:
        records = np.zeros((len(self), width), self.records.dtype)
        records[:, : self.records.shape[1]] = self.records
        return records
