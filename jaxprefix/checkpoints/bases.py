"""Bind an exported adapter to the base that it was trained on."""

import dataclasses
import json
from pathlib import Path

import jax.numpy as jnp

from jaxprefix.binding import Model
from jaxprefix.checkpoints.huggingface import blame, read_json, write_json
from jaxprefix.checkpoints.run import by_name, describe, digests
from jaxprefix.errors import ChangedInputError, InputError
from jaxprefix.kernels.products import rounded_weights
from jaxprefix.models import build_module

__all__ = ["base_record", "check_base", "write_base_record"]

# PEFT warns of keys in its own config that it does not know.
_RECORD = "jaxprefix-base.json"


def base_record(model: Model) -> dict:
    """Where a mesh spans processes, all of them must ask."""
    return {"config": json.loads(model.module.arch.hf_config), "leaves": describe(model.frozen)}


def write_base_record(record: dict, folder: Path) -> None:
    write_json(record, folder / _RECORD)


def check_base(folder: Path, base: Model, name: str) -> None:
    """Refuse a `base` other than the one that the adapter in `folder` has recorded, if it has recorded one."""
    file = folder / _RECORD
    if not file.exists():
        return
    record = read_json(file)
    with blame(file):
        if not record.keys() >= {"config", "leaves"}:
            raise InputError("expected the keys config and leaves.")
        trained_on = dataclasses.replace(build_module(record["config"]).arch, hf_config=base.module.arch.hf_config)
    difference = "its config" if trained_on != base.module.arch else _first_difference(base, record["leaves"])
    if difference:
        raise ChangedInputError(
            f"{name} is not the base that the adapter in {folder} was trained on: {difference} differs. Point "
            f"base_model_name_or_path at that base, or delete {file} to use this one on purpose."
        )


def _first_difference(base: Model, leaves: dict) -> str | None:
    """A run in bfloat16 holds its base rounded, and may have recorded it so."""
    for name, weight in by_name(base.params).items():
        recorded = leaves.get(name, {})
        held = rounded_weights(weight) if recorded.get("dtype") == jnp.bfloat16.dtype.name else weight
        if digests({name: held})[name] != recorded.get("fingerprint"):
            return name
    return None
