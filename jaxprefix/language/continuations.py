"""Completions after prompts, as the whole rows that a prefix cache holds."""

from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxprefix.binding import Gradients, Model
from jaxprefix.programs import Replay

__all__ = ["Continuations"]


class Continuations:
    """A replay of whole rows, read and differentiated in the completions' own `[B, R]` layout.

    Args:
        starts: Where each completion begins in the replay's rows.
        mask: The completions' tokens.
    """

    def __init__(self, replay: Replay, starts: Int[np.ndarray, " B"], mask: Bool[np.ndarray, "B R"]) -> None:
        rows, offsets = np.nonzero(mask)
        self._replay = replay
        self._mask = mask
        self._places = ..., rows, starts[rows] + offsets

    def read(self, readout: str = "logprobs") -> Any:
        """One of the replay's readouts, `[*depth, B, R]`, or None if it has no such one."""
        whole = getattr(self._replay, readout)
        if whole is None:
            return None
        values = np.zeros((*whole.shape[:-2], *self._mask.shape), np.float32)
        values[..., self._mask] = np.asarray(whole)[self._places]
        return values

    def backward(self, model: Model, cotangent: Float[np.ndarray, "*depth B R"], **others: Any) -> Gradients:
        spread = {name: self._spread(values) for name, values in others.items() if values is not None}
        return self._replay.backward(model, self._spread(cotangent), **spread)

    def _spread(self, values: np.ndarray) -> np.ndarray:
        whole = np.zeros(self._replay.logprobs.shape, np.float32)
        whole[self._places] = values[..., self._mask]
        return whole
