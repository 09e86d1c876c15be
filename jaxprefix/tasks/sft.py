"""Supervised fine-tuning on text, on prompts with completions, and on conversations."""

import functools
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import Field, NonNegativeFloat

from jaxprefix.binding import Gradients, Model
from jaxprefix.data import Example, load_examples
from jaxprefix.data.prompts import as_messages
from jaxprefix.data.shapes import DEMONSTRATION_COLUMNS, as_demonstration
from jaxprefix.data.turns import Marked, encode_answer, encode_conversation
from jaxprefix.language.config import LanguageConfig
from jaxprefix.language.limits import encode_within, pad_marked, prompts_of
from jaxprefix.language.scorer import tokens_saved
from jaxprefix.programs import Replay
from jaxprefix.run_config import RunConfig
from jaxprefix.tasks.language import LanguageTask
from jaxprefix.tasks.task import Progress, Report

__all__ = ["SFT"]


class SFTConfig(LanguageConfig):
    task: Literal["sft"] = "sft"
    """What to train."""
    learning_rate: NonNegativeFloat = 2e-5
    """AdamW's peak learning rate."""
    max_length: int | None = Field(default=1024, ge=2)
    """Keep this many tokens from the start of a row. Rows that are cut, or left with nothing to learn, are counted."""
    assistant_only_loss: bool = True
    """In `messages`, learn only the assistant's turns."""
    completion_only_loss: bool = True
    """In a row with a prompt and a completion, learn only the completion."""


class SFT(LanguageTask):
    """The loss is the mean negative log-probability of all the step's learned tokens; see `Task`."""

    Config: type[RunConfig] = SFTConfig

    def __init__(self, config: SFTConfig, model_files: Path | None) -> None:
        reshape = functools.partial(as_demonstration, templated=bool(config.data.answer))
        train, held_out = load_examples(config.data, optional=DEMONSTRATION_COLUMNS, reshape=reshape)
        super().__init__(config, model_files, train, held_out)
        self._config = config
        (self._train, counts), (self._eval, more) = (
            encode_within(self._arch, config.max_length, split, examples, self._encode, any)
            for split, examples in (("train", train), ("eval", held_out))
        )
        self._counts = counts | more
        self._width = max(len(sequence.ids) for row in self._train + self._eval for sequence in row)
        self._schedule([row[0].ids for row in self._train], prompts_of(self._train + self._eval), config.rows_per_step)

    def gradients(self, model: Model, step: int) -> tuple[Gradients, Report]:
        rows = [self._train[index] for index in self._batch(step)]
        tokens, scored = pad_marked(rows, self._width)
        replay = self._scorer(model).score(tokens, scored, self._latent(step))
        self._num_tokens += sum(len(sequence.ids) for row in rows for sequence in row)
        metrics = _means([_sums(replay, scored)]) | {"tokens_saved": tokens_saved(replay, scored)}
        return replay.backward(model, -(scored / scored.sum())), Report(metrics | self._totals(step), [])

    def evaluate(self, model: Model, step: int, progress: Progress) -> Report:
        sums = []
        for scorer, rows in self._eval_batches(model, self._eval, progress):
            tokens, scored = pad_marked(rows, self._width)
            sums.append(_sums(scorer.score(tokens, scored), scored))
        metrics = {f"eval/{name}": value for name, value in _means(sums).items()} if sums else {}
        return Report(metrics | ({} if step else self._counts), [])

    def _encode(self, example: Example) -> list[Marked]:
        (place, prompt, columns), options = example, self._template_options(example)
        completion, tokenizer = columns["completion"], self._tokenizer
        only_answers = self._config.assistant_only_loss if completion is None else self._config.completion_only_loss
        limit = self._config.max_length if only_answers else None
        if completion is None and isinstance(prompt, str):
            ids = tokenizer.closed(tokenizer.encode_prompt(prompt, place))
            return [Marked.of(ids[:1], ids[1:])]
        if completion is None:
            # Few-shot examples stand before the row's own turns, and are not learned.
            messages, own = as_messages(prompt, "user"), columns.get("messages") or [{"role": "user"}]
            first = len(messages) - len(own) + (own[0]["role"] == "system")
            sequences = encode_conversation(tokenizer, messages, first, place, limit, **options)
        elif isinstance(prompt, str) and isinstance(completion, str):
            sequences = [encode_answer(tokenizer, prompt, completion, place)]
        else:
            history = as_messages(prompt, "user")
            sequences = encode_conversation(
                tokenizer, history + as_messages(completion, "assistant"), len(history), place, limit, **options
            )
        if only_answers:
            return sequences
        ids = sequences[-1].ids.tolist()
        return [Marked.of(ids[:1], ids[1:])]


def _sums(replay: Replay, scored: np.ndarray) -> list[float]:
    return [np.asarray(x).sum(dtype=float) for x in (replay.logprobs, replay.entropy, replay.accuracy, scored)]


def _means(sums: list[list[float]]) -> dict[str, float]:
    logprobs, entropy, hits, count = np.sum(sums, axis=0).tolist()
    return {"loss": -logprobs / count, "entropy": entropy / count, "mean_token_accuracy": hits / count}
