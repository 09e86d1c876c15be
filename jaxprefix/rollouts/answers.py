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
_SCIENTIFIC = re.compile(r"[-+]?\d{1,300}(?:\.\d{1,300})?[eE][-+]?\d{1,3}")
_ONLY_DIGITS_AND_SEPARATORS = re.compile(r"[-+$\d\s.,/:'\u2019]+")


def exact_match(completions: list[Prompt], answer: list[Any], **_: Any) -> list[float | None]:
    """Give 1 where the completion is the answer or one of a list, apart from space around them; None for no answer."""
    return [
        float(composed(_text(completion).strip()) in texts) if texts else None
        for completion, texts in zip(completions, map(_accepted, answer), strict=True)
    ]


def numeric_answer(completions: list[Prompt], answer: list[Any], **_: Any) -> list[float | None]:
    """Give 1 where the completion's final number equals the answer's; None where the answer has no number.

    The final number is the first after `####` or `\\boxed{`, or else the last. Commas may group thousands.
    An answer such as `3,5` or `1/2`, whose last digits are not its value, is logged and gives None.
    """
    return [
        None if wanted is None else float(_final_number(_text(completion)) == wanted)
        for completion, wanted in zip(completions, map(_wanted_number, map(str, answer)), strict=True)
    ]


def _accepted(answer: Any) -> set[str]:
    """A null and a blank cell are alike no answer."""
    listed = answer if isinstance(answer, list) else [answer]
    return set().union(*(spellings(one) for one in listed if one is not None)) - {""}


@functools.lru_cache(maxsize=2**16)  # So that an answer is warned of once.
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
    _, *marked = re.split(r"####|\\boxed\{", text)
    found = (_NUMBER.findall(marked[-1])[:1] if marked else []) or _NUMBER.findall(text)[-1:]
    return Fraction(re.sub("[,$]", "", found[0])) if found else None
