"""Direct preference optimisation, on pairs that run their prompt once."""

from typing import Literal, Self

import jax.numpy as jnp
import numpy as np
import pydantic
from jaxtyping import Array, Float
from pydantic import Field, PositiveFloat

from jaxprefix.data import Example
from jaxprefix.data.turns import Marked
from jaxprefix.language.loss_inputs import Batch
from jaxprefix.objectives import PreferenceLoss
from jaxprefix.programs import Replay
from jaxprefix.settings import fields_from
from jaxprefix.tasks.task import Encoded, Task, TaskConfig

__all__ = ["DPO"]


class DPOConfig(TaskConfig):
    task: Literal["dpo"] = "dpo"
    """What to train."""
    loss_type: Literal["sigmoid", "ipo", "robust"] = "sigmoid"
    """DPO's loss; IPO's, on log-probabilities per token; or the unbiased one for noisy labels."""
    beta: PositiveFloat = 0.1
    """The higher it is, the closer the model stays to the frozen starting model."""
    label_smoothing: float = Field(default=0.0, ge=0, lt=0.5)
    """The chance that a label is wrong. With `sigmoid` this is conservative DPO."""

    @pydantic.field_validator("loss_type", mode="before")
    @classmethod
    def _as_trl_lists_it(cls, value: object) -> object:
        return value[0] if isinstance(value, list) and len(value) == 1 else value

    @pydantic.model_validator(mode="after")
    def _smoothing_applies(self) -> Self:
        if self.label_smoothing and self.loss_type == "ipo":
            raise ValueError("label_smoothing is not implemented for loss_type=ipo.")
        return self


class _Rejected(Marked):
    """A sequence of the rejected answer. An answer has several if the chat template rewrites its earlier turns."""


class DPO(Task):
    """Each example is a chosen and a rejected answer to one prompt."""

    Config = DPOConfig
    columns = ("chosen", "rejected")
    uses_reference = True

    def rows(self, example: Example) -> list[Marked]:
        chosen = self._encode_turns(example, example.columns["chosen"], self.config.max_length)
        rejected = self._encode_turns(example, example.columns["rejected"], self.config.max_length)
        return [*chosen, *map(_Rejected._make, rejected)]

    def loss(self, replay: Replay, batch: Batch) -> tuple[Float[Array, ""], dict[str, Float[Array, ""]]]:
        assert batch.reference_logprobs is not None
        lengths = _by_pair(batch.scored.astype(np.float32), batch)
        logprobs = _by_pair(replay.logprobs, batch)
        preference_loss = fields_from(PreferenceLoss, self.config)
        loss, metrics = preference_loss(logprobs, _by_pair(batch.reference_logprobs, batch), lengths)
        metrics["entropy"] = replay.entropy.sum() / lengths.sum()
        metrics["mean_token_accuracy"] = _by_pair(replay.accuracy, batch)[:, 0].sum() / lengths[:, 0].sum()
        return loss, metrics

    def _reason_to_drop(self, rows: list[Marked]) -> str | None:
        scored_rows = [row for row in rows if row.scored.any()]
        chosen = [row for row in scored_rows if not isinstance(row, _Rejected)]
        rejected = [row for row in scored_rows if isinstance(row, _Rejected)]
        if not (chosen and rejected):
            return super()._reason_to_drop(rows)
        if len(chosen) == len(rejected) and all(map(_is_scored_alike, chosen, rejected)):
            return "have identical chosen and rejected tokens after the template and the cut"
        return None

    def _row_numbers(self, examples: list[Encoded]) -> dict[str, np.ndarray]:
        is_rejected = [isinstance(row, _Rejected) for _, rows in examples for row in rows]
        return super()._row_numbers(examples) | {"is_rejected": np.array(is_rejected, np.int32)}


def _is_scored_alike(first: Marked, second: Marked) -> bool:
    """Whether two sequences score the same tokens in the same context. What follows the last of those has no effect."""
    end = np.flatnonzero(first.scored)[-1] + 1
    is_marked_alike = np.array_equal(np.flatnonzero(first.scored), np.flatnonzero(second.scored))
    return is_marked_alike and np.array_equal(first.ids[:end], second.ids[:end])


def _by_pair(values: Float[Array, "B S"], batch: Batch) -> Float[Array, "pairs 2"]:
    """Sum over all the tokens of each answer."""
    answers = 2 * batch.examples + batch.numbers["is_rejected"]
    is_of_answer = answers[None, :] == np.arange(2 * batch.num_examples)[:, None]
    return jnp.where(is_of_answer, values.sum(axis=1)[None, :], 0).sum(axis=1).reshape(-1, 2)
