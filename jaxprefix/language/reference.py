"""The frozen model that a loss compares the trained one with."""

from collections.abc import Callable
from typing import Any

from jaxprefix.binding import Model
from jaxprefix.language.scorer import Ids, Scorer

__all__ = ["Reference"]


class Reference:
    """Keeps the reference from step to step, and with it the forward pass over the rows' common prefix.

    Args:
        beside: Makes the reference, given the model that is trained, whose frozen weights it may share.
    """

    def __init__(self, beside: Callable[[Model], Model]) -> None:
        self._beside = beside
        self._model: Model | None = None
        self._scorers: dict[tuple, Scorer] = {}

    def model(self, actor: Model) -> Model:
        if self._model is None:
            self._model = self._beside(actor).with_role("reference")
        return self._model

    def scorer(self, actor: Model, common_prefix: Ids, **options: Any) -> Scorer:
        key = (tuple(common_prefix), *sorted(options.items()))
        if key not in self._scorers:
            self._scorers[key] = Scorer(self.model(actor), common_prefix, **options)
        return self._scorers[key]
