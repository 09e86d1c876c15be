"""Bring marked sequences to one length: cut them to a limit, accounting for the rows that changes, and pad them."""

import logging
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from jaxtyping import Bool, Int

from jaxprefix.data import Example
from jaxprefix.data.turns import Marked
from jaxprefix.errors import InputError
from jaxprefix.language.completer import check_ids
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
    usable: Callable[[Iterable[object]], bool],
) -> tuple[list[tuple[Example, list[Marked]]], dict[str, float]]:
    """Tokenize each example, keeping the start of its sequences.

    Args:
        usable: `any` or `all`: how many of a row's sequences must keep a token to learn, or the row is dropped.

    Returns:
        The examples that are left with their sequences, and metrics that count those that were cut and dropped.
    """
    rows = []
    cut = []
    dropped = []
    for example in examples:
        uncut = encode(example)
        kept = [Marked(ids[:max_length], scored[:max_length]) for ids, scored in uncut]
        if not usable(sequence.scored.any() for sequence in kept):
            dropped.append(example.place)
            continue
        if max_length and any(len(sequence.ids) > max_length for sequence in uncut):
            cut.append(example.place)
        for sequence in kept:
            check_ids(arch, sequence.ids, example.place, "the row")
        rows.append((example, [sequence for sequence in kept if sequence.scored.any()]))
    if not examples:
        return rows, {}
    if not rows:
        raise InputError(
            f"{examples[0].place}: neither this row nor any other has an answer within max_length={max_length}."
        )
    message = "data.%s: %d of %d rows %s max_length=%s and were %s, such as %s."
    if cut:
        logger.warning(message, split, len(cut), len(examples), "are longer than", max_length, "cut", cut[0])
    if dropped:
        reason = "have no answer within"
        logger.warning(message, split, len(dropped), len(examples), reason, max_length, "dropped", dropped[0])
    return rows, {f"data/{split}_rows_cut": len(cut), f"data/{split}_rows_dropped": len(dropped)}


def pad_marked(rows: Sequence[Sequence[Marked]], width: int) -> tuple[Int[np.ndarray, "B S"], Bool[np.ndarray, "B S"]]:
    """Every sequence of `rows`, in order, as the tokens and the mask that `score` takes."""
    ids, scored = zip(*(sequence for row in rows for sequence in row), strict=True)
    return pad_rows(ids, width)[0], pad_rows(scored, width)[0].astype(bool)


def prompts_of(rows: Sequence[Sequence[Marked]]) -> list[Int[np.ndarray, " _"]]:
    """The tokens before the first scored one, of every sequence of `rows`."""
    return [ids[: scored.argmax()] for row in rows for ids, scored in row]
