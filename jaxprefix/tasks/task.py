"""The task that users subclass: an example's rows, and a loss on their replay."""

import copy
import hashlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, ClassVar

import jax
import numpy as np
from jaxtyping import Array, Float
from pydantic import Field

from jaxprefix.binding import Gradients, Model
from jaxprefix.compiling import compiled
from jaxprefix.data import Example, Prompt, load_examples
from jaxprefix.data.prompts import checked_prompt
from jaxprefix.data.shapes import PREFERENCE_COLUMNS, as_preference
from jaxprefix.data.turns import Marked, encode_answer
from jaxprefix.errors import InputError
from jaxprefix.kernels.readout import Readout
from jaxprefix.language.config import LanguageConfig
from jaxprefix.language.counts import RowCounts
from jaxprefix.language.limits import encode_within, pad_marked, prompts_of
from jaxprefix.language.loss_inputs import Batch, check_metrics, checked_rows, number_in
from jaxprefix.language.order import Batches
from jaxprefix.language.scorer import Scorer, tokens_saved
from jaxprefix.models import Conditioning
from jaxprefix.programs import Replay
from jaxprefix.programs.replay import without_work
from jaxprefix.tasks.language import LanguageTask, eval_means
from jaxprefix.tasks.protocol import Progress, Report, State

__all__ = ["Encoded", "Task", "TaskConfig"]

Encoded = tuple[Example, list[Marked]]


class TaskConfig(LanguageConfig):
    max_length: int | None = Field(default=1024, ge=2)
    """Keep this many tokens from the start of a row. Examples that are cut, or lose an answer, are counted."""


class Task(LanguageTask):
    """A training objective of your own. Subclass it, write `rows` and `loss`, and pass the class to `train` as `task`.

    The trainer then shares the rows' prefixes, and takes care of LoRA, the mesh, evaluation, logs and exact resume. The
    task's attributes must not change during a run. A value that does belongs in its state; see `next_state`.

    Attributes:
        Config: The task's config keys. Subclass `Task.Config` to add some, and read them from `self.config`.
        columns: The columns that every example must have, besides its prompt. With `chosen` and `rejected` among them,
            preference pairs are read in every shape that `task: dpo` reads.
        number_columns: Further columns, whose values the loss gets as `batch.numbers`.
        uses_reference: Whether the loss gets `batch.reference_logprobs`.
        first_state: The first value of `batch.state`: numbers and lists of numbers, by name. See `next_state`.

    Example:
        >>> class Imitate(jp.Task):
        ...     columns = ("completion",)
        ...     def rows(self, example):
        ...         return [self.encode(example, example.columns["completion"])]
        ...     def loss(self, replay, batch):
        ...         return -replay.logprobs.sum() / batch.lengths.sum(), {}
        >>> config = {"model": {"family": "llama"}, "data": {"train": [{"prompt": "2+2=", "completion": "4"}]}}
        >>> jp.train(config, task=Imitate, output_dir="run", max_steps=1).role
        'actor'
    """

    Config: Any = TaskConfig
    columns: ClassVar[Sequence[str]] = ()
    number_columns: ClassVar[Sequence[str]] = ()
    uses_reference: bool = False
    first_state: ClassVar[dict[str, Any]] = {}

    def rows(self, example: Example) -> list[Marked]:
        """The token sequences of one example, each with the positions to score. It is called once, before step 1.

        If `max_length` leaves one of them nothing to score, the whole example is dropped and counted.
        """
        raise NotImplementedError

    def loss(self, replay: Replay, batch: Batch) -> tuple[Float[Array, ""], dict[str, Float[Array, ""]]]:
        """The loss of a whole step, and further numbers to log. It is jitted, and evaluation uses it too.

        Its gradient passes through `replay.logprobs` and `replay.entropy`, which are 0 where nothing is scored.
        """
        raise NotImplementedError

    def gradients(
        self, model: Model, examples: list[Example], state: dict[str, Any], step: int
    ) -> tuple[Gradients, dict[str, float]]:
        """Write this in place of `rows` and `loss` for a task that samples. It gives a step's gradient and metrics.

        Draw all randomness from `self.config.seed` and `step`. An evaluation calls it too, and averages the metrics.
        """
        raise NotImplementedError

    def next_state(self, state: dict[str, Any], metrics: dict[str, float]) -> dict[str, Any]:
        """The state after a step that logged these `metrics`, such as a running mean. By default it does not change."""
        return state

    def encode(self, example: Example, answer: Prompt) -> Marked:
        """Tokenize the example's prompt and an `answer`, text or messages, and mark the answer with its end token.

        Among messages, only the assistant's are marked, and not those with `weight: 0` or `train: false`.
        """
        first, *others = self._encode_turns(example, answer)
        if others:
            raise InputError(
                f"{example.place}: the chat template rewrites the answer's earlier turns, so one sequence cannot hold "
                "each turn as it would be sampled. Set chat_template_path to a template that keeps them."
            )
        return first

    def encode_prompt(self, example: Example) -> list[int]:
        """Tokenize the example's prompt, up to where the model is to answer."""
        return self._tokenizer.encode_prompt(example.prompt, example.place, **self._template_options(example))

    def reference(self, model: Model) -> Model:
        """The frozen model of step 0, for `gradients` to call. The task must set `uses_reference`."""
        if not self.uses_reference:
            raise InputError(f"{type(self).__name__} asks for the reference, so it must set uses_reference = True.")
        return self._reference.model(model)

    @property
    def tokenizer(self) -> Any:
        """The model's Hugging Face tokenizer, for rows that `encode` cannot make."""
        return self._tokenizer.backend

    @property
    def end_tokens(self) -> list[int]:
        """The ids at which to stop sampling: the model's end tokens, and those that close a turn in its template."""
        return sorted(self._tokenizer.end_tokens)

    def __init__(self, config: Any = None, model_files: Path | None = None) -> None:
        if config is None:
            raise InputError(
                f"Pass the class {type(self).__name__} itself as the task. The trainer makes the instance."
            )
        self.config = config
        train, held_out = self._load_examples()
        texts = (str(example.columns.get(name, "")) for example in (*train, *held_out) for name in self.columns)
        super().__init__(config, model_files, train, held_out, texts)

        self._train, train_counts = self._encode_all("train", train)
        self._eval, eval_counts = self._encode_all("eval", held_out)
        self._row_counts = [train_counts, eval_counts]
        all_rows = [rows for _, rows in self._train + self._eval]
        self._width = max(len(row.ids) for rows in all_rows for row in rows)
        first_rows = [rows[0].ids for _, rows in self._train]
        self._batches = Batches(
            config, first_rows, prompts_of(all_rows), config.rows_per_step, groups=self._batch_groups()
        )
        self._differentiate = compiled()(self._value_and_grad)
        if not type(self).__module__.startswith("jaxprefix."):
            # A resumed run calls `rows` again, and a user's may draw at random or read a file.
            self.fingerprints["rows"] = _fingerprint(row for _, rows in self._train for row in rows)

    def initial_state(self) -> State:
        return super().initial_state() | {"own": self.first_state}

    def step(self, model: Model, state: State, step: int) -> tuple[Gradients, State, Report]:
        examples = [self._train[index] for index in self._batches.of_step(step)]
        if self._has_own_gradients:
            grads, metrics = self._own_gradients(model, examples, state, step)
        else:
            replay, metrics, cotangent = self._run(self._scorer(model), examples, state, step, self._conditioning(step))
            grads, balancing = self._backward(replay, model, cotangent.logprobs, entropy=cotangent.entropy)
            metrics |= balancing
        state, totals = self._counted(state, sum(len(row.ids) for _, rows in examples for row in rows), step)
        metrics |= totals

        own = self.next_state(copy.deepcopy(state["own"]), dict(metrics))
        if not isinstance(own, dict) or own.keys() != self.first_state.keys():
            raise InputError(
                f"{type(self).__name__}.next_state must return a dict with the keys of first_state, "
                f"{list(self.first_state)}, and returned {own!r:.80}."
            )
        return grads, state | {"own": own}, Report(metrics, [])

    def evaluate(self, model: Model, state: State, step: int, progress: Progress) -> Report:
        batches = []
        for scorer, examples in self._eval_batches(model, self._eval, progress):
            if self._has_own_gradients:
                _, metrics = self._own_gradients(model, examples, state, step)
            else:
                _, metrics, _ = self._run(scorer, examples, state, step, Conditioning())
            batches.append((self._eval_weight(examples), metrics))
        counts = self._count_metrics() if step == 0 and not self._has_own_gradients else {}
        return Report(eval_means(batches) | counts, [])

    @property
    def _has_own_gradients(self) -> bool:
        return type(self).gradients is not Task.gradients

    @property
    def _uses_reference(self) -> bool:
        return self.uses_reference

    def _load_examples(self) -> tuple[list[Example], list[Example]]:
        needed = {*self.columns, *self.number_columns}
        if {"chosen", "rejected"} <= needed:
            return load_examples(self.config.data, needed - {"chosen", "rejected"}, PREFERENCE_COLUMNS, as_preference)
        return load_examples(self.config.data, needed)

    def _encode_turns(self, example: Example, answer: Prompt, max_length: int | None = None) -> list[Marked]:
        """Tokenize as `encode` does, into as many sequences as the chat template makes necessary."""
        if answer != "":
            answer = checked_prompt(answer, example.place, "the answer")
        options = self._template_options(example)
        return encode_answer(self._tokenizer, example.prompt, answer, example.place, max_length, **options)

    def _batch_groups(self) -> np.ndarray | None:
        """The `groups` of `Batches`, for a task that knows which of its training examples belong together."""
        return None

    def _is_usable(self, has_answers: Iterable[object]) -> bool:
        """Whether an example is kept, given which of its rows still have a token to score."""
        return all(has_answers)

    def _reason_to_drop(self, rows: list[Marked]) -> str | None:
        """Why an example is of no use once its `rows` are cut, in words that complete "These rows ..."; or None."""
        if self._is_usable(row.scored.any() for row in rows):
            return None
        if all(len(row.ids) != self.config.max_length for row in rows):
            return "have an answer with no token to learn"
        return f"have no answer within max_length={self.config.max_length}"

    def _known_sequences(self) -> list[Marked]:
        return [row for _, rows in self._train for row in rows]

    def _count_metrics(self) -> dict[str, float]:
        tokens = self._token_counts
        metrics: dict[str, float] = {}
        metrics["data/train_tokens_learned"] = tokens.learned
        metrics["data/train_tokens_shared"] = tokens.shared
        for counts in self._row_counts:
            if counts.total:
                metrics |= counts.metrics
        return metrics

    def _row_numbers(self, examples: list[Encoded]) -> dict[str, np.ndarray]:
        """The `numbers` of a batch."""
        counts = [len(rows) for _, rows in examples]
        numbers = {}
        for name in self.number_columns:
            numbers[name] = np.array([number_in(example, name) for example, _ in examples], np.float32).repeat(counts)
        return numbers

    def _eval_weight(self, examples: list[Encoded]) -> int:
        """How much a batch counts in an evaluation's means."""
        return len(examples)

    def _encode_all(self, split: str, examples: list[Example]) -> tuple[list[Encoded], RowCounts]:
        if not self._has_own_gradients:
            limit = self.config.max_length
            return encode_within(self._arch, limit, split, examples, self._checked_rows, self._reason_to_drop)
        # Only the prompts are known beforehand. They serve to group the examples and to count their tokens.
        prompts = [(example, [Marked.of(self.encode_prompt(example), [])]) for example in examples]
        return prompts, RowCounts(split, len(examples))

    def _checked_rows(self, example: Example) -> list[Marked]:
        for name in self.number_columns:
            number_in(example, name)
        return checked_rows(self.rows(example), f"{example.place}: {type(self).__name__}.rows")

    def _own_gradients(
        self, model: Model, examples: list[Encoded], state: State, step: int
    ) -> tuple[Gradients, dict[str, float]]:
        culprit = f"{type(self).__name__}.gradients"
        result = self.gradients(model, [example for example, _ in examples], copy.deepcopy(state["own"]), step)
        if not _is_a_pair_with_metrics(result) or not isinstance(result[0], Gradients):
            raise InputError(f"{culprit} must return a jp.Gradients and a dict of metrics, such as the loss.")
        grads, metrics = result
        check_metrics(metrics, culprit)
        return grads, {name: float(value) for name, value in metrics.items()}

    def _run(
        self, scorer: Scorer, examples: list[Encoded], state: State, step: int, conditioning: Conditioning
    ) -> tuple[Replay, dict[str, float], Readout]:
        """Score a batch, and give the loss's metrics and its derivative with respect to each readout."""
        tokens, scored = pad_marked([rows for _, rows in examples], self._width)
        owners = np.repeat(np.arange(len(examples)), [len(rows) for _, rows in examples])
        numbers = self._row_numbers(examples)
        reference = None
        if self.uses_reference:
            reference = np.asarray(self._reference_scorer(scorer.model).score(tokens, scored, conditioning).logprobs)
        own_state = {name: np.asarray(value) for name, value in state["own"].items()}
        batch = Batch(tokens, scored, owners, reference, numbers, own_state, np.int32(step), len(examples))  # type: ignore[arg-type]

        replay = scorer.score(tokens, scored, conditioning)
        (_, metrics), cotangent = self._differentiate(without_work(replay), batch)
        metrics = {name: float(x) for name, x in jax.device_get(metrics).items()}
        return replay, {"loss": metrics.pop("loss"), **metrics, "tokens_saved": tokens_saved(replay, scored)}, cotangent

    def _value_and_grad(self, replay: Replay, batch: Batch) -> Any:
        culprit = f"{type(self).__name__}.loss"

        def of_readout(readout: Readout) -> tuple[Array, dict[str, Array]]:
            result = self.loss(replay.replace(**readout._asdict()), batch)
            if not _is_a_pair_with_metrics(result):
                raise InputError(f"{culprit} must return the loss and a dict of further metrics, which may be empty.")
            metrics = result[1] | {"loss": result[0]}
            check_metrics(metrics, culprit)
            return metrics["loss"], metrics

        return jax.value_and_grad(of_readout, has_aux=True)(Readout(replay.logprobs, replay.entropy, replay.accuracy))


def _is_a_pair_with_metrics(result: object) -> bool:
    return isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)


def _fingerprint(rows: Iterable[Marked]) -> str:
    digest = hashlib.sha256()
    for ids, scored in rows:
        digest.update(np.concatenate([[len(ids)], ids, scored]).astype("<i4").tobytes())
    return digest.hexdigest()
