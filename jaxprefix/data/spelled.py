"""Keep the spelling of a token that ends a turn from becoming that token, where it stands inside a turn."""

import logging
import re
from collections.abc import Collection
from typing import Any

__all__ = ["SpelledTokens"]

logger = logging.getLogger(__name__)

# Unicode reserves this code point for use inside programs.
_BREAK = "\ufdd0"
_QUOTED_BREAK = "\\ufdd0"  # A template that quotes a text in ASCII writes this.


class SpelledTokens:
    """Puts a break after the first character of each spelling of `tokens`. The tokenizer then splits the text there."""

    def __init__(self, tokens: Collection[str]) -> None:
        tokens = sorted((token for token in tokens if len(token) > 1), key=len, reverse=True)
        self._spelling = re.compile("|".join(map(re.escape, tokens)) or "(?!)")
        either_break = f"(?:{_BREAK}|{re.escape(_QUOTED_BREAK)})"
        breaks = [f"(?<={re.escape(token[0])}){either_break}(?={re.escape(token[1:])})" for token in tokens]
        self._break = re.compile("|".join(breaks) or "(?!)")
        self._has_warned = False

    def escaped(self, value: Any, place: str) -> Any:
        """Put the breaks into a text, or into every text in nested lists and objects. The first is logged."""
        found = self._spelling.search(repr(value))
        if not found:
            return value
        if not self._has_warned:
            message = "%s: the text spells %s, which would end its turn. Here and in later rows, that is kept as text."
            logger.warning(message, place, found[0])
            self._has_warned = True
        return self._with_breaks(value)

    def split(self, text: str) -> list[str]:
        """Return the pieces of `text` between its breaks."""
        return self._break.split(text) if _BREAK in text or _QUOTED_BREAK in text else [text]

    def _with_breaks(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._spelling.sub(lambda found: found[0][0] + _BREAK + found[0][1:], value)
        if isinstance(value, list):
            return [self._with_breaks(inner) for inner in value]
        if isinstance(value, dict):
            return {self._with_breaks(key): self._with_breaks(inner) for key, inner in value.items()}
        return value
