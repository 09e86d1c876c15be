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

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

# Options that change the adapted model. Dropout acts only in training, and is not applied here.
_OFF = (
    *("use_dora", "use_qalora", "use_bdlora", "lora_bias", "fan_in_fan_out", "modules_to_save", "exclude_modules"),
    *("layers_to_transform", "layer_replication", "rank_pattern", "alpha_pattern", "target_parameters"),
    *("trainable_token_indices", "alora_invocation_tokens", "arrow_config", "kasa_config", "monteclora_config"),
)
# The other initialisations change the base's weights, or select another kind of layer.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")


def split_revision(source: str | Path) -> tuple[str, str | None]:
    """Part `name@revision`, unless that is the name of a folder."""
    name, at, revision = str(source).rpartition("@")
    return (name, revision) if at and name and not user_path(source).exists() else (str(source), None)


def base_source(config_file: Path) -> str:
    """The model that an adapter's config says it belongs on."""
    config = read_json(config_file)
    source = config.get("base_model_name_or_path")
    if not source:
        raise InputError(f"{config_file}: set base_model_name_or_path to the model that this adapter belongs on.")
    is_pinned = config.get("revision") and not user_path(source).is_dir()
    return f"{source}@{config['revision']}" if is_pinned else str(source)


def read_lora(config_file: Path) -> Lora:
    config = {"r": 8, "lora_alpha": 8, "use_rslora": False} | read_json(config_file)
    with blame(config_file):
        refuse_unless(config, peft_type=("LORA",), bias=("none",), init_lora_weights=_PLAIN_STARTS)
        refuse_unless(config, **dict.fromkeys(_OFF, (False, [], {})))
        return pydantic.TypeAdapter(Lora).validate_python(config)


def read_adapter(folder: Path, base: Model) -> Model:
    module = base.module.with_arch(lora=read_lora(folder / CONFIG))
    with blame(folder / CONFIG):
        shapes = jax.eval_shape(functools.partial(init_adapter, module), jax.random.key(0))
    return Model.create(module, read_tensors(module, shapes, folder, [WEIGHTS]), frozen=base.params)


def adapter_config(model: Model, base: str | Path | None) -> dict[str, Any]:
    """`base` is a folder, a hub id, or a hub id with `@` and a revision."""
    name, revision = split_revision(base) if base else (None, None)
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": str(user_path(name).resolve()) if name and user_path(name).is_dir() else name,
        **({"revision": revision} if revision else {}),
        **dataclasses.asdict(model.module.arch.lora),
    }
