"""How tasks call a model: under their options, and below the tokens that all their rows begin with."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Int

from jaxprefix.binding import Model
from jaxprefix.models import Latent
from jaxprefix.programs import Program, Replay, pad_rows, prefix_program, score
from jaxprefix.programs.program import score_after
from jaxprefix.programs.stems import Stems

__all__ = ["Ids", "Scorer", "tokens_saved"]

Ids = Sequence[int] | np.ndarray


class Scorer:
    """A model with the `options` of `score`.

    Args:
        opening: Tokens that every row begins with, and that none scores. They are run once for all calls.
    """

    def __init__(self, model: Model, opening: Ids = (), **options: Any) -> None:
        self.model = model
        self.skipped = len(opening)
        self._opening = opening
        self._options = options

    @functools.cached_property
    def _root(self) -> Program | None:
        return prefix_program(self.model, self._opening, **self._options) if self.skipped else None

    def score(self, tokens: Int[np.ndarray, "B S"], scored: Bool[np.ndarray, "B S"], latent: Latent = None) -> Replay:
        """Score whole rows. The replay leaves out their first `skipped` positions."""
        if self._root is None:
            return score(self.model, tokens, scored, latent=latent, **self._options)
        return self._root.score(self.model, tokens[:, self.skipped :], scored[:, self.skipped :], latent=latent)

    def score_after(
        self,
        prompts: Sequence[Ids],
        owners: Int[np.ndarray, " B"],
        completions: Sequence[Ids],
        *,
        length: int | None = None,
        longest_prompt: int | None = None,
        latent: Latent = None,
    ) -> tuple[Replay, float]:
        """Score each completion after the prompt that `owners` gives it, and give the share of tokens that is saved.

        Args:
            length, longest_prompt: Fix the widths, so that no later batch brings a new shape to compile.
        """
        tokens, mask = pad_rows(completions, length)
        padded, filled = pad_rows(prompts, longest_prompt)
        lengths = filled.sum(axis=1)
        stems = Stems(padded[:, self.skipped :], lengths - self.skipped, owners)
        replay = score_after(self.model, stems, tokens, mask, latent, self._root, **self._options)
        dense = (lengths[owners] + mask.sum(axis=1) - 1)[mask[:, 0]].sum()
        return replay, _share_saved(replay, dense)


def tokens_saved(replay: Replay, scored: Bool[np.ndarray, "B S"]) -> float:
    """The share of the tokens that whole rows would run, and that their tree did not."""
    return _share_saved(replay, np.where(scored, np.arange(scored.shape[1]), 0).max(axis=1).sum())


def _share_saved(replay: Replay, dense: int) -> float:
    return float(1 - int(replay.tokens_run) / dense) if dense else 0.0
