"""Completions after prompts, as the whole rows that `score` takes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxprefix.binding import Gradients, Model
from jaxprefix.models import Latent
from jaxprefix.programs import pad_rows
from jaxprefix.tasks.scorer import Ids, Scorer, tokens_saved

__all__ = ["Scored"]


class Scored:
    """A replay of one tree, read and differentiated in the completions' own `[B, R]` layout.

    Args:
        length: `R`; by default a bucket that holds the longest completion.
        longest_prompt: Fixes the width of the rows, so that no later batch brings a new shape to compile.
    """

    def __init__(
        self,
        scorer: Scorer,
        prompts: Sequence[Ids],
        completions: Sequence[Ids],
        *,
        length: int | None = None,
        longest_prompt: int | None = None,
        latent: Latent = None,
    ) -> None:
        answers, mask = pad_rows(completions, length)
        tokens, filled = pad_rows(prompts, longest_prompt)
        rows, starts = np.arange(len(tokens))[:, None], filled.sum(axis=1, keepdims=True)
        places = starts + np.arange(answers.shape[1])
        tokens = np.pad(tokens, ((0, 0), (0, answers.shape[1])))
        scored = np.zeros(tokens.shape, bool)
        tokens[rows, places], scored[rows, places] = answers, mask
        self._replay, self._places = scorer.score(tokens, scored, latent), (..., rows, places - scorer.skipped)
        self.tokens_saved = tokens_saved(self._replay, scored)

    def read(self, readout: str = "logprobs") -> Any:
        """One of the replay's readouts, `[*depth, B, R]`, or None if it has no such one."""
        whole = getattr(self._replay, readout)
        return None if whole is None else np.asarray(whole)[self._places]

    def backward(self, model: Model, cotangent: Float[np.ndarray, "*depth B R"], **others: Any) -> Gradients:
        spread = {name: self._spread(values) for name, values in others.items() if values is not None}
        return self._replay.backward(model, self._spread(cotangent), **spread)

    def _spread(self, values: np.ndarray) -> np.ndarray:
        whole = np.zeros(self._replay.logprobs.shape, np.float32)
        whole[self._places] = values
        return whole
