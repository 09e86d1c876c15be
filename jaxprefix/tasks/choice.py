"""Choice: raise the probability of a row's accepted answers among its candidates, by the automaton loss."""

import dataclasses
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float, Int
from pydantic import NonNegativeFloat

from jaxprefix import automata
from jaxprefix.binding import Gradients, Model
from jaxprefix.data import Example, load_examples
from jaxprefix.errors import InputError
from jaxprefix.language.candidates import (
    CandidateCompiler,
    CandidateConfig,
    Question,
    ScoredCandidates,
    as_texts,
    largest_sizes,
)
from jaxprefix.language.config import LanguageConfig
from jaxprefix.language.scorer import Scorer
from jaxprefix.models import Latent
from jaxprefix.objectives import choice_loss
from jaxprefix.run_config import RunConfig
from jaxprefix.settings import suggest
from jaxprefix.tasks.language import LanguageTask, differentiate, eval_means
from jaxprefix.tasks.task import Progress, Report

__all__ = ["Choice"]


class ChoiceConfig(LanguageConfig, CandidateConfig):
    task: Literal["choice"] = "choice"
    """What to train."""
    learning_rate: NonNegativeFloat = 2e-5
    """AdamW's peak learning rate."""


class _Row(NamedTuple):
    example: Example
    question: Question
    accepted: list[int]


class Choice(LanguageTask):
    """The `answer` column holds a row's accepted answer, or a list of them; see `Task`."""

    Config: type[RunConfig] = ChoiceConfig

    def __init__(self, config: ChoiceConfig, model_files: Path | None) -> None:
        train, held_out = load_examples(config.data, ["answer", *filter(None, [config.choices_column])])
        examples = train + held_out
        answers = [
            as_texts(a if isinstance(a := e.columns["answer"], list) else [a], e.place, "answer") for e in examples
        ]
        given = config.candidates_of(examples)
        self._normalized, lists = given is not None, given or answers
        texts = [config.data.target_delimiter, *config.stop_strings, *set().union(*lists)]
        super().__init__(config, model_files, train, held_out, texts)
        compiler = CandidateCompiler(self._arch, self._tokenizer, config.stop_strings, config.data.target_delimiter)
        rows = [
            _Row(e, compiler(e, candidates, **self._template_options(e)), _find(accepted, candidates, e.place))
            for e, candidates, accepted in zip(examples, lists, answers, strict=True)
        ]
        self._train, self._eval = rows[: len(train)], rows[len(train) :]
        self._arcs = max(len(row.question.candidates.arcs) for row in rows)
        self._sizes = largest_sizes([row.question for row in rows])
        self._schedule(
            [row.question.ids for row in self._train], [row.question.ids for row in rows], config.rows_per_step
        )

    def gradients(self, model: Model, step: int) -> tuple[Gradients, Report]:
        rows = [self._train[index] for index in self._batch(step)]
        scored, metrics, cotangent = self._run(self._scorer(model), rows, self._latent(step))
        self._num_tokens += sum(len(row.question.ids) + len(ids) for row in rows for ids in row.question.candidates.ids)
        metrics |= {"tokens_saved": scored.tokens_saved, **self._totals(step)}
        return scored.backward(model, cotangent), Report(metrics, [])

    def evaluate(self, model: Model, step: int, progress: Progress) -> Report:
        batches, predictions = [], []
        for scorer, rows in self._eval_batches(model, self._eval, progress):
            scored, metrics, _ = self._run(scorer, rows, None)
            batches.append((len(rows), metrics))
            predictions += [
                self._prediction(row, shares) for row, shares in zip(rows, scored.probabilities, strict=True)
            ]
        return Report(eval_means(batches), predictions if self._normalized else [])

    def _run(self, scorer: Scorer, rows: list[_Row], latent: Latent) -> tuple[ScoredCandidates, dict[str, float], Any]:
        scored = ScoredCandidates(scorer, [row.question for row in rows], latent=latent, **self._sizes)
        lists = [row.question.candidates for row in rows]
        graphs = automata.stack([c.graph for c in lists], min_states=self._arcs + 1, min_arcs=self._arcs)
        places, accepted = np.zeros(graphs.weights.shape, np.int32), np.zeros(graphs.final.shape, bool)
        for index, (row, candidates) in enumerate(zip(rows, lists, strict=True)):
            places[index, : len(candidates.arcs)] = candidates.arcs @ [self._sizes["length"], 1]
            accepted[index, np.take(candidates.ends, row.accepted)] = True
        metrics, cotangents = differentiate(
            _mean_loss,
            {"logprobs": scored.logprobs},
            places=places,
            # A layout serves only sums over frames, and would differ from batch to batch.
            graphs=dataclasses.replace(graphs, layout=None),
            accepted=accepted,
            normalized=np.full(len(rows), self._normalized),
        )
        if self._normalized:
            best = scored.totals.argmax(axis=1)
            metrics["accuracy"] = float(np.mean([pick in row.accepted for pick, row in zip(best, rows, strict=True)]))
        return scored, metrics, cotangents["logprobs"]

    def _prediction(self, row: _Row, probabilities: Float[np.ndarray, " C"]) -> dict[str, Any]:
        return {
            "prompt": self._tokenizer.render(
                row.example.prompt, row.example.place, **self._template_options(row.example)
            ),
            "completion": row.question.candidates.texts[probabilities.argmax()],
            "probability": float(probabilities.max()),
        }


def _mean_loss(
    logprobs: Float[Array, "B C R"],
    places: Int[Array, "B arcs"],
    graphs: automata.Automaton,
    accepted: Bool[Array, "B states"],
    normalized: Bool[Array, " B"],
) -> tuple[Float[Array, ""], dict]:
    scores = logprobs.reshape(len(logprobs), -1)[np.arange(len(logprobs))[:, None], places]
    return choice_loss(scores, graphs, accepted, normalized).mean(), {}


def _find(accepted: list[str], candidates: list[str], place: str) -> list[int]:
    plain = [candidate.strip() for candidate in candidates]
    for answer in accepted:
        if answer.strip() not in plain:
            raise InputError(
                f"{place}: the accepted answer {answer!r} is not a candidate.{suggest(answer, candidates)}"
            )
    return [candidates.index(answer) if answer in candidates else plain.index(answer.strip()) for answer in accepted]
