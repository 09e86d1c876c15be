"""Which examples each step of a language task trains on."""

import math
from collections.abc import Sequence

import numpy as np

from jaxprefix.data import batch_indices, prefix_groups
from jaxprefix.data.order import WORTH_SHARING, shared_length
from jaxprefix.language.config import LanguageConfig

__all__ = ["Batches"]


class Batches:
    """The order and the length of a run. A step's batch follows from the seed and the step's number alone.

    Args:
        rows: The tokens of each training example, by which examples are grouped and weighed.
        prompts: The tokens before the first scored one, of every sequence that is trained on or evaluated.
        size: The examples in a batch.
        repeats: The steps that train on each batch.
        full_only: Leave out an epoch's last batch if it would be smaller, as TRL does when it samples.
        groups: Numbers from 0 for the examples that belong in one batch. By default, those that share much.

    Attributes:
        rows: The argument of that name.
        common_prefix: What all `prompts` begin with, if that is long enough to be worth running once.
    """

    def __init__(
        self,
        config: LanguageConfig,
        rows: Sequence[np.ndarray],
        prompts: Sequence[np.ndarray],
        size: int,
        *,
        repeats: int = 1,
        full_only: bool = False,
        groups: np.ndarray | None = None,
    ) -> None:
        self.rows = rows
        self._lengths = np.array([len(row) for row in rows])
        self._size = size
        self._repeats = repeats
        self._seed = config.seed if config.shuffle_dataset else None
        self._groups = None
        if config.group_by_prefix:
            self._groups = prefix_groups(rows) if groups is None else groups

        self._per_epoch: int | None = len(rows) // size if full_only else math.ceil(len(rows) / size)
        if config.spans_epochs or not self._per_epoch:
            self._per_epoch = None
        self.steps_per_epoch = (self._per_epoch or len(rows) / size) * repeats
        self.max_steps = config.steps(self.steps_per_epoch)

        common = min(config.token_budget, *(shared_length(prompts[0], prompt) for prompt in prompts))
        self.common_prefix = prompts[0][: common if common >= WORTH_SHARING else 0]

    def of_step(self, step: int) -> list[int]:
        """The examples of the update that follows `step` earlier ones."""
        batch = step // self._repeats
        return batch_indices(len(self._lengths), self._size, batch, self._seed, self._groups, self._per_epoch)

    def heaviest_steps(self) -> list[int]:
        """The steps of the first epoch's batch with the most tokens, and of its batch with the longest row."""
        steps = range(0, math.ceil(min(self.steps_per_epoch, max(self.max_steps, 1))), self._repeats)
        most_tokens = max(steps, key=lambda step: self._lengths[self.of_step(step)].sum())
        longest_row = max(steps, key=lambda step: self._lengths[self.of_step(step)].max())
        # A batch's second step runs other programs than its first, and any later step runs the second's.
        repeats = range(min(self._repeats, 2))
        return [step + repeat for step in sorted({most_tokens, longest_row}) for repeat in repeats]
