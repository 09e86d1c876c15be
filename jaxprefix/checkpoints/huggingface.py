"""Read and write models in Hugging Face's layout."""

import contextlib
import functools
import json
from collections.abc import Iterable, Iterator, Mapping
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
from jaxprefix.sharding import Place, blank_weights, place_weight, to_host

__all__ = [
    "WEIGHTS",
    "blame",
    "model_tensors",
    "read_json",
    "read_model",
    "read_module",
    "read_tensors",
    "read_weights",
    "write_config",
    "write_json",
    "write_tensors",
]

_CONFIG, WEIGHTS, _INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"


def read_json(path: Path) -> dict[str, Any]:
    with blame(path):
        content = json.loads(path.read_bytes())
        if not isinstance(content, dict):
            raise InputError("expected a JSON object.")
        return content


def read_module(folder: Path, kind: Any = Module) -> Any:
    """Build the module that the folder's `config.json` describes, which must be of this `kind`."""
    config = read_json(folder / _CONFIG)
    with blame(folder / _CONFIG):
        if not isinstance(module := build_module(config), kind):
            raise InputError(
                f"a {'language' if kind is Decoder else 'speech'} model is needed, not {config['model_type']}."
            )
        return module


def read_model(folder: Path) -> Model:
    """Load a folder of safetensors, sharded or not, as float32."""
    return Model.create(read_module(folder), read_weights(folder))


def read_weights(folder: Path, place: Place = place_weight) -> PyTree:
    module = read_module(folder)
    sharded = (folder / _INDEX).exists() and not (folder / WEIGHTS).exists()
    shards = set(read_json(folder / _INDEX).get("weight_map", {}).values()) if sharded else {WEIGHTS}
    return read_tensors(module, jax.eval_shape(module.init_params, jax.random.key(0)), folder, shards, place)


def read_tensors(
    module: Module, shapes: PyTree, folder: Path, shards: Iterable[str], place: Place = place_weight
) -> PyTree:
    """Read parameters like `shapes` from the safetensors files `shards`."""
    if is_rehearsal():
        return blank_weights(shapes, place)
    with contextlib.ExitStack() as stack:
        files: dict[Any, Any] = {}
        for shard in sorted(shards):
            with blame(folder / shard):
                file = stack.enter_context(safetensors.safe_open(folder / shard, "numpy"))
            files |= {module.usual_name(name): functools.partial(file.get_tensor, name) for name in file.keys()}  # noqa: SIM118
        files.pop(None, None)
        with blame(folder):
            return from_hf_tensors(module, shapes, files, lambda name: files[name](), place)


def write_json(content: Mapping[str, Any], path: Path, *, update: bool = False) -> None:
    """Write an object; with `update`, keep the other keys of a file that is there."""
    content = {**read_json(path), **content} if update and path.exists() else content
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def write_config(module: Module, folder: Path, dtype: str = "float32") -> None:
    """Write the config that `module` was built from, with the `dtype` of its weights."""
    config = json.loads(module.arch.hf_config)
    write_json(config | {key: dtype for key in ("dtype", "torch_dtype") if key in config}, folder / _CONFIG)


def model_tensors(model: Model, dtype: str = "float32") -> dict[str, np.ndarray]:
    """What a file holds of the model's `params`. Where a mesh spans processes, all of them must ask."""
    tensors = {}
    for name, tensor in to_hf_tensors(model).items():
        # Rounding to the nearest would undo most of an update that is smaller than the narrower type's spacing.
        is_narrowed = tensor.dtype == np.float32 and np.dtype(dtype).itemsize < 4
        tensors[name] = to_host(rounded_without_bias(tensor, dtype) if is_narrowed else tensor)
    buffers = model.module.buffers(model.params) if model.frozen is None else {}
    return {name: np.ascontiguousarray(to_host(tensor), dtype) for name, tensor in (tensors | buffers).items()}


def write_tensors(tensors: dict[str, np.ndarray], path: Path) -> None:
    if jax.process_index() == 0:
        safetensors.numpy.save_file(tensors, path, metadata={"format": "pt"})


@contextlib.contextmanager
def blame(path: Path) -> Iterator[None]:
    """Name `path` in any error from reading it."""
    try:
        yield
    except InputError as error:
        raise type(error)(f"{path}: {error}") from None
    except FileNotFoundError:
        raise InputError(f"{path}: no such file.") from None
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        raise InputError(f"{path}: {error}") from None
