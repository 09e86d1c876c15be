"""Completions after prompts, as the whole rows that `score` takes and that a prefix cache holds."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxprefix.binding import Gradients, Model
from jaxprefix.models import Latent
from jaxprefix.programs import Replay, pad_rows
from jaxprefix.tasks.scorer import Ids, Scorer, tokens_saved

__all__ = ["Continuations", "Scored"]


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


class Scored(Continuations):
    """Completions that are scored after their prompts, as one tree.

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
        starts = filled.sum(axis=1)
        places = np.arange(len(tokens))[:, None], starts[:, None] + np.arange(answers.shape[1])
        tokens = np.pad(tokens, ((0, 0), (0, answers.shape[1])))
        tokens[places] = answers
        scored = np.zeros(tokens.shape, bool)
        scored[places] = mask
        replay = scorer.score(tokens, scored, latent)
        super().__init__(replay, starts - scorer.skipped, mask)
        self.tokens_saved = tokens_saved(replay, scored)
