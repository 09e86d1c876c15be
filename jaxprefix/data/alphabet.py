"""Report the characters that a tokenizer drops, or turns into its unknown token."""

import logging
import re
import unicodedata
from typing import Any

__all__ = ["Alphabet"]

logger = logging.getLogger(__name__)

_MAX_WARNINGS = 5


class Alphabet:
    """Tries each character on a tokenizer's `backend` when it first occurs."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend
        spellings = sorted((token.content for token in backend.added_tokens_decoder.values()), key=len, reverse=True)
        self._added_token = re.compile("|".join(map(re.escape, spellings)))
        self._seen = {" "}  # A lone space may decode to nothing.
        self._num_warnings = 0

    def warn_of_lost(self, text: str, place: str) -> None:
        """Log a warning for each character of `text` that is lost, unless an earlier text had that character."""
        if self._seen.issuperset(text):
            return
        for character in sorted(set(text) - self._seen):
            if not self._is_lost(character):
                self._seen.add(character)
            elif character in self._added_token.sub("", text):  # An added token needs no tokens for its characters.
                self._seen.add(character)
                self._warn(character, place)

    def _is_lost(self, character: str) -> bool:
        decoded = self._backend.decode(self._backend.encode(character, add_special_tokens=False))
        return _normalized(character) != _normalized(decoded)

    def _warn(self, character: str, place: str) -> None:
        self._num_warnings += 1
        if self._num_warnings <= _MAX_WARNINGS:
            logger.warning("%s: the tokenizer has no token for %r, so the model never sees it.", place, character)


def _normalized(text: str) -> str:
    """A tokenizer may put a space before a text, and may compose its characters."""
    return unicodedata.normalize("NFKC", text).strip(" ")
