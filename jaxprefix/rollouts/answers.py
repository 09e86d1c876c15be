"""The rewards that ship with jaxprefix. Each compares completions with the `answer` column."""

import functools
import logging
import re
from fractions import Fraction
from typing import Any

from jaxprefix.data import Prompt
from jaxprefix.data.columns import composed, spellings

__all__ = ["exact_match", "numeric_answer"]

logger = logging.getLogger(__name__)

# A dash is a sign only where it cannot be a minus between two terms, or a hyphen.
_NUMBER = re.compile(
    r"(?:(?<![\w)])-\$?)?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d{1,300})(?:\.\d{1,300})?|(?<![\w.])\.\d{1,300})"
)
_ANSWER_MARK = re.compile(r"####|\\boxed\{")
_SCIENTIFIC = re.compile(r"[-+]?\d{1,300}(?:\.\d{1,300})?[eE][-+]?\d{1,3}")
_ONLY_DIGITS_AND_SEPARATORS = re.compile(r"[-+$\d\s.,/:'\u2019]+")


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

    The final number is the first after `####` or `\\boxed{`, or else the last. Commas may group thousands.
    An answer without a number gives None. So does one such as `3,5` or `1/2`, whose last digits are not its value, and
    a warning is logged for it.
    """
    rewards: list[float | None] = []
    for completion, row_answer in zip(completions, answer, strict=True):
        wanted = _wanted_number(str(row_answer))
        rewards.append(None if wanted is None else float(_final_number(_text(completion)) == wanted))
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
    answer = answer.strip().replace("\N{FULLWIDTH FULL STOP}", ".").replace("\N{MINUS SIGN}", "-")
    if _SCIENTIFIC.fullmatch(answer):
        return Fraction(answer)
    if _ONLY_DIGITS_AND_SEPARATORS.fullmatch(answer) and len(_NUMBER.findall(answer)) > 1:
        logger.warning("numeric_answer: %r is not one number, so its rows are not scored. Write it as 1234.5.", answer)
        return None
    return _final_number(answer)


def _text(completion: Prompt) -> str:
    return completion if isinstance(completion, str) else completion[-1]["content"]


def _final_number(text: str) -> Fraction | None:
    text = text.replace("\N{MINUS SIGN}", "-")
    parts = _ANSWER_MARK.split(text)
    after_last_mark = _NUMBER.findall(parts[-1]) if len(parts) > 1 else []
    if after_last_mark:
        return _value_of(after_last_mark[0])
    numbers = _NUMBER.findall(text)
    return _value_of(numbers[-1]) if numbers else None


def _value_of(number: str) -> Fraction:
    return Fraction(re.sub("[,$]", "", number))
