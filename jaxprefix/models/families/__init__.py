"""The model families, by their Hugging Face `model_type`.

A family is a Python module with a function `build(config)`. It has a `CLASS_NAME` if its class in transformers is not
named like `LlamaForCausalLM`. A looped family also has `sized(depth, **sizes)`, which
translates a depth, and sizes that have Llama's names, into the family's own config keys.
"""

from types import ModuleType
from typing import Any

from jaxtyping import PRNGKeyArray, PyTree

from jaxprefix.compiling import compiled
from jaxprefix.errors import UnsupportedError
from jaxprefix.models.acoustic import AcousticModel, tdnn, wav2vec2
from jaxprefix.models.decoder import Decoder
from jaxprefix.models.families import (
    gemma2,
    gemma3_text,
    granite,
    granitemoehybrid,
    huginn,
    lfm2,
    llama,
    mistral,
    nanbeige,
    olmo2,
    olmo3,
    ouro,
    phi3,
    qwen2,
    qwen3,
    qwen3_5_text,
    smollm3,
)
from jaxprefix.sharding import as_weights

__all__ = ["FAMILIES", "Module", "build_module", "draw_params", "resized"]

Module = Decoder | AcousticModel

_DEFAULT_DEPTH = 4

FAMILIES = {
    "llama": llama,
    "mistral": mistral,
    "qwen2": qwen2,
    "qwen3": qwen3,
    "gemma2": gemma2,
    "gemma3_text": gemma3_text,
    "granite": granite,
    "granitemoehybrid": granitemoehybrid,
    "olmo2": olmo2,
    "olmo3": olmo3,
    "phi3": phi3,
    "smollm3": smollm3,
    "lfm2": lfm2,
    "qwen3_5_text": qwen3_5_text,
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
    # Some tools choose a model's code by the name of its class in transformers, so an export must have one.
    class_name = getattr(family, "CLASS_NAME", f"{config['model_type'].capitalize()}ForCausalLM")
    return family.build({"architectures": [class_name], **config})


@compiled(static=["module"], gives="weights")
def draw_params(module: Module, key: PRNGKeyArray) -> PyTree:
    """Draw random parameters. Each device draws its own shard, and the values do not depend on the mesh."""
    return as_weights(module.init_params(key))


def resized(config: dict[str, Any], depth: int | None, **sizes: Any) -> dict[str, Any]:
    """Return `config` with `depth` and `sizes` written under its family's own keys."""
    family = _family(config)
    if hasattr(family, "sized"):
        return config | family.sized(depth or _DEFAULT_DEPTH, **sizes)
    if depth not in (None, 1):
        raise UnsupportedError(f"depth={depth} needs a looped model, and {config['model_type']} is not one.")
    return config | sizes


def _family(config: dict[str, Any]) -> ModuleType:
    name = config.get("model_type")
    if name not in FAMILIES:
        raise UnsupportedError(f"model_type {name!r} is not implemented; these are: {', '.join(FAMILIES)}.")
    return FAMILIES[name]
