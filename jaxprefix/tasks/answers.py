"""The rewards that ship with jaxprefix. Each compares completions with the `answer` column."""

import re
from fractions import Fraction
from typing import Any

from jaxprefix.data import Prompt

__all__ = ["exact_match", "numeric_answer"]

# A dash is a sign only where it cannot be a minus between two terms, or a hyphen.
_NUMBER = re.compile(
    r"(?:(?<![\w)])-\$?)?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d{1,300})(?:\.\d{1,300})?|(?<![\w.])\.\d{1,300})"
)


def exact_match(completions: list[Prompt], answer: list[Any], **_: Any) -> list[float | None]:
    """Give 1 where the completion is the answer or one of a list, apart from space around them; None for no answer."""
    accepted = [[str(text).strip() for text in (a if isinstance(a, list) else [a]) if text is not None] for a in answer]
    return [
        float(_text(completion).strip() in texts) if texts else None
        for completion, texts in zip(completions, accepted, strict=True)
    ]


def numeric_answer(completions: list[Prompt], answer: list[Any], **_: Any) -> list[float | None]:
    """Give 1 where the completion's final number equals the answer's; None where the answer has no number.

    The final number is the first after `####` or `\\boxed{`, or else the last. Commas may group thousands.
    """
    numbers = [Fraction(str(a)) if type(a) in (int, float) and a == a else _final_number(str(a)) for a in answer]
    return [
        None if wanted is None else float(_final_number(_text(completion)) == wanted)
        for completion, wanted in zip(completions, numbers, strict=True)
    ]


def _text(completion: Prompt) -> str:
    return completion if isinstance(completion, str) else completion[-1]["content"]


def _final_number(text: str) -> Fraction | None:
    text = text.replace("\N{MINUS SIGN}", "-")
    _, *marked = re.split(r"####|\\boxed\{", text)
    found = (_NUMBER.findall(marked[-1])[:1] if marked else []) or _NUMBER.findall(text)[-1:]
    return Fraction(re.sub("[,$]", "", found[0])) if found else None
