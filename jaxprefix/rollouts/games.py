"""The game that ships with jaxprefix, as an example of a stepping environment."""

import random
from typing import Any

__all__ = ["GuessNumber"]


class GuessNumber:
    """Guess a digit in four tries. A miss is answered with `+` if the digit is higher, and `-` if it is lower.

    Only a hit is rewarded. A player who ignores the hints wins at most 4 games in 10, and bisection wins them all.

    Args:
        digits: How many digits, from 0 up, the hidden one is drawn from.
        tries: The most guesses in a game.
    """

    def __init__(self, digits: int = 10, tries: int = 4) -> None:
        self._digits = digits
        self._most_tries = tries

    def reset(self, seed: int | None = None) -> tuple[str, dict[str, Any]]:
        self._digit = str(random.Random(seed).randrange(self._digits))
        self._tries = 0
        return "?", {}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        self._tries += 1
        guess = action.strip()
        if guess == self._digit:
            return "=", 1.0, True, False, {}
        is_digit = len(guess) == 1 and "0" <= guess <= "9"
        hint = "+" if guess < self._digit else "-"
        return hint if is_digit else "?", 0.0, False, self._tries == self._most_tries, {}
