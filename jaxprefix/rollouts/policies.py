"""The two ways to answer a batch, freely or within a set of candidates. Each samples and scores from the same work."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxprefix.kernels.readout import Readout
from jaxprefix.language.candidates import Question, score_candidates, totals_of, unshared_tokens, with_total_one
from jaxprefix.language.completer import Completion
from jaxprefix.language.scorer import Scorer, share_saved, tokens_saved
from jaxprefix.models import Conditioning
from jaxprefix.objectives.choice import constrained_logprobs
from jaxprefix.programs import Replay, pad_rows
from jaxprefix.programs.replay import rearranged
from jaxprefix.rollouts.sampler import RolloutSampler
from jaxprefix.sampling import PrefixCache, sample

__all__ = ["Asked", "ConstrainedPolicy", "FreePolicy", "Policy", "ScoreCompletions", "completions_of"]

ScoreCompletions = Callable[[Sequence[list[int]]], tuple[Replay, float]]
"""Gives a replay of the shape `[*depth, B, R]` for a batch's completions, and the share of tokens that was saved.

Tokens are scored under the distribution that they were drawn from. An empty completion has no gradient.
"""


class Asked(NamedTuple):
    """Questions, each of which gets a `group` of consecutive completions."""

    questions: Sequence[Question]
    group: int
    conditioning: Conditioning

    @property
    def prompts(self) -> list[np.ndarray]:
        return [question.ids for question in self.questions]


class Policy(Protocol):
    """A way to answer. `length` is the most tokens in an answer."""

    length: int

    def sample(self, key: PRNGKeyArray, scorer: Scorer, asked: Asked) -> tuple[list[Completion], ScoreCompletions]:
        """Draw completions. The function that comes with them scores them, or some of them, without running again."""

    def score(self, scorer: Scorer, asked: Asked, completions: Sequence[list[int]]) -> tuple[Replay, float]:
        """Score completions that another model drew, as a `ScoreCompletions` does."""


class FreePolicy:
    """Any tokens, up to an end token, a stop string or the length limit."""

    def __init__(self, sampler: RolloutSampler) -> None:
        self.sampler = sampler
        self.length = sampler.completer.max_new_tokens

    def sample(self, key: PRNGKeyArray, scorer: Scorer, asked: Asked) -> tuple[list[Completion], ScoreCompletions]:
        cache, completions = self.sampler.roll_out(key, scorer.model, asked.prompts, asked.group, asked.conditioning)
        return completions, lambda kept: self._read(cache, scorer, asked, kept)

    def score(self, scorer: Scorer, asked: Asked, completions: Sequence[list[int]]) -> tuple[Replay, float]:
        cache = self.sampler.follow(scorer.model, asked.prompts, asked.group, asked.conditioning, completions)
        return self._read(cache, scorer, asked, completions)

    def _read(
        self, cache: PrefixCache, scorer: Scorer, asked: Asked, completions: Sequence[list[int]]
    ) -> tuple[Replay, float]:
        replay = cache.replay(scorer.model)
        _, mask = pad_rows(completions, self.length)
        return completions_of(replay, asked, mask), tokens_saved(replay, cache.sampled)


def completions_of(replay: Replay, asked: Asked, mask: Bool[np.ndarray, "B R"]) -> Replay:
    """Turn the replay of whole rows into one of only their completions, whose tokens `mask` marks."""
    starts = np.repeat([len(prompt) for prompt in asked.prompts], asked.group)
    rows, offsets = np.nonzero(mask)
    places = ..., rows, starts[rows] + offsets

    def cut(whole: np.ndarray) -> np.ndarray:
        values = np.zeros((*whole.shape[:-2], *mask.shape), np.float32)
        values[..., mask] = whole[places]
        return values

    def spread(values: np.ndarray) -> np.ndarray:
        whole = np.zeros(replay.logprobs.shape, np.float32)
        whole[places] = values[..., mask]
        return whole

    return rearranged(replay, cut, lambda cotangent: jax.tree.map(spread, cotangent))


class ConstrainedPolicy:
    """The model's distribution given that the answer is a candidate, which is what `choice` trains too.

    Args:
        sizes: From `largest_sizes`.
    """

    def __init__(self, sizes: dict[str, int]) -> None:
        self._sizes = sizes
        self.length = sizes["length"]

    def sample(
        self, key: PRNGKeyArray, scorer: Scorer, asked: Asked, *, greedily: bool = False
    ) -> tuple[list[Completion], ScoreCompletions]:
        candidates = score_candidates(scorer, asked.questions, asked.conditioning, **self._sizes)
        totals = totals_of(candidates, asked.questions)  # The scorer has applied the temperature.
        picks = np.asarray(sample(key, totals.repeat(asked.group, axis=0), temperature=0 if greedily else 1))
        shares = with_total_one(totals)
        entropies = -(shares * np.log(np.where(shares > 0, shares, 1))).sum(axis=1)

        completions = []
        for row, pick in enumerate(picks):
            number = row // asked.group
            listed = asked.questions[number].candidates
            completions.append(Completion(listed.ids[pick], listed.texts[pick], False, float(entropies[number])))
        return completions, lambda kept: self._read(candidates, asked, kept)

    def score(self, scorer: Scorer, asked: Asked, completions: Sequence[list[int]]) -> tuple[Replay, float]:
        candidates = score_candidates(scorer, asked.questions, asked.conditioning, **self._sizes)
        return self._read(candidates, asked, completions)

    def _read(self, candidates: Replay, asked: Asked, completions: Sequence[list[int]]) -> tuple[Replay, float]:
        """A completion's log-probabilities depend on the total of every candidate, and so does their gradient."""
        answers, mask = pad_rows(completions, self.length)
        agrees = np.zeros((len(completions), self._sizes["count"], self.length), bool)
        for row, answer in enumerate(answers):
            listed, _ = pad_rows(asked.questions[row // asked.group].candidates.ids, self.length)
            agrees[row, : len(listed)] = np.logical_and.accumulate((listed == answer) | ~mask[row], axis=1)
        totals = jnp.asarray(totals_of(candidates, asked.questions))
        logprobs, pullback = jax.vjp(lambda totals: _constrained(totals, agrees), totals)

        def to_candidates(cotangent: Readout) -> Readout:
            (of_totals,) = pullback(cotangent.logprobs * mask)
            of_tokens = np.broadcast_to(np.asarray(of_totals)[..., None], candidates.logprobs.shape)
            zeros = np.zeros_like(of_tokens)
            return Readout(of_tokens, zeros, zeros)  # type: ignore[arg-type]

        # Only the log-probabilities are defined within the candidates.
        replay = rearranged(candidates, lambda _: np.zeros(mask.shape, np.float32), to_candidates)
        return replay.replace(logprobs=np.asarray(logprobs)), share_saved(replay, unshared_tokens(asked.questions))


@jax.jit
def _constrained(totals: Float[Array, "Q C"], agrees: Bool[Array, "B C R"]) -> Float[Array, "B R"]:
    return constrained_logprobs(totals.repeat(len(agrees) // len(totals), axis=0), agrees)
