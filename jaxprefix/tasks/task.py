"""What the training loop asks of a task."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from jaxprefix.binding import Gradients, Model
from jaxprefix.checkpoints import RunFolder
from jaxprefix.run_config import RunConfig

__all__ = ["Progress", "Report", "Task"]

Progress = Callable[[int, int], None]


class Report(NamedTuple):
    """Numbers to log, and the rows behind them: samples from a step, or an evaluation's predictions."""

    metrics: dict[str, Any]
    rows: list[dict[str, Any]]


class Task(Protocol):
    """Turns batches into gradients. A step's batch and randomness follow from the seed and the step's number."""

    Config: type[RunConfig]
    max_steps: int
    fingerprints: dict[str, str]  # By key, of the rows; and of the source, once the model is loaded or restored.

    def __init__(self, config: Any, model_files: Path | None) -> None:
        """Read and check the data. A resumed run gives the folder that `save_model_files` wrote."""

    def initial_model(self) -> Model:
        """Load or draw the model of step 0, in arrays of its own."""

    def save_model_files(self, run: RunFolder, model: Model) -> None:
        """Write what is needed to use the model, besides the parameters that are trained."""

    @staticmethod
    def amend_model_files(config: Any, folder: Path) -> None:
        """Take a changed template or grammar up into what `save_model_files` wrote."""

    def gradients(self, model: Model, step: int) -> tuple[Gradients, Report]:
        """Compute the gradient of the update that follows `step` earlier ones."""

    def evaluate(self, model: Model, step: int, progress: Progress) -> Report:
        """Evaluate on the held-out data, if any, telling `progress` how many rows are done, of how many."""

    def heaviest_steps(self) -> list[int]:
        """The few values of `step` for which `gradients` takes the most memory, in order."""

    def state(self, step: int) -> dict[str, Any]:
        """What a resume after `step` updates cannot work out again, as JSON."""

    def drop_unfinished_work(self) -> None:
        """Forget any batch that `restore` took up, because the run's settings or inputs have changed."""

    def restore(self, state: dict[str, Any], model: Model) -> Model:
        """Take up the `state` that was saved with `model`, and give that model as this run computes with it."""
