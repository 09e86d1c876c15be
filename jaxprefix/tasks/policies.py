"""The two ways to sample answers and then score them alike: freely, or within a set of candidates."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxprefix.binding import Gradients, Model
from jaxprefix.objectives import constrained_logprobs
from jaxprefix.programs import pad_rows
from jaxprefix.sampling import sample
from jaxprefix.tasks.candidates import Question, ScoredCandidates, largest_sizes
from jaxprefix.tasks.completer import Completer, Completion
from jaxprefix.tasks.continuations import Scored

__all__ = ["ConstrainedPolicy", "FreePolicy", "Policy", "Scores"]


class Scores(NamedTuple):
    """Readouts of `[*depth, B, R]` by name, and the way from their cotangents to the gradient."""

    read: Callable[[str], Any]
    backward: Callable[..., Gradients]
    tokens_saved: float


class Policy(Protocol):
    """Each question has `group` consecutive completions, of at most `length` tokens."""

    length: int

    def sample(
        self, key: PRNGKeyArray, model: Model, questions: Sequence[Question], group: int, **options: Any
    ) -> list[Completion]:
        """Draw completions, with the options of `generate`."""

    def score(
        self, model: Model, questions: Sequence[Question], completions: Sequence[list[int]], **options: Any
    ) -> Scores:
        """Score completions, with the options of `score`, under the distribution that they were drawn from."""


class FreePolicy:
    """Any tokens, up to an end token, a stop string or the length limit."""

    def __init__(self, complete: Completer, length: int, questions: Sequence[Question]) -> None:
        self._complete, self.length = complete, length
        self._longest_prompt = max(len(question.ids) for question in questions)

    def sample(
        self, key: PRNGKeyArray, model: Model, questions: Sequence[Question], group: int, **options: Any
    ) -> list[Completion]:
        return self._complete(key, model, [question.ids for question in questions], num_generations=group, **options)

    def score(
        self, model: Model, questions: Sequence[Question], completions: Sequence[list[int]], **options: Any
    ) -> Scores:
        prompts = [question.ids for question in questions for _ in range(len(completions) // len(questions))]
        scored = Scored(model, prompts, completions, length=self.length, longest_prompt=self._longest_prompt, **options)
        return Scores(scored.read, scored.backward, scored.tokens_saved)


class ConstrainedPolicy:
    """The model's distribution given that the answer is a candidate, which is what `choice` trains too."""

    def __init__(self, questions: Sequence[Question]) -> None:
        self._sizes = largest_sizes(questions)
        self.length = self._sizes["length"]

    def sample(
        self, key: PRNGKeyArray, model: Model, questions: Sequence[Question], group: int, **options: Any
    ) -> list[Completion]:
        greedy = not options["temperature"]
        scored = self._scored(model, questions, group, options | {"temperature": options["temperature"] or 1.0})
        picks = np.asarray(sample(key, scored.totals.repeat(group, axis=0), temperature=0 if greedy else 1))
        shares = scored.probabilities
        entropies = -(shares * np.log(np.where(shares > 0, shares, 1))).sum(axis=1)
        return [
            Completion(question.candidates.ids[pick], question.candidates.texts[pick], False, float(entropy))
            for question, entropy, drawn in zip(questions, entropies, picks.reshape(-1, group), strict=True)
            for pick in drawn
        ]

    def score(
        self, model: Model, questions: Sequence[Question], completions: Sequence[list[int]], **options: Any
    ) -> Scores:
        group = len(completions) // len(questions)
        scored = self._scored(model, questions, group, options)
        answers, mask = pad_rows(completions, self.length)
        agrees = np.zeros((len(completions), self._sizes["count"], self.length), bool)
        for row, answer in enumerate(answers):
            candidates, _ = pad_rows(questions[row // group].candidates.ids, self.length)
            agrees[row, : len(candidates)] = np.logical_and.accumulate((candidates == answer) | ~mask[row], axis=1)
        logprobs, pullback = jax.vjp(lambda totals: _constrained(totals, agrees), jnp.asarray(scored.totals))

        def backward(model: Model, logprobs: Float[np.ndarray, "B R"]) -> Gradients:
            (d_totals,) = pullback(logprobs * mask)
            return scored.backward(model, np.broadcast_to(np.asarray(d_totals)[..., None], scored.logprobs.shape))

        return Scores({"logprobs": np.asarray(logprobs)}.get, backward, scored.tokens_saved)

    def _scored(self, model: Model, questions: Sequence[Question], group: int, options: dict) -> ScoredCandidates:
        if options.get("latent") is not None and options["latent"].ndim:
            options = options | {"latent": options["latent"][::group]}
        return ScoredCandidates(model, questions, **self._sizes, **options)


@jax.jit
def _constrained(totals: Float[Array, "Q C"], agrees: Bool[Array, "B C R"]) -> Float[Array, "B R"]:
    return constrained_logprobs(totals.repeat(len(agrees) // len(totals), axis=0), agrees)
