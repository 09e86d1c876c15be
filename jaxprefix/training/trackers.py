"""Send a run's metrics to the places that `report_to` names: TensorBoard, and Weights & Biases (W&B)."""

import contextlib
import math
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import platformdirs

from jaxprefix.checkpoints import RunFolder, read_json, write_json
from jaxprefix.errors import JaxprefixError
from jaxprefix.extras import wandb_library
from jaxprefix.run_config import RunConfig

__all__ = ["Tracker", "open_trackers"]

Tracker = Callable[[int, Mapping[str, float]], None]
"""A function that records the metrics of one step."""

_WANDB_IDENTITY = "wandb-run.json"


@contextlib.contextmanager
def open_trackers(folder: Path, first_step: int, config: RunConfig | None) -> Iterator[list[Tracker]]:
    """Open the trackers of the run in `folder`. Without a `config`, that is TensorBoard alone."""
    trackers = []
    with contextlib.ExitStack() as stack:
        if config is None or "tensorboard" in config.report_to:
            trackers.append(stack.enter_context(_tensorboard(folder, first_step)))
        if config is not None and "wandb" in config.report_to:
            wandb = wandb_library()  # Every process imports it, so that all of them stop if it is missing.
            if jax.process_index() == 0:
                trackers.append(stack.enter_context(_wandb(wandb, folder, config)))
        yield trackers


@contextlib.contextmanager
def _tensorboard(folder: Path, first_step: int) -> Iterator[Tracker]:
    from tensorboardX import SummaryWriter  # It takes seconds, since it imports torch if that is installed.

    writer = SummaryWriter(str(folder / "tensorboard"), purge_step=first_step, flush_secs=10)

    def track(step: int, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            if math.isfinite(value):
                writer.add_scalar(name, value, step)

    with contextlib.closing(writer):
        yield track


@contextlib.contextmanager
def _wandb(wandb: Any, folder: Path, config: RunConfig) -> Iterator[Tracker]:
    with _wandb_run(wandb, folder, config) as run:
        run.config.update(config.model_dump(mode="json"), allow_val_change=True)
        # W&B discards a row whose own step counter goes back, as it would after a resume from an earlier checkpoint.
        # The step is therefore an ordinary column, which the charts use as their axis.
        run.define_metric("step")
        run.define_metric("*", step_metric="step")
        yield lambda step, metrics: run.log({**metrics, "step": step})


@contextlib.contextmanager
def _wandb_run(wandb: Any, folder: Path, config: RunConfig) -> Iterator[Any]:
    """Start or continue the W&B run of `folder`. A run that the caller has started is used instead, and left open."""
    if wandb.run is not None:
        yield wandb.run
        return
    identity_file = folder / _WANDB_IDENTITY
    if identity_file.exists() and RunFolder(folder).steps():
        options = read_json(identity_file) | {"resume": "allow"}
    else:
        options = {"project": os.environ.get("WANDB_PROJECT", "jaxprefix")}
    name = config.run_name or os.environ.get("WANDB_NAME") or folder.resolve().name
    try:
        run = wandb.init(name=name, dir=_wandb_folder(folder), **options)
    except wandb.Error as error:
        raise JaxprefixError(
            f"Weights & Biases could not start a run: {error}\n"
            "Log in with `wandb login`, set WANDB_MODE=offline, or remove wandb from report_to."
        ) from None
    exit_code = 1
    try:
        write_json({"id": run.id, "project": run.project, "entity": run.entity or None}, identity_file)
        yield run
        exit_code = 0
    finally:
        run.finish(exit_code)


def _wandb_folder(run_folder: Path) -> Path | None:
    """Where W&B keeps its local files, or None for its own choice: `WANDB_DIR`, or else the working directory.

    Those files hold absolute paths, so they are kept out of the run folder, which must be free to move.
    """
    if "WANDB_DIR" not in os.environ and Path.cwd().is_relative_to(run_folder.resolve()):
        return platformdirs.user_data_path("jaxprefix", ensure_exists=True)
    return None
