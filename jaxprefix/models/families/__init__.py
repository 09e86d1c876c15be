"""The model families, by their Hugging Face `model_type`."""

from typing import Any

from jaxprefix.errors import UnsupportedError
from jaxprefix.models.decoder import Decoder
from jaxprefix.models.families import llama, mistral, qwen2, qwen3

__all__ = ["build_module"]

_FAMILIES = {"llama": llama, "mistral": mistral, "qwen2": qwen2, "qwen3": qwen3}


def build_module(config: dict[str, Any]) -> Decoder:
    """Build the module that a Hugging Face config describes, refusing by name any option that is not implemented."""
    family = config.get("model_type")
    if family not in _FAMILIES:
        raise UnsupportedError(f"model_type {family!r} is not implemented; these are: {', '.join(_FAMILIES)}.")
    # The class that transformers runs for each family, named for tools that go by it.
    named = {"architectures": [f"{family.capitalize()}ForCausalLM"], **config}
    return Decoder(_FAMILIES[family].architecture(named))
