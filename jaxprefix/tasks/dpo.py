"""Direct preference optimisation, on pairs that run their prompt once."""

from typing import Literal, Self

import pydantic
from jaxtyping import Array, Float
from pydantic import Field, PositiveFloat

from jaxprefix.data import Example
from jaxprefix.data.turns import Marked
from jaxprefix.language.loss_inputs import Batch
from jaxprefix.objectives import PreferenceLoss
from jaxprefix.programs import Replay
from jaxprefix.settings import fields_from
from jaxprefix.tasks.task import Task, TaskConfig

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


class DPO(Task):
    """Each example is a chosen and a rejected answer to one prompt."""

    Config = DPOConfig
    columns = ("chosen", "rejected")
    uses_reference = True

    def rows(self, example: Example) -> list[Marked]:
        return [self.encode(example, example.columns[side]) for side in self.columns]

    def loss(self, replay: Replay, batch: Batch) -> tuple[Float[Array, ""], dict[str, Float[Array, ""]]]:
        assert batch.reference_logprobs is not None
        lengths = batch.lengths.reshape(-1, 2)
        preference_loss = fields_from(PreferenceLoss, self.config)
        loss, metrics = preference_loss(_by_pair(replay.logprobs), _by_pair(batch.reference_logprobs), lengths)
        metrics["entropy"] = replay.entropy.sum() / lengths.sum()
        metrics["mean_token_accuracy"] = _by_pair(replay.accuracy)[:, 0].sum() / lengths[:, 0].sum()
        return loss, metrics


def _by_pair(values: Float[Array, "2*pairs S"]) -> Float[Array, "pairs 2"]:
    return values.sum(axis=1).reshape(-1, 2)
