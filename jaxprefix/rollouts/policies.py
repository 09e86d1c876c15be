"""The two ways to answer a batch, freely or within a set of candidates. Each samples and scores from the same work."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxprefix.binding import Gradients, Model
from jaxprefix.language.candidates import Question, ScoredCandidates
from jaxprefix.language.completer import Completion
from jaxprefix.language.continuations import Continuations
from jaxprefix.language.scorer import Scorer, tokens_saved
from jaxprefix.models import Latent
from jaxprefix.objectives import constrained_logprobs
from jaxprefix.programs import pad_rows
from jaxprefix.rollouts.sampler import RolloutSampler
from jaxprefix.sampling import PrefixCache, sample

__all__ = ["ConstrainedPolicy", "FreePolicy", "Policy", "Scores"]


class Scores(NamedTuple):
    """Readouts of `[*depth, B, R]` by name, and the way from their cotangents to the gradient, as in `Replay`."""

    read: Callable[[str], Any]
    backward: Callable[..., Gradients]
    tokens_saved: float


class Policy(Protocol):
    """One model's answers to some questions, each of which has a group of consecutive completions."""

    def sample(self, key: PRNGKeyArray) -> list[Completion]:
        """Draw completions, under the run's temperature and filters."""

    def score(self, completions: Sequence[list[int]]) -> Scores:
        """Score completions under the distribution that they were drawn from. An empty one has no gradient."""


@dataclasses.dataclass
class FreePolicy:
    """Any tokens, up to an end token, a stop string or the length limit. `latent` is one key, or each question's."""

    sampler: RolloutSampler
    scorer: Scorer
    questions: Sequence[Question]
    group: int
    latent: Latent
    _cache: PrefixCache | None = None

    def sample(self, key: PRNGKeyArray) -> list[Completion]:
        prompts = [question.ids for question in self.questions]
        self._cache, completions = self.sampler.roll_out(key, self.scorer.model, prompts, self.group, self.latent)
        return completions

    def score(self, completions: Sequence[list[int]]) -> Scores:
        """What this policy has sampled is read from its cache. Another policy's completions are run."""
        model = self.scorer.model
        prompts = [question.ids for question in self.questions]
        cache = self._cache or self.sampler.follow(model, prompts, self.group, self.latent, completions)
        replay = cache.replay(model)
        starts = np.repeat([len(prompt) for prompt in prompts], self.group)
        sampled = Continuations(replay, starts, pad_rows(completions, self.sampler.completer.max_new_tokens)[1])
        return Scores(sampled.read, sampled.backward, tokens_saved(replay, cache.sampled))


@dataclasses.dataclass
class ConstrainedPolicy:
    """The model's distribution given that the answer is a candidate, which is what `choice` trains too."""

    sizes: dict[str, int]
    scorer: Scorer
    questions: Sequence[Question]
    group: int
    latent: Latent

    @functools.cached_property
    def _scored(self) -> ScoredCandidates:
        return ScoredCandidates(self.scorer, self.questions, latent=self.latent, **self.sizes)

    def sample(self, key: PRNGKeyArray, *, greedily: bool = False) -> list[Completion]:
        totals = self._scored.totals.repeat(self.group, axis=0)  # The scorer has applied the temperature.
        picks = np.asarray(sample(key, totals, temperature=0 if greedily else 1))
        shares = self._scored.probabilities
        entropies = -(shares * np.log(np.where(shares > 0, shares, 1))).sum(axis=1)
        return [
            Completion(question.candidates.ids[pick], question.candidates.texts[pick], False, float(entropy))
            for question, entropy, drawn in zip(self.questions, entropies, picks.reshape(-1, self.group), strict=True)
            for pick in drawn
        ]

    def score(self, completions: Sequence[list[int]]) -> Scores:
        scored, length = self._scored, self.sizes["length"]
        answers, mask = pad_rows(completions, length)
        agrees = np.zeros((len(completions), self.sizes["count"], length), bool)
        for row, answer in enumerate(answers):
            candidates, _ = pad_rows(self.questions[row // self.group].candidates.ids, length)
            agrees[row, : len(candidates)] = np.logical_and.accumulate((candidates == answer) | ~mask[row], axis=1)
        logprobs, pullback = jax.vjp(lambda totals: _constrained(totals, agrees), jnp.asarray(scored.totals))

        def backward(model: Model, logprobs: Float[np.ndarray, "B R"]) -> Gradients:
            (d_totals,) = pullback(logprobs * mask)
            return scored.backward(model, np.broadcast_to(np.asarray(d_totals)[..., None], scored.logprobs.shape))

        return Scores({"logprobs": np.asarray(logprobs)}.get, backward, scored.tokens_saved)


@jax.jit
def _constrained(totals: Float[Array, "Q C"], agrees: Bool[Array, "B C R"]) -> Float[Array, "B R"]:
    return constrained_logprobs(totals.repeat(len(agrees) // len(totals), axis=0), agrees)
