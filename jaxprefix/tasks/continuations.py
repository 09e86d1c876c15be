"""Completions after prompts, as the whole rows that `score` takes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Array, Bool, Float

from jaxprefix.binding import Gradients, Model
from jaxprefix.programs import pad_rows, score

__all__ = ["Ids", "Scored", "tokens_saved"]

Ids = Sequence[int] | np.ndarray


def tokens_saved(tokens_run: Array, scored: Bool[np.ndarray, "B S"]) -> float:
    """The share of the tokens that whole rows would run, and that their tree did not."""
    dense = np.where(scored, np.arange(scored.shape[1]), 0).max(axis=1).sum()
    return float(1 - int(tokens_run) / dense) if dense else 0.0


class Scored:
    """A replay, read and differentiated in the completions' own `[B, R]` layout.

    Args:
        length: `R`; by default a bucket that holds the longest completion.
        longest_prompt: Fixes the width of the rows, so that no later batch brings a new shape to compile.
    """

    def __init__(
        self,
        model: Model,
        prompts: Sequence[Ids],
        completions: Sequence[Ids],
        *,
        length: int | None = None,
        longest_prompt: int | None = None,
        **options: Any,
    ) -> None:
        answers, mask = pad_rows(completions, length)
        tokens, filled = pad_rows(prompts, longest_prompt)
        self._places = filled.sum(axis=1, keepdims=True) + np.arange(answers.shape[1])
        self._width = tokens.shape[1] + answers.shape[1]
        scored = self._spread(mask)
        tokens = np.pad(tokens, ((0, 0), (0, answers.shape[1]))) + self._spread(answers)
        self._replay = score(model, tokens, scored, **options)
        self.tokens_saved = tokens_saved(self._replay.tokens_run, scored)

    def read(self, readout: str = "logprobs") -> Any:
        """One of the replay's readouts, `[*depth, B, R]`, or None if it has no such one."""
        if (whole := getattr(self._replay, readout)) is None:
            return None
        return np.asarray(whole)[..., np.arange(len(self._places))[:, None], self._places]

    def backward(self, model: Model, logprobs: Float[np.ndarray, "*depth B R"], **others: Any) -> Gradients:
        spread = {name: self._spread(cotangent) for name, cotangent in others.items() if cotangent is not None}
        return self._replay.backward(model, self._spread(logprobs), **spread)

    def _spread(self, values: np.ndarray) -> np.ndarray:
        whole = np.zeros((*values.shape[:-1], self._width), values.dtype)
        whole[..., np.arange(len(self._places))[:, None], self._places] = values
        return whole
