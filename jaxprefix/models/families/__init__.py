"""The model families, by their Hugging Face `model_type`.

A family is a module with `build(config)`. A looped one also has `sized(depth, **sizes)`, which gives its own config
keys for a depth and for sizes that are named as Llama names them.
"""

from types import ModuleType
from typing import Any

from jaxtyping import PRNGKeyArray, PyTree

from jaxprefix.compiling import compiled
from jaxprefix.errors import UnsupportedError
from jaxprefix.models.acoustic import AcousticModel, tdnn, wav2vec2
from jaxprefix.models.decoder import Decoder
from jaxprefix.models.families import huginn, llama, mistral, nanbeige, ouro, qwen2, qwen3
from jaxprefix.sharding import as_weights

__all__ = ["Module", "build_module", "draw_params", "resized"]

Module = Decoder | AcousticModel

_FAMILIES = {
    "llama": llama,
    "mistral": mistral,
    "qwen2": qwen2,
    "qwen3": qwen3,
    "ouro": ouro,
    "nanbeige": nanbeige,
    "huginn": huginn,
    "huginn_raven": huginn,
    "tdnn": tdnn,
    "wav2vec2": wav2vec2,
}


def build_module(config: dict[str, Any]) -> Any:
    """Build the `Module` that a Hugging Face config describes, refusing by name any option that is not implemented."""
    family = _family(config)
    # The class that transformers runs for each family, named for tools that go by it.
    return family.build({"architectures": [f"{config['model_type'].capitalize()}ForCausalLM"], **config})


@compiled(static=["module"], gives="weights")
def draw_params(module: Module, key: PRNGKeyArray) -> PyTree:
    """Draw random parameters, each device its own part. Their values do not depend on the mesh."""
    return as_weights(module.init_params(key))


def resized(config: dict[str, Any], depth: int | None, **sizes: Any) -> dict[str, Any]:
    """Write a depth, or the default of 4 for a looped family, and `sizes` into `config`, under its family's keys."""
    if sized := getattr(_family(config), "sized", None):
        return config | sized(depth or 4, **sizes)
    if depth not in (None, 1):
        raise UnsupportedError(f"depth={depth} needs a looped model, and {config['model_type']} is not one.")
    return config | sizes


def _family(config: dict[str, Any]) -> ModuleType:
    if (name := config.get("model_type")) not in _FAMILIES:
        raise UnsupportedError(f"model_type {name!r} is not implemented; these are: {', '.join(_FAMILIES)}.")
    return _FAMILIES[name]
