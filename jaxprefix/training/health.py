"""Detect a run that has diverged, or that continues without learning."""

import logging
from collections.abc import Mapping

from jaxprefix.errors import JaxprefixError

__all__ = ["Health"]

logger = logging.getLogger(__name__)

_MAX_SKIPPED_STEPS = 8
_MAX_STEPS_WITHOUT_SIGNAL = 20


class Health:
    """Watches each step's metrics.

    Attributes:
        skipped: The number of consecutive steps, up to the latest, whose gradient was not finite.
    """

    def __init__(self, max_steps: int, skipped: int = 0) -> None:
        self.skipped = skipped
        self._patience = min(_MAX_STEPS_WITHOUT_SIGNAL, max_steps)
        self._steps_without_signal = 0
        self._has_warned_of_unscored = False

    def observe(self, step: int, metrics: Mapping[str, float]) -> None:
        """Count a finished step, and warn if it shows that the run is not learning."""
        self._observe_skipping(step, metrics)
        self._observe_scoring(step, metrics)
        self._observe_signal(step, metrics)

    def _observe_skipping(self, step: int, metrics: Mapping[str, float]) -> None:
        if metrics["skipped"]:
            self.skipped += 1
            logger.warning("Step %d: the gradient is not finite, so the weights were left as they were.", step)
        else:
            self.skipped = 0

    def _observe_scoring(self, step: int, metrics: Mapping[str, float]) -> None:
        is_all_unscored = metrics.get("num_unscored") and "reward" not in metrics
        if is_all_unscored and not self._has_warned_of_unscored:
            self._has_warned_of_unscored = True
            logger.warning("Step %d: no reward function scored any completion, so nothing was learned from them.", step)

    def _observe_signal(self, step: int, metrics: Mapping[str, float]) -> None:
        has_no_advantage = metrics.get("frac_reward_zero_std") == 1
        if has_no_advantage or metrics["grad_norm"] == 0:
            self._steps_without_signal += 1
        else:
            self._steps_without_signal = 0
        if self._steps_without_signal != self._patience:
            return
        if has_no_advantage:
            advice = "No completion had an advantage: each group's rewards were all equal. Check the rewards."
        else:
            advice = "Check that the data leaves something to learn, and that not every completion is masked."
        logger.warning("Step %d: the last %d steps learned nothing. %s", step, self._patience, advice)

    def check(self) -> None:
        """Raise `JaxprefixError` if the run has diverged."""
        if self.skipped >= _MAX_SKIPPED_STEPS:
            raise JaxprefixError(
                f"The run has diverged: the gradients of the last {self.skipped} steps were not finite. Go back to an "
                "earlier step with `jaxprefix checkpoint restore`, and resume with a lower learning_rate and "
                "--allow-change."
            )
