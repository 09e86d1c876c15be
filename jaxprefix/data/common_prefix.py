"""Tokenize the long common prefix of many texts, such as an instruction, only once."""

import os
from collections.abc import Callable
from typing import NamedTuple

__all__ = ["CommonPrefixEncoder"]

_MIN_PREFIX_CHARACTERS = 512
# The end of the common prefix, called the overlap, is tokenized again with each text.
_OVERLAP_CHARACTERS = 160
# The overlap's first tokens are ignored, since the start of a text may be split differently or get a start token.
_IGNORED_TOKENS = 4
# The tokens after the ignored ones must come out as they did within the common prefix.
_CHECKED_TOKENS = 8


class _Prefix(NamedTuple):
    """A prefix that has been tokenized.

    Attributes:
        text: The common prefix without its overlap.
        ids: The tokens of `text`, and of the part of the overlap that the ignored tokens cover.
        overlap_start: The tokens with which the rest of a text must begin for `ids` to be reused.
    """

    text: str
    ids: list[int]
    overlap_start: list[int]


class CommonPrefixEncoder:
    """Returns the same tokens as `encode`, but faster when consecutive texts have a long common prefix.

    Under byte-pair encoding, two tokenizations of a text that agree on several consecutive tokens also agree from there
    on. The prefix's tokens are reused only where such agreement is seen, and any other text is tokenized in full.
    """

    def __init__(self, encode: Callable[[str], list[int]]) -> None:
        self._encode = encode
        self._previous_text = ""
        self._prefix: _Prefix | None = None

    def __call__(self, text: str) -> list[int]:
        if len(text) < _MIN_PREFIX_CHARACTERS:
            return self._encode(text)
        prefix = self._prefix
        if prefix is not None and text.startswith(prefix.text):
            rest = self._encode(text[len(prefix.text) :])
            if rest[: len(prefix.overlap_start)] == prefix.overlap_start:
                return prefix.ids + rest[_IGNORED_TOKENS:]
        # The known prefix does not apply, so try the one that this text has in common with the last such text.
        common = os.path.commonprefix([self._previous_text, text])  # noqa: RUF071
        self._prefix = self._tokenize_prefix(common)
        self._previous_text = text
        return self._encode(text)

    def _tokenize_prefix(self, common: str) -> _Prefix | None:
        """Return None if the prefix is too short, or if its overlap is tokenized differently when it stands alone."""
        if len(common) < _MIN_PREFIX_CHARACTERS:
            return None
        # Tokenizers first split a text into words, so the overlap begins with a word if it can.
        cut = common.rfind(" ", -2 * _OVERLAP_CHARACTERS, -_OVERLAP_CHARACTERS)
        if cut <= 0:
            cut = len(common) - _OVERLAP_CHARACTERS
        common_ids = self._encode(common)
        overlap_ids = self._encode(common[cut:])
        tail = overlap_ids[_IGNORED_TOKENS:]
        if len(tail) < 2 * _CHECKED_TOKENS or common_ids[-len(tail) :] != tail:
            return None
        return _Prefix(common[:cut], common_ids[: -len(tail)], overlap_ids[: _IGNORED_TOKENS + _CHECKED_TOKENS])
