"""Notice a run that goes on without learning."""

import logging
from collections.abc import Mapping

from jaxprefix.errors import JaxprefixError

__all__ = ["Health"]

logger = logging.getLogger(__name__)

_MOST_SKIPPED = 8
_MOST_WITHOUT_SIGNAL = 20


class Health:
    """Watches each step's metrics.

    Attributes:
        skipped: How many of the latest steps, in a row, had no finite gradient.
    """

    def __init__(self, max_steps: int, skipped: int = 0) -> None:
        self.skipped = skipped
        self._patience = min(_MOST_WITHOUT_SIGNAL, max_steps)
        self._without_signal = 0
        self._has_warned_of_unscored = False

    def observe(self, step: int, metrics: Mapping[str, float]) -> None:
        self.skipped = self.skipped + 1 if metrics["skipped"] else 0
        if metrics["skipped"]:
            logger.warning("Step %d: the gradient is not finite, so the weights were left as they were.", step)
        if metrics.get("num_unscored") and "reward" not in metrics and not self._has_warned_of_unscored:
            self._has_warned_of_unscored = True
            logger.warning("Step %d: no reward function scored any completion, so nothing was learned from them.", step)
        has_no_advantage = metrics.get("frac_reward_zero_std") == 1
        self._without_signal = self._without_signal + 1 if has_no_advantage or metrics["grad_norm"] == 0 else 0
        if self._without_signal == self._patience:
            cause = "Check that the data leaves something to learn, and that not every completion is masked."
            if has_no_advantage:
                cause = "No completion had an advantage: each group's rewards were all equal. Check the rewards."
            logger.warning("Step %d: the last %d steps learned nothing. %s", step, self._patience, cause)

    def check(self) -> None:
        if self.skipped >= _MOST_SKIPPED:
            raise JaxprefixError(
                f"The run has diverged: the gradients of the last {self.skipped} steps were not finite. Go back to an "
                "earlier step with `jaxprefix checkpoint restore`, and resume with a lower learning_rate and "
                "--allow-change."
            )
