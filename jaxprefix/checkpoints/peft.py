"""Read and write LoRA adapters in PEFT's layout."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

import jax
import pydantic

from jaxprefix.binding import Model
from jaxprefix.checkpoints.huggingface import blame, read_json, read_tensors
from jaxprefix.errors import InputError
from jaxprefix.models import Lora, init_adapter
from jaxprefix.models.architecture import refuse_unless
from jaxprefix.text import user_path

__all__ = ["CONFIG", "WEIGHTS", "adapter_config", "base_source", "read_adapter", "read_lora", "split_revision"]

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"

_DEFAULTS = {"r": 8, "lora_alpha": 8, "use_rslora": False}
# Each of these options changes the adapted model, so it must be off. Dropout acts only in training, and is ignored.
_UNSUPPORTED_OPTIONS = (
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "lora_bias",
    "fan_in_fan_out",
    "modules_to_save",
    "exclude_modules",
    "layers_to_transform",
    "layer_replication",
    "rank_pattern",
    "alpha_pattern",
    "target_parameters",
    "trainable_token_indices",
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "monteclora_config",
)
_VALUES_FOR_OFF: tuple[Any, ...] = (False, [], {})
# The other initialisations change the base's weights, or select another kind of layer.
_SUPPORTED_INITIALISATIONS = (True, False, "gaussian", "eva", "orthogonal")


def split_revision(source: str | Path) -> tuple[str, str | None]:
    """Split `name@revision` into its two parts. An existing path is never split, even if it contains `@`."""
    name, _, revision = str(source).rpartition("@")
    if not name or user_path(source).exists():
        return str(source), None
    return name, revision


def base_source(config_file: Path) -> str:
    """Return the base model that an adapter's config names, in the form that `load_pretrained` takes."""
    config = read_json(config_file)
    source = config.get("base_model_name_or_path")
    if not source:
        raise InputError(f"{config_file}: set base_model_name_or_path to the model that this adapter belongs on.")
    revision = config.get("revision")
    if revision and not user_path(source).is_dir():
        return f"{source}@{revision}"
    return str(source)


def read_lora(config_file: Path) -> Lora:
    """Read an adapter's settings, and refuse any option that is not implemented."""
    config = _DEFAULTS | read_json(config_file)
    with blame(config_file):
        refuse_unless(config, peft_type=("LORA",), bias=("none",), init_lora_weights=_SUPPORTED_INITIALISATIONS)
        refuse_unless(config, **dict.fromkeys(_UNSUPPORTED_OPTIONS, _VALUES_FOR_OFF))
        return pydantic.TypeAdapter(Lora).validate_python(config)


def read_adapter(folder: Path, base: Model) -> Model:
    """Load the adapter in `folder` on top of `base`, whose weights become the frozen ones."""
    module = base.module.with_arch(lora=read_lora(folder / CONFIG))
    with blame(folder / CONFIG):
        shapes = jax.eval_shape(functools.partial(init_adapter, module), jax.random.key(0))
    adapter = read_tensors(module, shapes, folder, [WEIGHTS])
    return Model.create(module, adapter, frozen=base.params)


def adapter_config(model: Model, base: str | Path | None) -> dict[str, Any]:
    """Make PEFT's config for the model's adapter. `base` is a folder, a hub id, or a hub id with `@` and a revision."""
    config: dict[str, Any] = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "base_model_name_or_path": None}
    if base:
        name, revision = split_revision(base)
        if user_path(name).is_dir():
            name = str(user_path(name).resolve())
        config["base_model_name_or_path"] = name
        if revision:
            config["revision"] = revision
    return config | dataclasses.asdict(model.module.arch.lora)
