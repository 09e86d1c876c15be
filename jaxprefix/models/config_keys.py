"""Read single keys of a Hugging Face config, and refuse by name those that are not implemented."""

import functools
import logging
from collections.abc import Collection, Mapping
from typing import Any

from jaxprefix.errors import InputError, UnsupportedError

__all__ = [
    "check_options",
    "context_length",
    "head_size",
    "positive",
    "positive_number",
    "refuse_unless",
    "sliding_window",
    "soft_cap",
    "warn_once",
]

logger = logging.getLogger(__name__)

# Options that would change the forward pass, each with the values at which it has no effect.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "hidden_act": ("silu", "swish"),
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
    "attention_chunk_size": (),
    "is_causal": (True,),
    "use_bidirectional_attention": (False,),
    "per_layer_config": ({},),
    "rope_interleaved": (False,),
}
_DROPOUTS = ("attention_dropout", "resid_pdrop", "embd_pdrop")


def check_options(config: Mapping[str, Any], implemented: Collection[str]) -> None:
    """Refuse the options that would change the result, but for those that the family has `implemented`."""
    refuse_unless(config, **{option: values for option, values in _NEUTRAL.items() if option not in implemented})
    if config.get("quantization_config") and "quantization_config" not in implemented:
        raise UnsupportedError(
            "quantization_config is set, and quantised weights are not implemented. Use the checkpoint that they were "
            "made from, or dequantise them in transformers and save the result."
        )
    for option in _DROPOUTS:
        if config.get(option):
            warn_once(f"{option}={config[option]} is not applied: the model always runs as in transformers' eval mode.")


def refuse_unless(config: Mapping[str, Any], **neutral: tuple[object, ...]) -> None:
    """Raise an error that names any option of `config` whose value is neither None nor one of its `neutral` ones."""
    for option, values in neutral.items():
        if config.get(option) not in (None, *values):
            raise UnsupportedError(f"{option}={config[option]!r} is not implemented.")


def positive(config: Mapping[str, Any], key: str) -> int:
    """Read a key that must be a positive integer."""
    if not isinstance(config.get(key), int) or config[key] < 1:
        raise InputError(f"{key} must be a positive integer, got {config.get(key)!r}.")
    return config[key]


def positive_number(config: Mapping[str, Any], key: str) -> float:
    """Read a key that must be a number above zero."""
    if not isinstance(config.get(key), int | float) or not config[key] > 0:
        raise InputError(f"{key} must be a positive number, got {config.get(key)!r}.")
    return config[key]


def soft_cap(config: Mapping[str, Any], key: str) -> float | None:
    """Read a soft cap, or None if there is no cap."""
    if config.get(key) is None:
        return None
    return positive_number(config, key)


def context_length(config: Mapping[str, Any]) -> int:
    """Read `max_position_embeddings`. The default is Llama's."""
    return positive({"max_position_embeddings": 2048, **config}, "max_position_embeddings")


def head_size(config: Mapping[str, Any]) -> int:
    """Read the width of an attention head."""
    size = config.get("head_dim") or positive(config, "hidden_size") // positive(config, "num_attention_heads")
    if size % 2 or size < 2:
        raise InputError(f"head_dim ({size}) must be even and positive.")
    return size


def sliding_window(config: Mapping[str, Any]) -> int | None:
    """Read the size of the window, or None if there is no window."""
    if config.get("sliding_window") is None:
        return None
    return positive(config, "sliding_window")


@functools.cache
def warn_once(message: str) -> None:
    """Log a warning, unless this process has logged it before. A run reads its model's config several times."""
    logger.warning(message)
