"""The task that users subclass: an example's rows, and a loss on their replay."""

import abc
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int
from pydantic import Field

from jaxprefix.binding import Gradients, Model
from jaxprefix.compiling import compiled
from jaxprefix.data import Example, Prompt, load_examples
from jaxprefix.data.prompts import checked_prompt
from jaxprefix.data.shapes import PREFERENCE_COLUMNS, as_preference
from jaxprefix.data.turns import Marked, encode_answer
from jaxprefix.errors import InputError
from jaxprefix.kernels.readout import Readout
from jaxprefix.language.batches import Batches
from jaxprefix.language.config import LanguageConfig
from jaxprefix.language.limits import encode_within, pad_marked, prompts_of
from jaxprefix.language.scorer import Scorer, tokens_saved
from jaxprefix.models import Conditioning
from jaxprefix.programs import Replay
from jaxprefix.programs.replay import without_work
from jaxprefix.tasks.language import LanguageTask, eval_means
from jaxprefix.tasks.protocol import Progress, Report, State

__all__ = ["Batch", "Encoded", "Task", "TaskConfig"]

Encoded = tuple[Example, list[Marked]]

# The loop writes these itself.
_RESERVED_METRICS = {"loss", "step", "epoch", "num_tokens", "grad_norm", "learning_rate", "applied", "skipped"}


class Batch(NamedTuple):
    """The rows of a step, as `Task.loss` gets them: each example's in turn, in the order that `Task.rows` gave them.

    Attributes:
        tokens: The rows, padded on the right.
        scored: The positions that the replay has scored.
        examples: For each row, the number within the batch of the example that it came from.
        reference_logprobs: The log-probabilities under the model of step 0, if the task `uses_reference`.
        numbers: For each of the task's `number_columns`, the value that each row's example has.
        state: The task's state, in which each number or list of numbers is an array.

    Example:
        >>> scored = np.array([[False, True, True], [False, True, False]])
        >>> batch = jp.Batch(np.zeros((2, 3), int), scored, np.array([0, 0]), None, {}, {})
        >>> batch.lengths.tolist()
        [2.0, 1.0]
    """

    tokens: Int[Array, "B S"]
    scored: Bool[Array, "B S"]
    examples: Int[Array, " B"]
    reference_logprobs: Float[Array, "B S"] | None
    numbers: dict[str, Float[Array, " B"]]
    state: dict[str, Any]

    @property
    def lengths(self) -> Float[Array, " B"]:
        """The number of scored tokens in each row."""
        return self.scored.sum(axis=1).astype(jnp.float32)


class TaskConfig(LanguageConfig):
    max_length: int | None = Field(default=1024, ge=2)
    """Keep this many tokens from the start of a row. Examples that are cut, or lose an answer, are counted."""


class Task(LanguageTask, abc.ABC):
    """A training objective of your own. Subclass it, write `rows` and `loss`, and pass the class to `train` as `task`.

    The trainer then shares the rows' prefixes, and takes care of LoRA, the mesh, evaluation, logs and exact resume. A
    step must not set attributes on the task, because no checkpoint would hold them. Keep such values in `state`.

    Attributes:
        Config: The task's config keys. Subclass `Task.Config` to add some, and read them from `self.config`.
        columns: The columns that every example must have, besides its prompt. With `chosen` and `rejected` among them,
            preference pairs are read in every shape that `task: dpo` reads.
        number_columns: Further columns, whose values the loss gets as `batch.numbers`.
        uses_reference: Whether the loss gets `batch.reference_logprobs`.
        state: The first value of `batch.state`: numbers and lists of numbers, by name. See `next_state`.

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
    state: ClassVar[dict[str, Any]] = {}

    @abc.abstractmethod
    def rows(self, example: Example) -> list[Marked]:
        """The token sequences of one example, each with the positions to score. It is called once, before step 1.

        If `max_length` leaves one of them nothing to score, the whole example is dropped and counted.
        """

    @abc.abstractmethod
    def loss(self, replay: Replay, batch: Batch) -> tuple[Float[Array, ""], dict[str, Float[Array, ""]]]:
        """The loss of a whole step, and further numbers to log. It is jitted, and evaluation uses it too.

        Its gradient passes through `replay.logprobs` and `replay.entropy`, which are 0 where nothing is scored.
        """

    def next_state(self, state: dict[str, Any], metrics: dict[str, float]) -> dict[str, Any]:
        """The state after a step that logged these `metrics`, such as a running mean. By default it does not change."""
        return state

    def encode(self, example: Example, answer: Prompt) -> Marked:
        """Tokenize the example's prompt and an `answer`, text or messages, and mark the answer with its end token."""
        if answer != "":
            answer = checked_prompt(answer, example.place, "the answer")
        return encode_answer(self._tokenizer, example.prompt, answer, example.place, **self._template_options(example))

    @property
    def tokenizer(self) -> Any:
        """The model's Hugging Face tokenizer, for rows that `encode` cannot make."""
        return self._tokenizer.backend

    def __init__(self, config: Any, model_files: Path | None) -> None:
        self.config = config
        train, held_out = self._load_examples()
        texts = (str(example.columns.get(name, "")) for example in (*train, *held_out) for name in self.columns)
        super().__init__(config, model_files, train, held_out, texts)

        self._train, train_counts = self._encode_all("train", train)
        self._eval, eval_counts = self._encode_all("eval", held_out)
        self._counts = train_counts | eval_counts
        all_rows = [rows for _, rows in self._train + self._eval]
        self._width = max(len(row.ids) for rows in all_rows for row in rows)
        first_rows = [rows[0].ids for _, rows in self._train]
        self._batches = Batches(config, first_rows, prompts_of(all_rows), config.rows_per_step)
        self._differentiate = compiled()(self._value_and_grad)

    def initial_state(self) -> State:
        return super().initial_state() | {"own": self.state}

    def step(self, model: Model, state: State, step: int) -> tuple[Gradients, State, Report]:
        examples = [self._train[index] for index in self._batches.of_step(step)]
        replay, metrics, cotangent = self._run(self._scorer(model), examples, state, self._conditioning(step))
        grads = replay.backward(model, cotangent.logprobs, entropy=cotangent.entropy)
        tokens = sum(len(row.ids) for _, rows in examples for row in rows)
        state, totals = self._counted(state, tokens, step)
        metrics |= totals
        return grads, state | {"own": self.next_state(dict(state["own"]), dict(metrics))}, Report(metrics, [])

    def evaluate(self, model: Model, state: State, step: int, progress: Progress) -> Report:
        batches = []
        for scorer, examples in self._eval_batches(model, self._eval, progress):
            _, metrics, _ = self._run(scorer, examples, state, Conditioning())
            batches.append((self._eval_weight(examples), metrics))
        counts = self._counts if step == 0 else {}
        return Report(eval_means(batches) | counts, [])

    @property
    def _uses_reference(self) -> bool:
        return self.uses_reference

    def _load_examples(self) -> tuple[list[Example], list[Example]]:
        needed = {*self.columns, *self.number_columns}
        if {"chosen", "rejected"} <= needed:
            return load_examples(self.config.data, needed - {"chosen", "rejected"}, PREFERENCE_COLUMNS, as_preference)
        return load_examples(self.config.data, needed)

    def _is_usable(self, has_answers: Iterable[object]) -> bool:
        """Whether an example is kept, given which of its rows still have a token to score."""
        return all(has_answers)

    def _eval_weight(self, examples: list[Encoded]) -> int:
        """How much a batch counts in an evaluation's means."""
        return len(examples)

    def _encode_all(self, split: str, examples: list[Example]) -> tuple[list[Encoded], dict[str, float]]:
        return encode_within(self._arch, self.config.max_length, split, examples, self._checked_rows, self._is_usable)

    def _checked_rows(self, example: Example) -> list[Marked]:
        for name in self.number_columns:
            _number_in(example, name)
        rows = self.rows(example)
        culprit = f"{example.place}: {type(self).__name__}.rows"
        if not isinstance(rows, list) or not rows or not all(isinstance(row, Marked) for row in rows):
            raise InputError(f"{culprit} must return a list of one or more jp.Marked, and returned {rows!r:.80}.")
        rows = [Marked(np.asarray(ids), np.asarray(scored, bool)) for ids, scored in rows]
        for ids, scored in rows:
            if ids.ndim != 1 or ids.dtype.kind not in "iu" or ids.shape != scored.shape or ids.min() < 0:
                raise InputError(f"{culprit} must give each row a list of token ids, and a mark for each of them.")
            if scored[0]:
                raise InputError(f"{culprit} scores a row's first token, which has nothing to be predicted from.")
        return rows

    def _run(
        self, scorer: Scorer, examples: list[Encoded], state: State, conditioning: Conditioning
    ) -> tuple[Replay, dict[str, float], Readout]:
        """Score a batch, and give the loss's metrics and its derivative with respect to each readout."""
        tokens, scored = pad_marked([rows for _, rows in examples], self._width)
        owners = np.repeat(np.arange(len(examples)), [len(rows) for _, rows in examples])
        numbers = {}
        for name in self.number_columns:
            numbers[name] = np.array([_number_in(example, name) for example, _ in examples], np.float32)[owners]
        reference = None
        if self.uses_reference:
            reference = np.asarray(self._reference_scorer(scorer.model).score(tokens, scored, conditioning).logprobs)
        own_state = {name: np.asarray(value) for name, value in state["own"].items()}
        batch = Batch._make([tokens, scored, owners, reference, numbers, own_state])

        replay = scorer.score(tokens, scored, conditioning)
        (loss, metrics), cotangent = self._differentiate(without_work(replay), batch)
        metrics = {name: float(x) for name, x in jax.device_get({"loss": loss, **metrics}).items()}
        return replay, metrics | {"tokens_saved": tokens_saved(replay, scored)}, cotangent

    def _value_and_grad(self, replay: Replay, batch: Batch) -> Any:
        def of_readout(readout: Readout) -> tuple[Array, dict[str, Array]]:
            return self._checked_loss(self.loss(replay.replace(**readout._asdict()), batch))

        return jax.value_and_grad(of_readout, has_aux=True)(Readout(replay.logprobs, replay.entropy, replay.accuracy))

    def _checked_loss(self, result: Any) -> tuple[Array, dict[str, Array]]:
        culprit = f"{type(self).__name__}.loss"
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise InputError(f"{culprit} must return the loss and a dict of further metrics, which may be empty.")
        loss, metrics = result
        taken = sorted(_RESERVED_METRICS & metrics.keys())
        if taken:
            raise InputError(f"{culprit} logs {taken[0]!r}, which the trainer logs itself. Choose another name.")
        for name, value in {"loss": loss, **metrics}.items():
            if jnp.ndim(value):
                raise InputError(f"{culprit} must give one number for {name!r}, and gave the shape {jnp.shape(value)}.")
        return loss, metrics


def _number_in(example: Example, column: str) -> float:
    value = example.columns[column]
    try:
        number = float({"true": 1, "false": 0}.get(str(value).strip().lower(), value))
    except (TypeError, ValueError):
        number = np.nan
    if not np.isfinite(number):
        raise InputError(f"{example.place}: {column} must be a finite number, or true or false, got {value!r:.80}.")
    return number
