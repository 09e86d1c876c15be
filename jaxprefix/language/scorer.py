"""How tasks call a model: under their options, and below the prefix that all their rows begin with."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Int

from jaxprefix.binding import Model
from jaxprefix.models import Conditioning
from jaxprefix.programs import Program, Replay, pad_rows, prefix_program, score
from jaxprefix.programs.program import score_after
from jaxprefix.programs.replay import rearranged
from jaxprefix.programs.stems import Stems

__all__ = ["Ids", "Scorer", "share_saved", "tokens_saved"]

Ids = Sequence[int] | np.ndarray


class Scorer:
    """A model with the `options` of `score`.

    Args:
        common_prefix: Tokens that every row begins with, and that none scores. They are run once for all calls.
    """

    def __init__(self, model: Model, common_prefix: Ids = (), **options: Any) -> None:
        self.model = model
        self._common_prefix = common_prefix
        self._options = options

    @functools.cached_property
    def _root(self) -> Program | None:
        if not len(self._common_prefix):
            return None
        return prefix_program(self.model, self._common_prefix, **self._options)

    def score(self, tokens: Int[np.ndarray, "B S"], scored: Bool[np.ndarray, "B S"], conditioning: Any) -> Replay:
        """Score whole rows, as the function `score` does."""
        if self._root is None:
            return score(self.model, tokens, scored, latent=conditioning, **self._options)
        skipped = len(self._common_prefix)
        replay = self._root.score(self.model, tokens[:, skipped:], scored[:, skipped:], latent=conditioning)

        def with_prefix(values: np.ndarray) -> np.ndarray:
            return np.pad(values, [(0, 0)] * (values.ndim - 1) + [(skipped, 0)])

        return rearranged(replay, with_prefix, functools.partial(jax.tree.map, lambda x: x[..., skipped:]))

    def score_after(
        self,
        prompts: Sequence[Ids],
        owners: Int[np.ndarray, " B"],
        completions: Sequence[Ids],
        *,
        length: int | None = None,
        longest_prompt: int | None = None,
        conditioning: Conditioning = Conditioning(),  # noqa: B008
    ) -> Replay:
        """Score each completion after the prompt that `owners` gives it. The replay has only the completions' places.

        Args:
            length, longest_prompt: Fix the widths, so that no later batch brings a new shape to compile.
        """
        tokens, mask = pad_rows(completions, length)
        padded, filled = pad_rows(prompts, longest_prompt)
        skipped = len(self._common_prefix)
        stems = Stems(padded[:, skipped:], filled.sum(axis=1) - skipped, owners)
        return score_after(self.model, stems, tokens, mask, conditioning, self._root, **self._options)


def tokens_saved(replay: Replay, scored: Bool[np.ndarray, "B S"]) -> float:
    """The share of the tokens that whole rows would run apart, and that their tree did not."""
    last_scored = np.where(scored, np.arange(scored.shape[1]), 0).max(axis=1)
    return share_saved(replay, last_scored.sum())


def share_saved(replay: Replay, unshared: int) -> float:
    """The share of `unshared` tokens that the replay did not have to run."""
    return float(1 - int(replay.tokens_run) / unshared) if unshared else 0.0
