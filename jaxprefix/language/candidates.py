"""Candidate answers: compile each list once into an automaton, and score them all under their prompts."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple, Self

import jax
import numpy as np
import pydantic
from jaxtyping import Float, Int

from jaxprefix import automata
from jaxprefix.data import Example, Tokenizer, delimited, read_choices
from jaxprefix.errors import InputError
from jaxprefix.language.completer import StopConfig, check_ids
from jaxprefix.language.scorer import Scorer
from jaxprefix.models import Architecture, Conditioning
from jaxprefix.programs import Replay
from jaxprefix.programs.replay import rearranged
from jaxprefix.settings import Several

__all__ = [
    "CandidateCompiler",
    "CandidateConfig",
    "Candidates",
    "Question",
    "as_texts",
    "largest_sizes",
    "score_candidates",
    "totals_of",
    "unshared_tokens",
    "with_total_one",
]


class CandidateConfig(StopConfig):
    choices: Annotated[Several[str], pydantic.Field(min_length=1)] | None = None
    """The candidate answers, the same for every row."""
    choices_file: str | None = None
    """A file of the candidate answers: one a line, or a JSON list."""
    choices_column: str | None = None
    """The column that holds each row's own list of candidate answers."""

    @pydantic.model_validator(mode="after")
    def _has_one_list(self) -> Self:
        if sum(map(bool, (self.choices, self.choices_file, self.choices_column))) > 1:
            raise ValueError("set only one of choices, choices_file and choices_column.")
        return self

    def candidates_of(self, examples: Sequence[Example]) -> list[list[str]] | None:
        """Each example's candidates, if the config has any."""
        column = self.choices_column
        if column:
            return [as_texts(example.columns[column], example.place, column) for example in examples]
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
        arcs = np.zeros((len(graph.sources), 2), int)
        first_to_end: dict[int, int] = {}
        for answer, state in enumerate(ends):
            twin = first_to_end.setdefault(state, answer)
            if twin != answer:
                raise InputError(f"{place}: the answers {texts[twin]!r} and {texts[answer]!r} have the same tokens.")
            # In a trie, arc `state - 1` is the one that leads to `state`.
            for position in reversed(range(len(ids[answer]))):
                arcs[state - 1] = answer, position
                state = graph.sources[state - 1]
        return cls(texts, ids, graph, ends, arcs)


class Question(NamedTuple):
    """A prompt's tokens, and its candidates if its answer is not free."""

    ids: Int[np.ndarray, " P"]
    candidates: Any = None


def largest_sizes(questions: Sequence[Question]) -> dict[str, int]:
    """The options of `score_candidates` under which no batch of these `questions` brings a new shape."""
    lists = [candidates.ids for candidates in {question.candidates for question in questions}]
    return {
        "count": max(map(len, lists)),
        "length": max(len(ids) for answers in lists for ids in answers),
        "longest_prompt": max(len(question.ids) for question in questions),
    }


class CandidateCompiler:
    """Tokenizes and closes candidates, compiling each distinct list once."""

    def __init__(self, arch: Architecture, tokenizer: Tokenizer, stop_strings: Sequence[str], delimiter: str) -> None:
        self._arch = arch
        self._tokenizer = tokenizer
        self._stop = stop_strings[0] if stop_strings else ""
        self._delimiter = delimiter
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
        answer = delimited(example.prompt, text, self._delimiter) + self._stop
        ids = self._tokenizer.encode_text_answer(prompt_ids, answer, example.place, close=not self._stop)
        check_ids(self._arch, ids, example.place, f"the answer {text!r:.80}")
        return ids


def score_candidates(
    scorer: Scorer,
    questions: Sequence[Question],
    conditioning: Conditioning = Conditioning(),  # noqa: B008
    count: int | None = None,
    **sizes: int,
) -> Replay:
    """Score every candidate of every question in one tree. The replay is `[Q, C, R]`, with lists padded to `count`."""
    lists = [question.candidates.ids for question in questions]
    count = count or max(map(len, lists))
    answers = []
    for own in lists:
        answers += own + [[]] * (count - len(own))
    owners = np.arange(len(answers)) // count
    prompts = [question.ids for question in questions]
    replay = scorer.score_after(prompts, owners, answers, conditioning=conditioning.at(owners), **sizes)

    def by_question(values: np.ndarray) -> np.ndarray:
        return values.reshape(len(questions), count, -1)

    return rearranged(replay, by_question, functools.partial(jax.tree.map, lambda x: x.reshape(len(answers), -1)))


def totals_of(candidates: Replay, questions: Sequence[Question]) -> Float[np.ndarray, "Q C"]:
    """Each candidate's log-probability, from the result of `score_candidates`. The padding gets `-inf`."""
    totals = np.asarray(candidates.logprobs).sum(axis=-1)
    counts = np.array([len(question.candidates.ids) for question in questions])
    return np.where(np.arange(totals.shape[1]) < counts[:, None], totals, np.float32(-np.inf))


def with_total_one(totals: Float[np.ndarray, "Q C"]) -> Float[np.ndarray, "Q C"]:
    """Turn log-probabilities into probabilities that sum to 1 over each question's candidates."""
    totals = totals.astype(float)
    return np.exp(totals - np.logaddexp.reduce(totals, axis=1, keepdims=True))


def unshared_tokens(questions: Sequence[Question]) -> int:
    """How many tokens would be run if each candidate had its own copy of its prompt."""
    return sum(len(question.ids) + len(ids) - 1 for question in questions for ids in question.candidates.ids)
