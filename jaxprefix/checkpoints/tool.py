"""List, inspect, verify and compare a run's checkpoints. Each gives rows for a table."""

from typing import Any

import numpy as np

from jaxprefix.checkpoints.run import DamageError, RunFolder, by_name, digests

__all__ = ["diff", "inspect", "list_steps", "verify"]

Rows = list[dict[str, Any]]

_METRICS = ("loss", "reward", "eval/accuracy", "eval/loss", "eval/wer")


def list_steps(run: RunFolder) -> Rows:
    run.find(None)
    rows: Rows = []
    for step in run.steps():
        size = sum(file.stat().st_size for file in (run.checkpoints / str(step)).rglob("*") if file.is_file())
        try:
            metrics = run.metrics(step)
            rows.append({"step": step, "bytes": size} | {name: metrics[name] for name in _METRICS if name in metrics})
        except DamageError as error:
            rows.append({"step": step, "bytes": size, "fault": str(error)})
    return rows


def inspect(run: RunFolder, step: int | None) -> Rows:
    """Every stored leaf, from the record alone."""
    record = run.record(run.find(step))
    return [
        {"item": item, "name": name, **leaf, "version": record["versions"][name] if item == "params" else None}
        for item in ("params", "frozen", "optimizer")
        for name, leaf in record["leaves"][item].items()
    ]


def verify(run: RunFolder) -> Rows:
    """Read every step whole, and the model's files."""
    run.find(None)
    rows = []
    for step in run.steps():
        try:
            run.check(step)
            fault = " ".join(f"{file} is changed or missing." for file in run.changed_files(step))
        except DamageError as error:
            fault = str(error)
        rows.append({"step": step, "whole": not fault, "fault": fault or None})
    return rows


def diff(first: RunFolder, second: RunFolder, steps: tuple[int | None, int | None]) -> Rows:
    """The weights whose bits differ, with the largest change and its L2 norm relative to the first run's."""
    models = first.read_model(steps[0]), second.read_model(steps[1])
    a, b = (by_name(model.params) | by_name(model.frozen) for model in models)
    (were, are), rows = map(digests, (a, b)), list[dict[str, Any]]()
    for name in a | b:
        if name not in a or name not in b or a[name].shape != b[name].shape:
            rows.append({"name": name, "shapes": [list(side[name].shape) if name in side else None for side in (a, b)]})
        elif were[name] != are[name]:
            change, size = np.subtract(b[name], a[name], dtype=float), np.linalg.norm(np.asarray(a[name], float))
            relative = float(np.linalg.norm(change) / size) if size else None
            rows.append({"name": name, "largest_change": float(np.abs(change).max()), "relative_change": relative})
    return rows
