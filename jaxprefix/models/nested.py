"""Text models that a multimodal checkpoint holds beside a vision tower.

Only the text model is loaded. From then on it is the same as one from a text checkpoint, and is exported as one.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxprefix.errors import InputError
from jaxprefix.models.config_keys import refuse_unless
from jaxprefix.models.decoder import Decoder

__all__ = ["TEXT_TYPES", "TextModel", "adapter_name_on", "text_config"]

TEXT_TYPES = {"gemma3": "gemma3_text", "qwen3_5": "qwen3_5_text"}
"""For each multimodal `model_type`, that of its text model."""

# The keys of the outer config that also hold for the text model.
_INHERITED = (
    "tie_word_embeddings",
    "quantization_config",
    "bos_token_id",
    "eos_token_id",
    "pad_token_id",
    "dtype",
    "torch_dtype",
)
# The modules that text never passes through. "mtp" is Qwen's draft model for speculative decoding.
_LEFT_OUT = ("vision_tower.", "multi_modal_projector.", "visual.", "mtp.")
# How the text model's tensor names begin in a multimodal file, and how they begin in a text checkpoint.
_BEGINNINGS = {
    "model.language_model.": "model.",
    "language_model.model.": "model.",
    "language_model.lm_head.": "lm_head.",
}
_ADAPTER = "base_model.model."


@dataclasses.dataclass(frozen=True)
class TextModel(Decoder):
    """A decoder that also reads its tensors, and its adapters', under the names of a multimodal checkpoint."""

    def usual_name(self, stored: str) -> str | None:
        prefix = _ADAPTER if stored.startswith(_ADAPTER) else ""
        name = stored.removeprefix(prefix)
        if name.removeprefix("model.").startswith(_LEFT_OUT):
            return None
        for nested, plain in _BEGINNINGS.items():
            if name.startswith(nested):
                name = plain + name.removeprefix(nested)
        return super().usual_name(prefix + name)


def text_config(config: dict[str, Any]) -> dict[str, Any]:
    """Make the config of a multimodal checkpoint's text model."""
    model_type = config["model_type"]
    nested = config.get("text_config")
    if not isinstance(nested, dict):
        raise InputError(f"model_type {model_type!r} needs a text_config, which describes its text model.")
    refuse_unless(nested, model_type=(TEXT_TYPES[model_type],))
    refuse_unless(nested, final_logit_softcapping=())  # transformers applies this cap only in a text checkpoint.
    inherited = {key: config[key] for key in _INHERITED if config.get(key) is not None}
    own = {key: value for key, value in nested.items() if key != "architectures"}
    return own | inherited | {"model_type": TEXT_TYPES[model_type]}


def adapter_name_on(base_config: Mapping[str, Any], name: str) -> str:
    """Give the name under which PEFT looks for an adapter's tensor on this base. It skips a tensor of any other name.

    `AutoModelForCausalLM` loads all of a multimodal Gemma 3, and only the text model of Qwen3.5.
    """
    if base_config.get("model_type") != "gemma3":
        return name
    return name.replace(f"{_ADAPTER}model.", f"{_ADAPTER}model.language_model.", 1)
