"""Read and write LoRA adapters in PEFT's layout."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pydantic

from jaxprefix.binding import Model
from jaxprefix.checkpoints.huggingface import Readers, blame, open_tensors, read_json
from jaxprefix.compiling import is_rehearsal
from jaxprefix.errors import InputError, UnsupportedError
from jaxprefix.models import Decoder, Lora, from_hf_tensors, init_adapter, to_hf_tensors
from jaxprefix.models.config_keys import refuse_unless
from jaxprefix.models.lora import present_targets
from jaxprefix.sharding import blank_weights, place_weight, to_host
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
_PREFIX = "base_model.model."
_MERGE = "Merge the adapter into its base with PEFT's merge_and_unload, save that model, and load it instead."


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
    with blame(config_file), _with_remedy():
        if config.get("layers_to_transform") == 0:  # This is the first layer, though 0 equals False.
            raise UnsupportedError("layers_to_transform=0 is not implemented.")
        refuse_unless(config, peft_type=("LORA",), bias=("none",), init_lora_weights=_SUPPORTED_INITIALISATIONS)
        refuse_unless(config, **dict.fromkeys(_UNSUPPORTED_OPTIONS, _VALUES_FOR_OFF))
        return pydantic.TypeAdapter(Lora).validate_python(config)


def read_adapter(folder: Path, base: Model) -> Model:
    """Load the adapter in `folder` on top of `base`, whose weights become the frozen ones."""
    lora = read_lora(folder / CONFIG)
    with blame(folder / CONFIG), _with_remedy():
        module = base.module.with_arch(lora=_without_absent_targets(lora, base.module))
        shapes = jax.eval_shape(functools.partial(init_adapter, module), jax.random.key(0))
    if is_rehearsal():
        return Model.create(module, blank_weights(shapes, place_weight), frozen=base.params)

    with open_tensors(module, folder, [WEIGHTS]) as readers, blame(folder):
        with _with_remedy():
            names = readers.keys() - _copies_of_the_base(readers, base)
        adapter = from_hf_tensors(module, shapes, names, lambda name: readers[name]())
    return Model.create(module, adapter, frozen=base.params)


def _without_absent_targets(lora: Lora, module: Decoder) -> Lora:
    """Drop the listed targets that this model lacks, as PEFT does. A list is often written for several families."""
    if isinstance(lora.target_modules, str):
        return lora
    present = present_targets(module, lora.target_modules)
    return dataclasses.replace(lora, target_modules=present) if present else lora


def _copies_of_the_base(readers: Readers, base: Model) -> set[str]:
    """Find the embedding and the head that PEFT may store beside an adapter, and refuse any change to either."""
    tables = {name: base.params[name] for name in ("embedding", "head") if name in base.params}
    tensors = to_hf_tensors(base, tables)
    tensors.setdefault("lm_head.weight", tables["embedding"])
    copies = set()
    for name, tensor in tensors.items():
        owner = name.removesuffix(".weight")
        for stored in readers:
            if not stored.startswith(f"{_PREFIX}{owner}."):
                continue
            if stored != _PREFIX + name or not np.array_equal(readers[stored](), to_host(tensor)):
                raise UnsupportedError(f"the adapter changes {owner}, which is not implemented.")
            copies.add(stored)
    return copies


@contextlib.contextmanager
def _with_remedy() -> Iterator[None]:
    try:
        yield
    except UnsupportedError as error:
        raise UnsupportedError(f"{error} {_MERGE}") from None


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
