"""What a task's loss is given beside the replay, and the checks on what a user's task gives back."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from jaxprefix.data import Example
from jaxprefix.data.turns import Marked
from jaxprefix.errors import InputError

__all__ = ["Batch", "check_metrics", "checked_rows", "number_in"]

# The loop writes these itself.
_RESERVED_METRICS = {"step", "epoch", "num_tokens", "grad_norm", "learning_rate", "applied", "skipped"}


class Batch(struct.PyTreeNode):
    """The rows of a step, as `Task.loss` gets them: each example's in turn, in the order that `Task.rows` gave them.

    Attributes:
        tokens: The rows, padded on the right.
        scored: The positions that the replay has scored.
        examples: For each row, the number within the batch of the example that it came from.
        reference_logprobs: The log-probabilities under the model of step 0, if the task `uses_reference`.
        numbers: For each of the task's `number_columns`, the value that each row's example has.
        state: The task's state, in which each number or list of numbers is an array.
        step: The number of updates so far, for a weight that follows a schedule.
        num_examples: How many examples the rows came from. It is a Python number, so it can be a shape.

    Example:
        >>> scored = np.array([[False, True, True], [False, True, False]])
        >>> batch = jp.Batch(np.zeros((2, 3), int), scored, np.array([0, 0]), None, {}, {}, step=0, num_examples=1)
        >>> batch.lengths.tolist()
        [2.0, 1.0]
    """

    tokens: Int[Array, "B S"]
    scored: Bool[Array, "B S"]
    examples: Int[Array, " B"]
    reference_logprobs: Float[Array, "B S"] | None
    numbers: dict[str, Float[Array, " B"]]
    state: dict[str, Any]
    step: Int[Array, ""]
    num_examples: int = struct.field(pytree_node=False)

    @property
    def lengths(self) -> Float[Array, " B"]:
        """The number of scored tokens in each row."""
        return self.scored.sum(axis=1).astype(jnp.float32)


def checked_rows(rows: object, culprit: str) -> list[Marked]:
    """Refuse what is not a list of sequences that can be scored. `culprit` names the example and the method."""
    if not isinstance(rows, list) or not rows or not all(isinstance(row, Marked) for row in rows):
        raise InputError(f"{culprit} must return a list of one or more jp.Marked, and returned {rows!r:.80}.")
    arrays = [row._replace(ids=np.asarray(row.ids), scored=np.asarray(row.scored, bool)) for row in rows]
    for ids, scored in arrays:
        if ids.ndim != 1 or ids.dtype.kind not in "iu" or ids.shape != scored.shape or ids.min(initial=0) < 0:
            raise InputError(f"{culprit} must give each row a list of token ids, and a mark for each of them.")
        if scored[:1].any():
            raise InputError(f"{culprit} scores a row's first token, which has nothing to be predicted from.")
    return arrays


def check_metrics(metrics: dict[str, Any], culprit: str) -> None:
    taken = sorted(_RESERVED_METRICS & metrics.keys())
    if taken:
        raise InputError(f"{culprit} logs {taken[0]!r}, which the trainer logs itself. Choose another name.")
    for name, value in metrics.items():
        if np.ndim(value):
            raise InputError(f"{culprit} must give one number for {name!r}, and gave the shape {np.shape(value)}.")


def number_in(example: Example, column: str) -> float:
    value = example.columns[column]
    try:
        number = float({"true": 1, "false": 0}.get(str(value).strip().lower(), value))
    except (TypeError, ValueError):
        number = np.nan
    if not np.isfinite(number):
        raise InputError(f"{example.place}: {column} must be a finite number, or true or false, got {value!r:.80}.")
    return number
