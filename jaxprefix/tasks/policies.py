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
from jaxprefix.models import Latent, latent_at
from jaxprefix.objectives import constrained_logprobs
from jaxprefix.programs import Program, pad_rows
from jaxprefix.programs.trie import depth_first
from jaxprefix.sampling import sample
from jaxprefix.tasks.candidates import Question, ScoredCandidates
from jaxprefix.tasks.completer import Completer, Completion
from jaxprefix.tasks.continuations import Scored
from jaxprefix.tasks.scorer import Ids, Scorer, tokens_saved

__all__ = ["ConstrainedPolicy", "FreePolicy", "Policy", "Scores"]

# A prompt's backward pass costs about three forward ones, so running it anew costs a third more than reusing it.
_WORTH_REUSING = 3 / 4


class Scores(NamedTuple):
    """Readouts of `[*depth, B, R]` by name, and the way from their cotangents to the gradient, as in `Replay`."""

    read: Callable[[str], Any]
    backward: Callable[..., Gradients]
    tokens_saved: float


class Policy(Protocol):
    """One model's answers to some questions, each of which has a group of consecutive completions."""

    def sample(self, key: PRNGKeyArray, **options: Any) -> list[Completion]:
        """Draw completions, with the filters of `generate`, at the scorer's temperature or at `temperature=0`."""

    def score(self, completions: Sequence[list[int]]) -> Scores:
        """Score completions under the distribution that they were drawn from. An empty one is not run."""


@dataclasses.dataclass
class FreePolicy:
    """Any tokens, up to an end token, a stop string or the length limit. `latent` is one key, or each question's."""

    complete: Completer
    longest_prompt: int
    scorer: Scorer
    questions: Sequence[Question]
    group: int
    latent: Latent
    _program: Program | None = None

    def sample(self, key: PRNGKeyArray, **options: Any) -> list[Completion]:
        self._program = self.scorer.prefill([question.ids for question in self.questions], self.latent)
        return self.complete(key, self.scorer.model, self._program, num_generations=self.group, **options)

    def score(self, completions: Sequence[list[int]]) -> Scores:
        prompts, length = [question.ids for question in self.questions], self.complete.max_new_tokens
        tokens, mask = pad_rows(completions, length)
        is_continued = mask.reshape(len(prompts), -1).sum(axis=1)
        needed = [ids if kept else ids[:1] for ids, kept in zip(prompts, is_continued, strict=True)]
        count = _distinct_tokens(needed)
        # A program holds all its prompts through the backward pass, where a tree of whole rows holds one path.
        is_held = mask.any() and count <= self.scorer.capacity + max(map(len, needed))
        program = self._program if is_held and count >= _WORTH_REUSING * _distinct_tokens(prompts) else None
        self._program, owners = None, np.arange(len(prompts)).repeat(self.group)
        if not is_held:
            sizes = {"length": length, "longest_prompt": self.longest_prompt}
            rows = Scored(
                self.scorer, [prompts[n] for n in owners], completions, latent=latent_at(self.latent, owners), **sizes
            )
            return Scores(rows.read, rows.backward, rows.tokens_saved)
        replay = (program or self.scorer.prefill(needed, self.latent))(self.scorer.model, tokens, mask)
        starts = np.array([[len(ids)] for ids in prompts])[owners]
        saved = tokens_saved(replay, mask, starts)
        return Scores(lambda name: jax.device_get(getattr(replay, name)), replay.backward, saved)


def _distinct_tokens(prompts: Sequence[Ids]) -> int:
    tokens, mask = pad_rows(prompts)
    return int(mask.sum() - depth_first(tokens, mask.sum(axis=1))[1].sum())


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

    def sample(self, key: PRNGKeyArray, **options: Any) -> list[Completion]:
        picks = np.asarray(sample(key, self._scored.totals.repeat(self.group, axis=0), **options))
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
