"""Direct preference optimisation, on pairs that run their prompt once."""

from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import pydantic
from pydantic import Field, PositiveFloat

from jaxprefix.binding import Gradients, Model
from jaxprefix.data import Example, load_examples
from jaxprefix.data.shapes import PREFERENCE_COLUMNS, as_preference
from jaxprefix.data.turns import Marked, encode_answer
from jaxprefix.language.config import LanguageConfig
from jaxprefix.language.limits import encode_within, pad_marked, prompts_of
from jaxprefix.language.scorer import Scorer, tokens_saved
from jaxprefix.objectives import PreferenceLoss
from jaxprefix.programs import Replay
from jaxprefix.run_config import RunConfig
from jaxprefix.settings import fields_from
from jaxprefix.tasks.language import LanguageTask, differentiate, eval_means
from jaxprefix.tasks.task import Progress, Report

__all__ = ["DPO"]


class DPOConfig(LanguageConfig):
    task: Literal["dpo"] = "dpo"
    """What to train."""
    max_length: int | None = Field(default=1024, ge=2)
    """Keep this many tokens from the start of each side. Pairs that are cut, or lose an answer, are counted."""
    loss_type: Literal["sigmoid", "ipo", "robust"] = "sigmoid"
    """DPO's loss; IPO's, on log-probabilities per token; or the unbiased one for noisy labels."""
    beta: PositiveFloat = 0.1
    """The higher, the closer the model stays to the frozen starting model."""
    label_smoothing: float = Field(default=0.0, ge=0, lt=0.5)
    """The chance that a label is wrong. With `sigmoid` this is conservative DPO."""

    @property
    def uses_reference(self) -> bool:
        return True

    @pydantic.field_validator("loss_type", mode="before")
    @classmethod
    def _as_trl_lists_it(cls, value: object) -> object:
        return value[0] if isinstance(value, list) and len(value) == 1 else value

    @pydantic.model_validator(mode="after")
    def _smoothing_applies(self) -> Self:
        if self.label_smoothing and self.loss_type == "ipo":
            raise ValueError("label_smoothing is not implemented for loss_type=ipo.")
        return self


class DPO(LanguageTask):
    """Each row is a chosen and a rejected answer to one prompt; see `Task`."""

    Config: type[RunConfig] = DPOConfig

    def __init__(self, config: DPOConfig, model_files: Path | None) -> None:
        train, held_out = load_examples(config.data, optional=PREFERENCE_COLUMNS, reshape=as_preference)
        super().__init__(config, model_files, train, held_out)
        (self._train, counts), (self._eval, more) = (
            encode_within(self._arch, config.max_length, split, examples, self._encode, all)
            for split, examples in (("train", train), ("eval", held_out))
        )
        self._counts = counts | more
        self._width = max(len(sequence.ids) for pair in self._train + self._eval for sequence in pair)
        self._loss = fields_from(PreferenceLoss, config)
        self._schedule(
            [chosen.ids for chosen, _ in self._train], prompts_of(self._train + self._eval), config.rows_per_step
        )

    def gradients(self, model: Model, step: int) -> tuple[Gradients, Report]:
        pairs = [self._train[index] for index in self._batch(step)]
        replay, metrics, cotangent = self._run(self._scorer(model), pairs, self._latent(step))
        self._num_tokens += sum(len(sequence.ids) for pair in pairs for sequence in pair)
        return replay.backward(model, cotangent), Report(metrics | self._totals(step), [])

    def evaluate(self, model: Model, step: int, progress: Progress) -> Report:
        batches = [
            (len(pairs), self._run(scorer, pairs, None)[1])
            for scorer, pairs in self._eval_batches(model, self._eval, progress)
        ]
        return Report(eval_means(batches) | ({} if step else self._counts), [])

    def _run(
        self, scorer: Scorer, pairs: list[list[Marked]], latent: Any
    ) -> tuple[Replay, dict[str, float], np.ndarray]:
        tokens, scored = pad_marked(pairs, self._width)

        def by_pair(values: Any) -> np.ndarray:
            return np.asarray(values).sum(axis=1).reshape(-1, 2)

        reference = by_pair(self._frozen_scorer(scorer.model).score(tokens, scored, latent).logprobs)
        replay, lengths = scorer.score(tokens, scored, latent), by_pair(scored)
        metrics, cotangents = differentiate(
            self._loss, {"logprobs": by_pair(replay.logprobs)}, reference_logprobs=reference, lengths=lengths
        )
        metrics |= {
            "entropy": float(by_pair(replay.entropy).sum() / lengths.sum()),
            "mean_token_accuracy": float(by_pair(replay.accuracy)[:, 0].sum() / lengths[:, 0].sum()),
            "tokens_saved": tokens_saved(replay, scored),
        }
        return replay, metrics, cotangents["logprobs"].reshape(-1, 1) * scored

    def _encode(self, example: Example) -> list[Marked]:
        options = self._template_options(example)
        answers = example.columns["chosen"], example.columns["rejected"]
        return [encode_answer(self._tokenizer, example.prompt, answer, example.place, **options) for answer in answers]
