"""Bind an exported adapter to the base model that it was trained on."""

import dataclasses
import json
from pathlib import Path

import jax.numpy as jnp

from jaxprefix.binding import Model
from jaxprefix.checkpoints.huggingface import blame, read_json, write_json
from jaxprefix.checkpoints.integrity import by_name, describe, digests
from jaxprefix.errors import ChangedInputError, InputError
from jaxprefix.kernels.products import rounded_weights
from jaxprefix.models import build_module

__all__ = ["base_record", "check_base", "write_base_record"]

# The record has a file of its own, because PEFT warns about unknown keys in the adapter's config.
_RECORD = "jaxprefix-base.json"


def base_record(model: Model) -> dict:
    """Describe the base of a LoRA model. If the mesh spans several processes, all of them must call this."""
    return {"config": json.loads(model.module.arch.hf_config), "leaves": describe(model.frozen)}


def write_base_record(record: dict, folder: Path) -> None:
    write_json(record, folder / _RECORD)


def check_base(folder: Path, base: Model, name: str) -> None:
    """Raise `ChangedInputError` if the adapter in `folder` has recorded a base other than `base`."""
    file = folder / _RECORD
    if not file.exists():
        return
    record = read_json(file)
    with blame(file):
        if "config" not in record or "leaves" not in record:
            raise InputError("expected the keys config and leaves.")
        recorded_arch = build_module(record["config"]).arch
        # Two configs may differ in their text and still describe the same architecture.
        recorded_arch = dataclasses.replace(recorded_arch, hf_config=base.module.arch.hf_config)
    difference = "its config" if recorded_arch != base.module.arch else _first_changed_weight(base, record["leaves"])
    if difference:
        raise ChangedInputError(
            f"{name} is not the base that the adapter in {folder} was trained on: {difference} differs. Point "
            f"base_model_name_or_path at that base, or delete {file} to use this one on purpose."
        )


def _first_changed_weight(base: Model, recorded_leaves: dict) -> str | None:
    for name, weight in by_name(base.params).items():
        recorded = recorded_leaves.get(name, {})
        # A run in bfloat16 holds its base rounded, and may have recorded the rounded weight.
        if recorded.get("dtype") == jnp.bfloat16.dtype.name:
            weight = rounded_weights(weight)
        if digests({name: weight})[name] != recorded.get("fingerprint"):
            return name
    return None
