"""What the training loop asks of a task."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from jaxprefix.binding import Gradients, Model
from jaxprefix.checkpoints import RunFolder

__all__ = ["Progress", "Report", "State", "Trainable"]

Progress = Callable[[int, int], None]
"""Is told how many rows of an evaluation are done, and of how many."""

State = dict[str, Any]
"""All that one step leaves for the next, besides the model. It is JSON, and is saved with every checkpoint."""


class Report(NamedTuple):
    """Numbers to log, and the rows behind them: samples from a step, or an evaluation's predictions.

    `trajectories` are a step's lines of `trajectories.jsonl`.
    """

    metrics: dict[str, Any]
    rows: list[dict[str, Any]]
    trajectories: Sequence[dict[str, Any]] = ()


class Trainable(Protocol):
    """Turns batches into gradients. A step follows from the seed, the step's number and the state, and nothing else.

    Attributes:
        fingerprints: Those of the inputs that the task has read, by their config keys.
    """

    Config: Any
    fingerprints: dict[str, str]

    def __init__(self, config: Any, model_files: Path | None) -> None:
        """Read and check the data. A resumed run gives the folder that `save_model_files` wrote."""

    @property
    def max_steps(self) -> int:
        """The length of the run."""

    def initial_model(self) -> Model:
        """Load or draw the model of step 0, in arrays of its own."""

    def initial_state(self) -> State:
        """The state of step 0. It is asked for after `initial_model`."""

    def restore(self, state: State, model: Model) -> tuple[Model, State]:
        """In place of `initial_model`, take up a saved model and state, and give them as this run holds them."""

    def step(self, model: Model, state: State, step: int) -> tuple[Gradients, State, Report]:
        """Compute the gradient of the update that follows `step` earlier ones, and the next state."""

    def evaluate(self, model: Model, state: State, step: int, progress: Progress) -> Report:
        """Evaluate on the held-out data, if there is any."""

    def save_model_files(self, run: RunFolder, model: Model) -> None:
        """Write what is needed to use the model, besides the parameters that are trained."""

    @staticmethod
    def amend_model_files(config: Any, folder: Path) -> None:
        """Take a changed template or grammar up into what `save_model_files` wrote."""

    def without_unfinished_work(self, state: State) -> State:
        """The state without any batch that is under way, for a run whose settings or inputs have changed."""

    def heaviest_steps(self) -> list[int]:
        """The few steps that take the most memory, in order."""
