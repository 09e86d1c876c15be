"""Read and write models in Hugging Face's layout."""

import contextlib
import functools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors
import safetensors.numpy
from jaxtyping import PyTree

from jaxprefix.binding import Model
from jaxprefix.compiling import is_rehearsal
from jaxprefix.errors import InputError
from jaxprefix.kernels.products import rounded_without_bias
from jaxprefix.models import Decoder, Module, build_module, from_hf_tensors, to_hf_tensors
from jaxprefix.models.config_keys import warn_once
from jaxprefix.models.nested import TEXT_TYPES
from jaxprefix.sharding import Place, blank_weights, place_weight, to_host

__all__ = [
    "WEIGHTS",
    "Readers",
    "blame",
    "model_tensors",
    "open_tensors",
    "open_weights",
    "read_json",
    "read_model",
    "read_module",
    "read_weights",
    "write_config",
    "write_json",
    "write_tensors",
]

WEIGHTS = "model.safetensors"
_CONFIG = "config.json"
_INDEX = "model.safetensors.index.json"
_ONLY_SAFETENSORS = (
    "Only safetensors weights are read. To convert a .bin or .gguf file, load it with transformers or PEFT, and call "
    "save_pretrained."
)

Readers = dict[str, Callable[[], np.ndarray]]


def read_json(path: Path) -> dict[str, Any]:
    """Read a file that holds one JSON object."""
    with blame(path):
        content = json.loads(path.read_bytes())
        if not isinstance(content, dict):
            raise InputError("expected a JSON object.")
        return content


def read_module(folder: Path, kind: Any = Module) -> Any:
    """Build the module that the folder's `config.json` describes, and check that it is an instance of `kind`."""
    config = read_json(folder / _CONFIG)
    with blame(folder / _CONFIG):
        module = build_module(config)
        if not isinstance(module, kind):
            needed = "language" if kind is Decoder else "speech"
            raise InputError(f"a {needed} model is needed, not {config['model_type']}.")
    if config["model_type"] in TEXT_TYPES:
        warn_once(f"{folder} is multimodal. Only its text model is loaded and exported: the vision tower is left out.")
    return module


def read_model(folder: Path) -> Model:
    """Load a model in float32 from a folder with one safetensors file or several."""
    return Model.create(read_module(folder), read_weights(folder))


def read_weights(folder: Path, place: Place = place_weight) -> PyTree:
    """Read a model's parameters, passing each through `place` as it is read."""
    module = read_module(folder)
    shapes = jax.eval_shape(module.init_params, jax.random.key(0))
    if is_rehearsal():
        return blank_weights(shapes, place)
    with open_weights(module, folder) as readers:
        if "head" not in shapes and "embedding" in shapes and "lm_head.weight" in readers:
            # Of two tied tensors, safetensors' `save_model` stores only the head.
            readers.setdefault(f"{module.tensor_name(('embedding',))}.weight", readers["lm_head.weight"])
        return from_hf_tensors(module, shapes, readers, lambda name: readers[name](), place)


@contextlib.contextmanager
def open_weights(module: Module, folder: Path) -> Iterator[Readers]:
    """Give a reader for each tensor of transformers' model, however the folder's files shard or pack them.

    An error within the context is blamed on the folder.
    """
    if (folder / _INDEX).exists() and not (folder / WEIGHTS).exists():
        weight_map = read_json(folder / _INDEX).get("weight_map", {})
        shards = set(weight_map.values())
    else:
        shards = {WEIGHTS}
    with open_tensors(module, folder, shards) as readers, blame(folder):
        yield module.unpacked(readers) if isinstance(module, Decoder) else readers


@contextlib.contextmanager
def open_tensors(module: Module, folder: Path, shards: Iterable[str]) -> Iterator[Readers]:
    """Give a reader for each stored tensor. None is read until it is asked for, so the host never holds them all."""
    with contextlib.ExitStack() as stack:
        readers: Readers = {}
        for shard in sorted(shards):
            if shard.endswith(WEIGHTS) and not (folder / shard).exists():
                raise InputError(f"{folder / shard}: no such file. {_ONLY_SAFETENSORS}")
            with blame(folder / shard):
                file = stack.enter_context(safetensors.safe_open(folder / shard, "numpy"))
            for stored_name in file.keys():  # noqa: SIM118
                name = module.usual_name(stored_name)
                if name is not None:
                    readers[name] = functools.partial(file.get_tensor, stored_name)
        yield readers


def write_json(content: Mapping[str, Any], path: Path, *, update: bool = False) -> None:
    """Write a JSON object. With `update`, the other keys of an existing file are kept."""
    if update and path.exists():
        content = {**read_json(path), **content}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def write_config(module: Module, folder: Path, dtype: str = "float32") -> None:
    """Write the config that `module` was built from, with the `dtype` in which its weights are stored."""
    config = json.loads(module.arch.hf_config)
    for key in ("dtype", "torch_dtype"):
        if key in config:
            config[key] = dtype
    write_json(config, folder / _CONFIG)


def model_tensors(model: Model, dtype: str = "float32") -> dict[str, np.ndarray]:
    """Gather the model's `params` on the host, under their Hugging Face names.

    If the mesh spans several processes, all of them must call this.
    """
    tensors = {}
    for name, tensor in to_hf_tensors(model).items():
        # Rounding to the nearest value would undo most of an update that is smaller than the narrow type's spacing.
        if tensor.dtype == np.float32 and np.dtype(dtype).itemsize < 4:
            tensor = rounded_without_bias(tensor, dtype)
        tensors[name] = to_host(tensor)
    if isinstance(model.module, Decoder):
        tensors = model.module.packed(tensors)
    if model.frozen is None:
        tensors.update(model.module.buffers(model.params))
    return {name: np.ascontiguousarray(to_host(tensor), dtype) for name, tensor in tensors.items()}


def write_tensors(tensors: dict[str, np.ndarray], path: Path) -> None:
    """Write a safetensors file. Of several processes, only the first writes."""
    if jax.process_index() == 0:
        safetensors.numpy.save_file(tensors, path, metadata={"format": "pt"})


@contextlib.contextmanager
def blame(path: Path) -> Iterator[None]:
    """Turn an error from reading `path` into an `InputError` whose message begins with that path."""
    try:
        yield
    except InputError as error:
        raise type(error)(f"{path}: {error}") from None
    except FileNotFoundError:
        raise InputError(f"{path}: no such file.") from None
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        raise InputError(f"{path}: {error}") from None
