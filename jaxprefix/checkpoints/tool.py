"""List, inspect, verify and compare a run's checkpoints. Each function returns the rows of a table."""

from typing import Any

import numpy as np
from jaxtyping import Array

from jaxprefix.checkpoints.integrity import CorruptCheckpointError, by_name, digests
from jaxprefix.checkpoints.run import RunFolder

__all__ = ["diff", "inspect", "list_steps", "verify"]

Rows = list[dict[str, Any]]

_METRICS = ("loss", "reward", "eval/accuracy", "eval/loss", "eval/wer")


def list_steps(run: RunFolder) -> Rows:
    """Give each step's size and main metrics, or the reason why its metrics cannot be read."""
    run.find(None)  # This refuses a folder without checkpoints.
    rows = []
    for step in run.steps():
        size = sum(file.stat().st_size for file in run.step_folder(step).rglob("*") if file.is_file())
        row: dict[str, Any] = {"step": step, "bytes": size}
        try:
            metrics = run.metrics(step)
        except CorruptCheckpointError as error:
            row["fault"] = str(error)
        else:
            row.update({name: metrics[name] for name in _METRICS if name in metrics})
        rows.append(row)
    return rows


def inspect(run: RunFolder, step: int | None) -> Rows:
    """Describe every stored leaf from the step's record, without reading any array."""
    record = run.record(run.find(step))
    rows = []
    for item in ("params", "frozen", "optimizer"):
        for name, leaf in record["leaves"][item].items():
            version = record["versions"][name] if item == "params" else None
            rows.append({"item": item, "name": name, **leaf, "version": version})
    return rows


def verify(run: RunFolder) -> Rows:
    """Check all the arrays and model files of every step. The key `whole` says whether a step is intact."""
    run.find(None)  # This refuses a folder without checkpoints.
    rows = []
    for step in run.steps():
        try:
            run.check(step)
            fault = " ".join(f"{file} has changed or is missing." for file in run.changed_files(step))
        except CorruptCheckpointError as error:
            fault = str(error)
        rows.append({"step": step, "whole": not fault, "fault": fault or None})
    return rows


def diff(first: RunFolder, second: RunFolder, steps: tuple[int | None, int | None]) -> Rows:
    """Give a row for each weight whose bits differ between two checkpoints, with its change or its two shapes."""
    first_step, second_step = steps
    old = _weights(first, first_step)
    new = _weights(second, second_step)
    old_digests = digests(old)
    new_digests = digests(new)
    rows: Rows = []
    for name in old | new:
        old_shape = list(old[name].shape) if name in old else None
        new_shape = list(new[name].shape) if name in new else None
        if old_shape != new_shape:
            rows.append({"name": name, "shapes": [old_shape, new_shape]})
        elif old_digests[name] != new_digests[name]:
            rows.append({"name": name, **_change(old[name], new[name])})
    return rows


def _weights(run: RunFolder, step: int | None) -> dict[str, Array]:
    model = run.read_model(step)
    return by_name(model.params) | by_name(model.frozen)


def _change(old: Array, new: Array) -> dict[str, float | None]:
    """Return the largest change of an element, and the L2 norm of the change relative to that of `old`."""
    change = np.subtract(new, old, dtype=float)
    old_norm = np.linalg.norm(np.asarray(old, float))
    relative_change = float(np.linalg.norm(change) / old_norm) if old_norm else None
    return {"largest_change": float(np.abs(change).max()), "relative_change": relative_change}
