"""Bring marked sequences to one length: cut them to a limit, accounting for the rows that changes, and pad them."""

import logging
from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import Bool, Int

from jaxprefix.data import Example
from jaxprefix.data.turns import Marked
from jaxprefix.errors import InputError
from jaxprefix.language.completer import check_ids
from jaxprefix.language.counts import RowCounts
from jaxprefix.models import Architecture
from jaxprefix.programs import pad_rows

__all__ = ["encode_within", "pad_marked", "prompts_of"]

logger = logging.getLogger(__name__)


def encode_within(
    arch: Architecture,
    max_length: int | None,
    split: str,
    examples: Sequence[Example],
    encode: Callable[[Example], list[Marked]],
    reason_to_drop: Callable[[list[Marked]], str | None],
) -> tuple[list[tuple[Example, list[Marked]]], RowCounts]:
    """Tokenize each example, keeping the start of its sequences.

    Args:
        reason_to_drop: Says why a row with these sequences, which have been cut, is of no use; or gives None.

    Returns:
        The examples that are left with their sequences, and the counts of those that were cut and dropped.
    """
    rows = []
    counts = RowCounts(split, len(examples), max_length)
    for example in examples:
        uncut = encode(example)
        kept = [_cut(sequence, max_length) for sequence in uncut]
        has_marks = any(sequence.scored.any() for sequence in uncut)
        reason = reason_to_drop(kept) if has_marks else "have no token to learn"
        if reason:
            counts.dropped.setdefault(reason, []).append(example.place)
            continue
        if max_length and any(len(sequence.ids) > max_length for sequence in uncut):
            counts.cut.append(example.place)
        for sequence in kept:
            check_ids(arch, sequence.ids, example.place, "the row")
        rows.append((example, [sequence for sequence in kept if sequence.scored.any()]))
    if examples and not rows:
        reasons = ", or ".join(counts.dropped)
        raise InputError(f"{examples[0].place}: neither this row nor any other can be used, since they {reasons}.")
    for cause in counts.causes():
        logger.warning("%s", cause)
    return rows, counts


def _cut(sequence: Marked, length: int | None) -> Marked:
    return sequence._replace(ids=sequence.ids[:length], scored=sequence.scored[:length])


def pad_marked(rows: Sequence[Sequence[Marked]], width: int) -> tuple[Int[np.ndarray, "B S"], Bool[np.ndarray, "B S"]]:
    """Every sequence of `rows`, in order, as the tokens and the mask that `score` takes."""
    ids, scored = zip(*(sequence for row in rows for sequence in row), strict=True)
    return pad_rows(ids, width)[0], pad_rows(scored, width)[0].astype(bool)


def prompts_of(rows: Sequence[Sequence[Marked]]) -> list[Int[np.ndarray, " _"]]:
    """The tokens before the first scored one, of every sequence of `rows`."""
    return [ids[: scored.argmax()] for row in rows for ids, scored in row]
