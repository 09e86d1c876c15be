"""The model families, by their Hugging Face `model_type`.

A family is a Python module with a function `build(config)`. It has a `CLASS_NAME` if its class in transformers is not
named like `LlamaForCausalLM`. A looped family also has `sized(depth, **sizes)`, which
translates a depth, and sizes that have Llama's names, into the family's own config keys.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from jaxtyping import PRNGKeyArray, PyTree

from jaxprefix.compiling import compiled
from jaxprefix.errors import InputError, UnsupportedError
from jaxprefix.models.acoustic import AcousticModel, hubert, tdnn, wav2vec2
from jaxprefix.models.decoder import Decoder
from jaxprefix.models.families import (
    gemma2,
    gemma3_text,
    gpt_oss,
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
    qwen3_moe,
    smollm3,
)
from jaxprefix.models.nested import TEXT_TYPES, text_config
from jaxprefix.sharding import as_weights

__all__ = ["ACOUSTIC_FAMILIES", "FAMILIES", "Module", "build_module", "draw_params", "register_family", "resized"]

Module = Decoder | AcousticModel

_DEFAULT_DEPTH = 4

ACOUSTIC_FAMILIES = {"tdnn": tdnn, "wav2vec2": wav2vec2, "hubert": hubert}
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
    "qwen3_moe": qwen3_moe,
    "gpt_oss": gpt_oss,
    "ouro": ouro,
    "nanbeige": nanbeige,
    "huginn": huginn,
    "huginn_raven": huginn,
    **ACOUSTIC_FAMILIES,
}

_REGISTERED: dict[str, SimpleNamespace] = {}


def register_family(model_type: str, build: Callable[[dict[str, Any]], Decoder]) -> None:
    """Add a family of language models, for as long as this process runs.

    Checkpoints whose config has this `model_type` then load, and a run may name it as `model.family`. The page on
    models in the docs describes the parts that a `Decoder` is made of.

    Args:
        model_type: The name of the family in `config.json`. Registering a name again replaces the earlier function.
        build: A function from the contents of `config.json` to a `Decoder`.

    Raises:
        InputError: If `model_type` is a family of the package, or if `build` is not a function.

    Example:
        >>> from jaxprefix.models import Architecture, Attention, Block, Decoder, GatedMlp, Rope
        >>> def build(config):
        ...     block = Block(Attention(qk_norm="head"), GatedMlp(), Rope.from_config(config), window=128)
        ...     return Decoder(Architecture.from_config(config, {"full_attention": block}))
        >>> jp.register_family("my_model_type", build)
    """
    if not isinstance(model_type, str) or not model_type:
        raise InputError(f"model_type must be the family's name in config.json, got {model_type!r}.")
    if model_type in FAMILIES or model_type in TEXT_TYPES:
        raise InputError(f"model_type {model_type!r} is built in and cannot be replaced. Choose another name.")
    if not callable(build):
        raise InputError(f"build must be a function from a config to a Decoder, got {type(build).__name__}.")

    def checked_build(config: dict[str, Any]) -> Decoder:
        decoder = build(config)
        if not isinstance(decoder, Decoder):
            raise InputError(f"The function registered for {model_type!r} must return a Decoder, got {decoder!r}.")
        return decoder

    _REGISTERED[model_type] = SimpleNamespace(build=checked_build)


def build_module(config: dict[str, Any]) -> Any:
    """Build the `Module` that a Hugging Face config describes, refusing by name any option that is not implemented."""
    if _model_type(config) in TEXT_TYPES:
        config = text_config(config)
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


def _model_type(config: dict[str, Any]) -> str:
    name = config.get("model_type")
    if not isinstance(name, str):
        raise InputError(f"model_type must be the name of a family, got {name!r}.")
    return name


def _family(config: dict[str, Any]) -> Any:
    name = _model_type(config)
    families: dict[str, Any] = {**FAMILIES, **_REGISTERED}
    if name not in families:
        raise UnsupportedError(
            f"model_type {name!r} is not implemented; these are: {', '.join(families)}. "
            "To add a family, call jp.register_family first."
        )
    return families[name]
