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
) -> tuple[list[list[Marked]], dict[str, float]]:
    """Tokenize each example, keeping the start of its sequences.

    Args:
        usable: `any` or `all`: how many of a row's sequences must keep a token to learn, or the row is dropped.

    Returns:
        The rows that are left, and metrics that count those that were cut and dropped.
    """
    rows, places = [], {"cut": list[str](), "dropped": list[str]()}
    for example in examples:
        whole = encode(example)
        kept = [Marked(ids[:max_length], scored[:max_length]) for ids, scored in whole]
        if not usable(sequence.scored.any() for sequence in kept):
            places["dropped"].append(example.place)
            continue
        if max_length and any(len(sequence.ids) > max_length for sequence in whole):
            places["cut"].append(example.place)
        for sequence in kept:
            check_ids(arch, sequence.ids, example.place, "the row")
        rows.append([sequence for sequence in kept if sequence.scored.any()])
    if examples and not rows:
        raise InputError(
            f"{examples[0].place}: neither this row nor any other has an answer within max_length={max_length}."
        )
    for fate, found in places.items():
        if found:
            why = "are longer than" if fate == "cut" else "have no answer within"
            message = "data.%s: %d of %d rows %s max_length=%s and were %s, such as %s."
            logger.warning(message, split, len(found), len(examples), why, max_length, fate, found[0])
    return rows, {f"data/{split}_rows_{fate}": len(found) for fate, found in places.items() if examples}


def pad_marked(rows: Sequence[Sequence[Marked]], width: int) -> tuple[Int[np.ndarray, "B S"], Bool[np.ndarray, "B S"]]:
    """Every sequence of `rows`, in order, as the tokens and the mask that `score` takes."""
    ids, scored = zip(*(sequence for row in rows for sequence in row), strict=True)
    return pad_rows(ids, width)[0], pad_rows(scored, width)[0].astype(bool)


def prompts_of(rows: Sequence[Sequence[Marked]]) -> list[Int[np.ndarray, " _"]]:
    """The tokens before the first scored one, of every sequence of `rows`."""
    return [ids[: scored.argmax()] for row in rows for ids, scored in row]
