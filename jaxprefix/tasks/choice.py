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
from jaxprefix.data.turns import Marked
from jaxprefix.errors import InputError
from jaxprefix.language.candidates import (
    CandidateCompiler,
    CandidateConfig,
    Question,
    as_texts,
    largest_sizes,
    score_candidates,
    totals_of,
    unshared_tokens,
    with_total_one,
)
from jaxprefix.language.config import LanguageConfig
from jaxprefix.language.cotangents import differentiate
from jaxprefix.language.order import Batches
from jaxprefix.language.scorer import Scorer, share_saved
from jaxprefix.models import Conditioning
from jaxprefix.objectives.choice import choice_loss
from jaxprefix.programs import Replay
from jaxprefix.settings import suggest
from jaxprefix.tasks.language import LanguageTask, eval_means
from jaxprefix.tasks.protocol import Progress, Report, State

__all__ = ["Choice"]


class ChoiceConfig(LanguageConfig, CandidateConfig):
    task: Literal["choice"] = "choice"
    """What to train."""
    learning_rate: NonNegativeFloat = 2e-5
    """The peak learning rate."""


class _Row(NamedTuple):
    example: Example
    question: Question
    accepted: list[int]


class Choice(LanguageTask):
    """The `answer` column holds a row's accepted answer, or a list of them."""

    Config = ChoiceConfig

    def __init__(self, config: ChoiceConfig, model_files: Path | None) -> None:
        needed = ["answer", config.choices_column] if config.choices_column else ["answer"]
        train, held_out = load_examples(config.data, needed)
        examples = train + held_out
        answers = [_accepted_answers(example) for example in examples]
        given = config.candidates_of(examples)
        self._has_candidates = given is not None
        lists = given or answers
        texts = [config.data.target_delimiter, *config.stop_strings, *set().union(*lists)]
        super().__init__(config, model_files, train, held_out, texts)

        compiler = CandidateCompiler(self._arch, self._tokenizer, config.stop_strings, config.data.target_delimiter)
        rows = []
        for example, candidates, accepted in zip(examples, lists, answers, strict=True):
            question = compiler(example, candidates, **self._template_options(example))
            rows.append(_Row(example, question, _find(accepted, candidates, example.place)))
        self._train = rows[: len(train)]
        self._eval = rows[len(train) :]
        self._arcs = max(len(row.question.candidates.arcs) for row in rows)
        self._sizes = largest_sizes([row.question for row in rows])
        prompts = [row.question.ids for row in rows]
        self._batches = Batches(config, prompts[: len(train)], prompts, config.rows_per_step)

    def step(self, model: Model, state: State, step: int) -> tuple[Gradients, State, Report]:
        rows = [self._train[index] for index in self._batches.of_step(step)]
        replay, metrics, cotangent = self._run(self._scorer(model), rows, self._conditioning(step))
        questions = [row.question for row in rows]
        unshared = unshared_tokens(questions)
        last_tokens = sum(len(question.candidates.ids) for question in questions)  # They are scored, and not run.
        state, totals = self._counted(state, unshared + last_tokens, step)
        metrics |= {"tokens_saved": share_saved(replay, unshared)} | totals
        grads, balancing = self._backward(replay, model, cotangent)
        return grads, state, Report(metrics | balancing, [])

    def evaluate(self, model: Model, state: State, step: int, progress: Progress) -> Report:
        batches = []
        predictions: list[dict[str, Any]] = []
        for scorer, rows in self._eval_batches(model, self._eval, progress):
            replay, metrics, _ = self._run(scorer, rows, Conditioning())
            batches.append((len(rows), metrics))
            probabilities = with_total_one(totals_of(replay, [row.question for row in rows]))
            predictions += map(self._prediction, rows, probabilities)
        return Report(eval_means(batches), predictions if self._has_candidates else [])

    def _known_sequences(self) -> list[Marked]:
        """Each prompt with each of its accepted answers. The other candidates are only weighed against those."""
        sequences = []
        for _, question, accepted in self._train:
            sequences += [Marked.of(question.ids.tolist(), list(question.candidates.ids[index])) for index in accepted]
        return sequences

    def _run(
        self, scorer: Scorer, rows: list[_Row], conditioning: Conditioning
    ) -> tuple[Replay, dict[str, float], Any]:
        questions = [row.question for row in rows]
        replay = score_candidates(scorer, questions, conditioning, **self._sizes)
        lists = [question.candidates for question in questions]
        graphs = automata.stack([each.graph for each in lists], min_states=self._arcs + 1, min_arcs=self._arcs)

        # Each arc of a trie takes its score from one token of one candidate.
        places = np.zeros(graphs.weights.shape, np.int32)
        accepted = np.zeros(graphs.final.shape, bool)
        for index, (row, candidates) in enumerate(zip(rows, lists, strict=True)):
            places[index, : len(candidates.arcs)] = candidates.arcs @ [self._sizes["length"], 1]
            accepted[index, np.take(candidates.ends, row.accepted)] = True
        metrics, cotangents = differentiate(
            _mean_loss,
            {"logprobs": replay.logprobs},
            places=places,
            # A layout serves only sums over frames, and would differ from batch to batch.
            graphs=dataclasses.replace(graphs, layout=None),
            accepted=accepted,
            normalized=np.full(len(rows), self._has_candidates),
        )
        if self._has_candidates:
            best = totals_of(replay, questions).argmax(axis=1)
            metrics["accuracy"] = float(np.mean([pick in row.accepted for pick, row in zip(best, rows, strict=True)]))
        return replay, metrics, cotangents["logprobs"]

    def _prediction(self, row: _Row, probabilities: Float[np.ndarray, " C"]) -> dict[str, Any]:
        return {
            "prompt": self._prompt_text(row.example),
            "completion": row.question.candidates.texts[probabilities.argmax()],
            "probability": float(probabilities.max()),
        }


def _accepted_answers(example: Example) -> list[str]:
    answer = example.columns["answer"]
    return as_texts(answer if isinstance(answer, list) else [answer], example.place, "answer")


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
