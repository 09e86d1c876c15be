"""The rewards that ship with jaxprefix. Each compares completions with the `answer` column."""

import functools
import logging
from fractions import Fraction
from typing import Any

from jaxprefix.data import Prompt
from jaxprefix.data.columns import composed, spellings
from jaxprefix.rollouts.numbers import final_number, is_one_expression, sole_number

__all__ = ["exact_match", "numeric_answer"]

logger = logging.getLogger(__name__)


def exact_match(completions: list[Prompt], answer: list[Any], **_: Any) -> list[float | None]:
    """Give 1 where the completion equals the answer, or one of a list of answers, and 0 elsewhere.

    White space around either is ignored. A row without an answer gives None.
    """
    rewards: list[float | None] = []
    for completion, row_answer in zip(completions, answer, strict=True):
        accepted = _accepted_texts(row_answer)
        text = composed(_text(completion).strip())
        rewards.append(float(text in accepted) if accepted else None)
    return rewards


def numeric_answer(completions: list[Prompt], answer: list[Any], **_: Any) -> list[float | None]:
    """Give 1 where the completion's final number equals the answer's, and 0 elsewhere.

    The final number is in the last `\\boxed{}` or after the last `####`, or else is the last in the text. It may be
    a decimal, a fraction or a power, in plain writing or in LaTeX, and is compared exactly. An answer that is not one
    such number, as `3,5` and `5\\sqrt{2}` are not, gives None, and a warning is logged for it if it has a digit.
    """
    rewards: list[float | None] = []
    for completion, row_answer in zip(completions, answer, strict=True):
        wanted = _wanted_number(str(row_answer))
        rewards.append(None if wanted is None else float(final_number(_text(completion)) == wanted))
    return rewards


def _accepted_texts(answer: Any) -> set[str]:
    """Every way to write the answer. A null or a blank cell has none."""
    alternatives = answer if isinstance(answer, list) else [answer]
    texts: set[str] = set()
    for alternative in alternatives:
        if alternative is not None:
            texts.update(spellings(alternative))
    return texts - {""}


@functools.lru_cache(maxsize=2**16)  # The cache keeps the warning about an answer from being repeated.
def _wanted_number(answer: str) -> Fraction | None:
    number = sole_number(answer) if is_one_expression(answer) else final_number(answer)
    if number is None and any(character.isdigit() for character in answer):
        logger.warning("numeric_answer: %r is not one number, so its rows are not scored. Write it as 1234.5.", answer)
    return number


def _text(completion: Prompt) -> str:
    return completion if isinstance(completion, str) else completion[-1]["content"]
