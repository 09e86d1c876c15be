"""Tokenize once the long opening that many texts have in common, such as an instruction."""

import os
from collections.abc import Callable
from typing import NamedTuple

__all__ = ["OpeningEncoder"]

_LEAST_OPENING = 512  # Characters.
_OVERLAP = 160  # Characters at the opening's end that are tokenized again with each text.
_UNSURE = 4  # Tokens at the overlap's start, which may be cut differently there, or be a start token.
_AGREEING = 8  # Tokens after those, which must come out as they did within the opening.


class _Opening(NamedTuple):
    """A text that begins with `text` has the tokens `ids`, followed by those of what comes after `text`.

    Attributes:
        proof: How the tokens of that remainder must begin. `ids` already stand for the first `_UNSURE` of them.
    """

    text: str
    ids: list[int]
    proof: list[int]


class OpeningEncoder:
    """Gives what `encode` gives. It finds an opening by comparing each long text with the one before.

    Under byte-pair encoding, two ways of cutting a text that agree on several tokens in a row go on alike. So the
    opening's tokens are joined to the rest's only where that is seen. Any other text is tokenized whole.
    """

    def __init__(self, encode: Callable[[str], list[int]]) -> None:
        self._encode = encode
        self._previous = ""
        self._opening: _Opening | None = None

    def __call__(self, text: str) -> list[int]:
        if len(text) < _LEAST_OPENING:
            return self._encode(text)
        opening = self._opening
        if opening and text.startswith(opening.text):
            rest = self._encode(text[len(opening.text) :])
            if rest[: len(opening.proof)] == opening.proof:
                return opening.ids + rest[_UNSURE:]
        self._opening = self._opening_of(os.path.commonprefix([self._previous, text]))  # noqa: RUF071
        self._previous = text
        return self._encode(text)

    def _opening_of(self, common: str) -> _Opening | None:
        if len(common) < _LEAST_OPENING:
            return None
        # Tokenizers first split a text into words, so the overlap begins with a word if it can.
        cut = common.rfind(" ", -2 * _OVERLAP, -_OVERLAP)
        cut = cut if cut > 0 else len(common) - _OVERLAP
        whole = self._encode(common)
        overlap = self._encode(common[cut:])
        sure = overlap[_UNSURE:]
        if len(sure) < 2 * _AGREEING or whole[-len(sure) :] != sure:
            return None
        return _Opening(common[:cut], whole[: -len(sure)], overlap[: _UNSURE + _AGREEING])
