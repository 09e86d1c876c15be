"""Candidate answers: compile each list once into an automaton, and score them all under their prompts."""

import dataclasses
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple, Self

import numpy as np
import pydantic
from jaxtyping import Float, Int

from jaxprefix import automata
from jaxprefix.binding import Gradients, Model
from jaxprefix.data import Example, Tokenizer, delimited, read_choices
from jaxprefix.errors import InputError
from jaxprefix.language.completer import StopConfig, check_ids
from jaxprefix.language.scorer import Scorer
from jaxprefix.models import Architecture, Latent, latent_at
from jaxprefix.settings import Several

__all__ = [
    "CandidateCompiler",
    "CandidateConfig",
    "Candidates",
    "Question",
    "ScoredCandidates",
    "as_texts",
    "largest_sizes",
]


class CandidateConfig(StopConfig):
    choices: Annotated[Several[str], pydantic.Field(min_length=1)] | None = None
    """The candidate answers, the same for every row."""
    choices_file: str | None = None
    """Or a file of them: one a line, or a JSON list."""
    choices_column: str | None = None
    """Or the column that holds each row's own list."""

    @pydantic.model_validator(mode="after")
    def _has_one_list(self) -> Self:
        if sum(map(bool, (self.choices, self.choices_file, self.choices_column))) > 1:
            raise ValueError("set only one of choices, choices_file and choices_column.")
        return self

    def candidates_of(self, examples: Sequence[Example]) -> list[list[str]] | None:
        """Each example's candidates, if the config has any."""
        if column := self.choices_column:
            return [as_texts(e.columns[column], e.place, column) for e in examples]
        if self.choices_file:
            return [as_texts(read_choices(self.choices_file), self.choices_file, "the list")] * len(examples)
        return [as_texts(list(self.choices), "choices", "the list")] * len(examples) if self.choices else None


def as_texts(values: object, place: str, name: str) -> list[str]:
    """Check a list of answers, and drop its repeats."""
    if not isinstance(values, list) or any(type(value) not in (str, int, float, bool) for value in values):
        raise InputError(f"{place}: {name} must be a list of texts, got {values!r:.80}.")
    if not values:
        raise InputError(f"{place}: {name} is empty, and needs at least one answer.")
    return list(dict.fromkeys(map(str, values)))


@dataclasses.dataclass(frozen=True, eq=False)
class Candidates:
    """Closed answers, and their trie.

    Attributes:
        ends: Each answer's final state.
        arcs: For each arc, an answer that takes it, and which of its tokens that is.
    """

    texts: tuple[str, ...]
    ids: list[list[int]]
    graph: automata.Automaton
    ends: list[int]
    arcs: Int[np.ndarray, "arcs 2"]

    @classmethod
    def compile(cls, texts: tuple[str, ...], ids: list[list[int]], place: str) -> Self:
        graph, ends = automata.trie(ids)
        arcs, first = np.zeros((len(graph.sources), 2), int), dict[int, int]()
        for answer, state in enumerate(ends):
            if (twin := first.setdefault(state, answer)) != answer:
                raise InputError(f"{place}: the answers {texts[twin]!r} and {texts[answer]!r} have the same tokens.")
            for position in reversed(range(len(ids[answer]))):
                arcs[state - 1], state = (answer, position), graph.sources[state - 1]
        return cls(texts, ids, graph, ends, arcs)


class Question(NamedTuple):
    """A prompt's tokens, and its candidates if its answer is not free."""

    ids: Int[np.ndarray, " P"]
    candidates: Any = None


def largest_sizes(questions: Sequence[Question]) -> dict[str, int]:
    """The options of `ScoredCandidates` under which no batch of these `questions` brings a new shape."""
    lists = [candidates.ids for candidates in {question.candidates for question in questions}]
    return {
        "count": max(map(len, lists)),
        "length": max(len(ids) for answers in lists for ids in answers),
        "longest_prompt": max(len(question.ids) for question in questions),
    }


class CandidateCompiler:
    """Tokenizes and closes candidates, compiling each distinct list once."""

    def __init__(self, arch: Architecture, tokenizer: Tokenizer, stop_strings: Sequence[str], delimiter: str) -> None:
        self._arch, self._tokenizer, self._stop, self._delimiter = arch, tokenizer, "".join(stop_strings[:1]), delimiter
        self._compiled: dict[tuple, Candidates] = {}

    def __call__(self, example: Example, texts: Sequence[str], **template_options: Any) -> Question:
        ids = self._tokenizer.encode_prompt(example.prompt, example.place, **template_options)
        key = tuple(texts), delimited(example.prompt, "", self._delimiter)
        if key not in self._compiled:
            closed = [self._close(example, ids, text) for text in texts]
            self._compiled[key] = Candidates.compile(key[0], closed, example.place)
        longest = max(map(len, self._compiled[key].ids))
        check_ids(self._arch, ids, example.place, "the prompt with its longest answer", longest)
        return Question(np.array(ids, np.int32), self._compiled[key])

    def _close(self, example: Example, prompt_ids: list[int], text: str) -> list[int]:
        if self._stop and self._stop in text:
            raise InputError(f"{example.place}: the answer {text!r} holds the stop string {self._stop!r}.")
        closed = delimited(example.prompt, text, self._delimiter) + self._stop
        ids = self._tokenizer.encode_completion(prompt_ids, closed, example.place)
        ids = ids if self._stop else self._tokenizer.closed(ids)
        check_ids(self._arch, ids, example.place, f"the answer {text!r:.80}")
        return ids


class ScoredCandidates:
    """Every candidate of every question, from one tree. Lists are padded to `count` candidates."""

    def __init__(
        self,
        scorer: Scorer,
        questions: Sequence[Question],
        count: int | None = None,
        latent: Latent = None,
        **sizes: int,
    ) -> None:
        lists = [question.candidates.ids for question in questions]
        count = count or max(map(len, lists))
        answers = [ids for answers in lists for ids in answers + [[]] * (count - len(answers))]
        owners = np.arange(len(answers)) // count
        prompts = [question.ids for question in questions]
        options: dict[str, Any] = sizes | {"latent": latent_at(latent, owners)}
        self._replay, self.tokens_saved = scorer.score_after(prompts, owners, answers, **options)
        self.logprobs: Float[np.ndarray, "B C R"] = np.asarray(self._replay.logprobs).reshape(len(questions), count, -1)
        exists = np.arange(count) < np.array([[len(answers)] for answers in lists])
        self.totals: Float[np.ndarray, "B C"] = np.where(exists, self.logprobs.sum(axis=-1), np.float32(-np.inf))

    @property
    def probabilities(self) -> Float[np.ndarray, "B C"]:
        """Normalised over each question's candidates."""
        totals = self.totals.astype(float)
        return np.exp(totals - np.logaddexp.reduce(totals, axis=1, keepdims=True))

    def backward(self, model: Model, logprobs: Float[np.ndarray, "B C R"]) -> Gradients:
        return self._replay.backward(model, logprobs.reshape(-1, logprobs.shape[-1]))
