"""Find the number that a text gives as its answer, in plain writing or in LaTeX.

Every value is an exact fraction. Digits and exponents are bounded, so no completion can make the reading slow, and
neither a timeout nor the main thread is needed.
"""

import re
from fractions import Fraction

__all__ = ["final_number", "is_one_expression", "sole_number"]

_MAX_EXPONENT = 400
_MAX_BOX_LENGTH = 1000

# Each pattern is replaced, in this order, so that the grammar below has one spelling of each thing to know.
_RESPELLINGS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in {
        "\N{MINUS SIGN}": "-",
        "\N{FULLWIDTH FULL STOP}": ".",
        r"\\!|\\left\b|\\right\b|\\displaystyle\b": "",
        r"\{([,.])\}": r"\1",
        r"(?<=\d),?(?:\\[,;: ]|[\u2009\u202f])(?=\d{3}(?!\d))": ",",
        r"\\[,;: ]|\\q?quad\b|~": " ",
        r"\\([$%])": r"\1",
        r"\^\{?\\circ\}?": "\N{DEGREE SIGN}",
        r"\\(?:text[a-z]{0,6}|math[a-z]{2}|mbox) ?\{([^{}]*)\}": r" \1",
        r"\\[dtc]frac": r"\\frac",
        r"\\frac ?(\d)": r"\\frac{\1}",
        r"(\\frac\{\d{1,300}\}) ?(\d)": r"\1{\2}",
        r"\\times|\\cdot|\N{MULTIPLICATION SIGN}": "*",
    }.items()
]

_DECIMAL = r"(?:(?:\d{1,3}(?:,\d{3}){1,100}(?!\d)|\d{1,300})(?:\.\d{1,300})?|(?<![\w.])\.\d{1,300})"
_EXPONENT = r"(?:\{[-+]?\d{1,3}\}|[-+]?\d{1,3}(?!\d))"
_NUMBER = re.compile(
    rf"""
    (?P<minus> (?<![\w)}}]) - \$? )?    # A dash is a sign only where it is no hyphen, and no minus between two terms.
    (?:
        (?: (?P<whole>\d{{1,300}}) [ ]? )? \\frac \{{ (?P<above>-?{_DECIMAL}) \}} \{{ (?P<below>-?{_DECIMAL}) \}}
    |
        (?P<decimal>{_DECIMAL})
        (?:
            / (?P<divisor>{_DECIMAL})
        |   \^ (?P<power>{_EXPONENT})
        |   (?: [eE] | [ ]? \* [ ]? 10 \^ ) (?P<power_of_ten>{_EXPONENT})
        )?
    )
    """,
    re.VERBOSE,
)
# What stands next to a number that is only a part of something, such as a root, a fraction, a product or a time.
_PART_BEFORE = re.compile(r"(?:\\sqrt[ (]?|[{/\N{SQUARE ROOT}]|\d:)\Z")
_PART_AFTER = re.compile(r" ?(?:\\(?:sqrt|pi|frac)|[\N{SQUARE ROOT}\N{GREEK SMALL LETTER PI}^])|[:/]\d")
_SCRIPTS = ("^", "^{", "_", "_{")

# `####` also begins a Markdown heading. It marks an answer only before a number, and not before `1. Add`.
_HASHES = r"\#{4} [\s*]{0,9} (?i: (?:the[ ])? (?:final[ ])? answer (?:[ ]is)? )? [\s*:$]{0,9}"
_MARK = re.compile(
    rf"(?P<box> \\boxed [ ]? \{{ (?!\s*\}}) ) | {_HASHES} (?= -?\$?\.?\d | -?\\frac ) (?! \d+[.):] [ *]+ [^\W\d] )",
    re.VERBOSE,
)
_LABEL = re.compile(r"(?:[^\W\d]{2,}+|[\s$£€¥*:])*+")
_UNIT = re.compile(r"[%\N{DEGREE SIGN}$£€¥.*]*+(?:[\s/]*+(?:(?<!\d)[^\W\d]++(?:\^\{?[23]\}?)?|[%$.]))*+\s*")
_NEXT_EQUATION = re.compile(r",(?!\d)|\b(?:or|and)\b")  # `x = 1, x = 2` is several answers.
_WORD = re.compile(r"(?<![\\\w])[^\W\d]{2,}|#{4}|\\boxed")


def final_number(text: str) -> Fraction | None:
    """Read the number in the last `\\boxed{}` or after the last `####`, or else the last number in the text.

    If that answer is not one rational number, as `5\\sqrt{2}` is not, the result is None.
    """
    text = _respelled(text)
    marks = list(_MARK.finditer(text))
    if marks and marks[-1]["box"]:
        return _only_number(_box_content(text, marks[-1].end()))
    if marks:
        number = _NUMBER.match(text, marks[-1].end())
        return _value_in_text(number) if number else None
    # The 2 of `cm^2` is no answer.
    numbers = [number for number in _NUMBER.finditer(text) if not text.endswith(_SCRIPTS, 0, number.start())]
    return _value_in_text(numbers[-1]) if numbers else None


def sole_number(text: str) -> Fraction | None:
    """Read a text that is one number, perhaps with a unit or after `x =`. Any other text gives None."""
    return _only_number(_respelled(text))


def is_one_expression(text: str) -> bool:
    """Return whether a text is a bare answer, such as `3,5` or `x + 1`, and not a solution in words or with a mark."""
    return _WORD.search(text) is None


def _respelled(text: str) -> str:
    for pattern, replacement in _RESPELLINGS:
        text = pattern.sub(replacement, text)
    return text


def _box_content(text: str, start: int) -> str:
    """Return the text from `start` up to the brace that closes the box, or to the end if the text was cut."""
    content = text[start : start + _MAX_BOX_LENGTH]
    depth = 1
    for position, character in enumerate(content):
        depth += {"{": 1, "}": -1}.get(character, 0)
        if depth == 0:
            return content[:position]
    return content


def _only_number(text: str) -> Fraction | None:
    *sides, text = text.split("=")
    if any(_NEXT_EQUATION.search(side) for side in sides[1:]):
        return None
    text = re.sub(r"^- +", "-", text.strip().removeprefix("+"))
    number = _NUMBER.search(text)
    if number is None or not _LABEL.fullmatch(text, 0, number.start()) or not _UNIT.fullmatch(text, number.end()):
        return None
    return _value_in_text(number)


def _value_in_text(number: re.Match[str]) -> Fraction | None:
    """Return a number's value, or None if the text around it makes it a part of something else."""
    before = number.string[: number.start()]
    if _PART_BEFORE.search(before[-8:]) or _PART_AFTER.match(number.string, number.end()):
        return None
    try:
        magnitude = _magnitude(number)
    except (ZeroDivisionError, OverflowError):
        return None
    return -magnitude if number["minus"] else magnitude


def _magnitude(number: re.Match[str]) -> Fraction:
    if number["above"]:
        return _decimal(number["whole"] or "0") + _decimal(number["above"]) / _decimal(number["below"])
    value = _decimal(number["decimal"])
    if number["divisor"]:
        return value / _decimal(number["divisor"])
    if number["power"]:
        return value ** _exponent(number["power"])
    if number["power_of_ten"]:
        return value * Fraction(10) ** _exponent(number["power_of_ten"])
    return value


def _decimal(digits: str) -> Fraction:
    return Fraction(digits.replace(",", ""))


def _exponent(digits: str) -> int:
    exponent = int(digits.strip("{}"))
    if abs(exponent) > _MAX_EXPONENT:
        raise OverflowError
    return exponent
