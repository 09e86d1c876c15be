"""Skip the rows of a manifest that cannot be used, and warn about them."""

import logging
from collections.abc import Callable, Iterable
from typing import TypeVar

from jaxprefix.errors import InputError

__all__ = ["RowSkipper"]

logger = logging.getLogger(__name__)

Item = TypeVar("Item")
Result = TypeVar("Result")

_MAX_WARNINGS = 10


class RowSkipper:
    """Skips bad rows throughout a run. It logs the first ten distinct errors, so that each epoch repeats none."""

    def __init__(self) -> None:
        self._logged: set[str] = set()

    def map(self, function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        """Apply `function` to each item, leaving out the items for which it raises `InputError`."""
        results = []
        for item in items:
            try:
                results.append(function(item))
            except InputError as error:
                self._warn(str(error))
        return results

    def _warn(self, message: str) -> None:
        if message not in self._logged and len(self._logged) < _MAX_WARNINGS:
            self._logged.add(message)
            logger.warning("Skipped %s", message)
