"""A prefix cache whose unit is a turn: any turn may follow any earlier one, and may see any tokens."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Int, Shaped

from jaxprefix.binding import Model
from jaxprefix.kernels.filters import Filters
from jaxprefix.programs import Replay
from jaxprefix.programs.replay import rearranged
from jaxprefix.sampling.cache import PrefixCache, Turn, replay_of, reserve, rows_of
from jaxprefix.sampling.rows import Rows
from jaxprefix.sampling.scheduler import Request, sample_turn
from jaxprefix.sampling.scoring import score_turn
from jaxprefix.sampling.step import Sampler
from jaxprefix.sampling.stops import Stops
from jaxprefix.sampling.storage import Storage

__all__ = ["TurnCache", "TurnStart"]


class TurnStart(NamedTuple):
    """Where a turn begins.

    Attributes:
        prompt: All that the model sees before the turn.
        row: The row of the opened cache whose lane, conditioning and random numbers the turn has.
        parent: The number of the turn that it follows, if any.
    """

    prompt: Sequence[int]
    row: int
    parent: int | None = None


class _Stored(NamedTuple):
    """A turn's whole row, whose first `inherited` records are its parent's. `drawn` counts its ancestors' draws too."""

    start: TurnStart
    records: Shaped[np.ndarray, " S"]
    inherited: int
    drawn: int


class TurnCache:
    """Numbers turns in the order in which they are added, and runs each distinct prefix of them all once.

    Args:
        cache, storage: From `open_cache`, with a row for each sequence of random numbers.
    """

    def __init__(self, cache: PrefixCache, storage: Storage) -> None:
        self._cache = cache
        self._storage = storage
        self._opened = rows_of(cache)
        self._turns: list[_Stored] = []

    def __len__(self) -> int:
        return len(self._turns)

    def generate(self, starts: Sequence[TurnStart], limits: Sequence[int], sampler: Sampler, stops: Stops) -> Turn:
        """Add a sampled turn for each of `starts`. What it draws does not depend on the turns drawn with it."""
        rows = self._rows_of_prompts(starts)
        request = Request(
            rows.ragged_inputs(),
            rows.lanes,
            np.array(limits),
            stops,
            numbers=np.array([start.row for start in starts]),
            first_steps=np.array([self._drawn_before(start) for start in starts]),
        )
        reserve(self._storage, rows, request.limits)
        with self._storage.in_use():
            records, lengths = sample_turn(self._storage, request, sampler)
        for start, own, length in zip(starts, records, lengths, strict=True):
            self._add(start, own[:length])
        return Turn(records["id"], lengths, records["logprobs"][..., -1], records["entropy"][..., -1])

    def follow(
        self, starts: Sequence[TurnStart], outputs: Sequence[Sequence[int]], temperature: float, filters: Filters
    ) -> None:
        """Add turns as if `generate` had drawn these `outputs`. A parent may be among the turns before its child."""
        rows = self._rows_of_prompts(starts)
        reserve(self._storage, rows, np.array([len(output) for output in outputs]))
        with self._storage.in_use():
            records = score_turn(self._storage, rows, outputs, temperature, filters)
        for start, own, output in zip(starts, records, outputs, strict=True):
            self._add(start, own[: len(output)])

    def replay(self, model: Model, paths: Sequence[Sequence[int]], width: int) -> tuple[Replay, int]:
        """Read out each path of turns as one row of only its sampled tokens, `[paths, width]`. This runs nothing.

        A turn that lies on several paths gets the sum of their cotangents.

        Returns:
            The replay, and the tokens that would be run if each turn that no other continues were run apart.
        """
        holders = self._holders()
        whole, row_of_turn = np.unique(holders, return_inverse=True)
        rows = self._rows([self._turns[turn].records for turn in whole], [self._turns[turn].start for turn in whole])
        replay = replay_of(self._cache, rows, model)

        mask = np.zeros((len(paths), width), bool)
        sources: list[int] = []
        for number, path in enumerate(paths):
            filled = len(sources)
            for turn in path:
                first = row_of_turn[turn] * rows.records.shape[1]
                stored = self._turns[turn]
                sources += range(first + len(stored.start.prompt), first + len(stored.records))
            mask[number, : len(sources) - filled] = True
        places: Any = ..., *np.unravel_index(np.array(sources, int), rows.records.shape)

        def cut(readout: np.ndarray) -> np.ndarray:
            values = np.zeros((*readout.shape[:-2], *mask.shape), np.float32)
            values[..., mask] = readout[places]
            return values

        def spread(values: np.ndarray) -> np.ndarray:
            cotangent = np.zeros(replay.logprobs.shape, np.float32)
            np.add.at(cotangent, places, values[..., mask])
            return cotangent

        unshared = int((rows.lengths - 1).sum())
        return rearranged(replay, cut, lambda cotangent: jax.tree.map(spread, cotangent)), unshared

    def _drawn_before(self, start: TurnStart) -> int:
        return 0 if start.parent is None else self._turns[start.parent].drawn

    def _add(self, start: TurnStart, sampled: Shaped[np.ndarray, " N"]) -> None:
        """The parent's records are kept as far as the prompt has its tokens, so the gradient sees them as one path."""
        prompt = self._as_records(start.prompt)
        inherited = 0
        if start.parent is not None:
            earlier = self._turns[start.parent].records[: len(prompt)]
            inherited = int(np.logical_and.accumulate(earlier["id"] == prompt["id"][: len(earlier)]).sum())
            prompt[:inherited] = earlier[:inherited]
        records = np.zeros(len(prompt) + len(sampled), prompt.dtype)
        records[: len(prompt)] = prompt
        records[len(prompt) :] = sampled
        self._turns.append(_Stored(start, records, inherited, self._drawn_before(start) + len(sampled)))

    def _holders(self) -> Int[np.ndarray, " turns"]:
        """For each turn, the last of a line of turns that only append to it. That one's row holds them all."""
        holders = np.arange(len(self._turns))
        for turn in reversed(range(len(self._turns))):
            stored = self._turns[turn]
            parent = stored.start.parent
            if parent is not None and stored.inherited == len(self._turns[parent].records):
                holders[parent] = holders[turn]
        return holders

    def _as_records(self, ids: Sequence[int]) -> Shaped[np.ndarray, " S"]:
        records = np.zeros(len(ids), self._opened.records.dtype)
        records["id"] = ids
        return records

    def _rows_of_prompts(self, starts: Sequence[TurnStart]) -> Rows:
        return self._rows([self._as_records(start.prompt) for start in starts], starts)

    def _rows(self, ragged: Sequence[Shaped[np.ndarray, " _"]], starts: Sequence[TurnStart]) -> Rows:
        lengths = np.array([len(row) for row in ragged])
        records = np.zeros((len(ragged), lengths.max()), self._opened.records.dtype)
        for number, row in enumerate(ragged):
            records[number, : len(row)] = row
        opened = [start.row for start in starts]
        return Rows(records, lengths, self._opened.kinds[opened], self._opened.lanes[opened])
