"""The sizes and switches of a decoder, read from a Hugging Face config."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any, Literal, Self

import numpy as np
from jaxtyping import Bool, Int

from jaxprefix.errors import InputError, UnsupportedError
from jaxprefix.kernels.platform import Platform
from jaxprefix.kernels.products import Arithmetic
from jaxprefix.models.rope import Rope

__all__ = ["Architecture", "Lora", "positive", "refuse_unless"]

_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")

# Options that would change the forward pass, each with the values at which it has no effect.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "hidden_act": ("silu", "swish"),
    "attention_dropout": (0,),
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
    "attention_chunk_size": (),
    "is_causal": (True,),
    "per_layer_config": ({},),
    "quantization_config": (),
    "rope_interleaved": (False,),
}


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


@dataclasses.dataclass(frozen=True)
class Lora:
    """An adapter's settings, under PEFT's names."""

    r: int
    lora_alpha: float
    target_modules: tuple[str, ...] | str
    use_rslora: bool

    @property
    def scale(self) -> float:
        """The factor on the adapter's output."""
        if self.use_rslora:
            return self.lora_alpha / self.r**0.5
        return self.lora_alpha / self.r


@dataclasses.dataclass(frozen=True)
class Architecture:
    """Everything static that the forward pass depends on.

    Attributes:
        hf_config: The config that this was read from, as JSON. It is kept for export.
        sliding_window: The window of any layer that has one. Longer sequences are refused, so it never takes effect.
        qkv_bias, output_bias, mlp_bias: Whether those linear maps have a bias.
        qk_norm: Whether each head's queries and keys are normalised, as in Qwen3.
        qk_bias: Whether queries and keys get a bias that is a parameter of its own, as in Huginn.
        second_norms: Gives a layer two more norms: on the outputs of attention and the MLP ("branch"), or on their sums
            with the residual stream ("sum").
        fused_projections: Whether one matrix gives queries, keys and values, and another gives both of the MLP's
            hidden activations.
        depth: The config's number of loops; None for a model that is not looped.
        norm_between_loops: Whether the next loop reads the output of the final norm, or its input.
        exit_threshold: The config's `early_exit_threshold`; None for a model that has no exit gate.
        has_latent: Whether the loop starts from a random state, as in Huginn.
        lora: The settings of the model's adapter, if it has one.
        bf16: Whether the operands of matrix products are rounded to bfloat16. Everything else stays in float32.
        platform: The device that the kernels are chosen for. The default is the one that is present.
    """

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    rms_norm_eps: float
    initializer_range: float
    rope: Rope
    tie_word_embeddings: bool
    max_position_embeddings: int
    hf_config: str = dataclasses.field(repr=False)
    sliding_window: int | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    qk_bias: bool = False
    second_norms: Literal["branch", "sum"] | None = None
    fused_projections: bool = False
    depth: int | None = None
    norm_between_loops: bool = True
    exit_threshold: float | None = None
    has_latent: bool = False
    lora: Lora | None = None
    bf16: bool = False
    platform: Platform = dataclasses.field(default_factory=Platform.current)

    @classmethod
    def from_config(cls, config: Mapping[str, Any], **switches: Any) -> Self:
        """Read the keys that all families share. `switches` sets the fields that depend on the family."""
        refuse_unless(config, **_NEUTRAL)
        other_layer_types = set(config.get("layer_types") or ()) - {"full_attention", "sliding_attention"}
        if other_layer_types:
            raise UnsupportedError(f"layer_types {sorted(other_layer_types)} are not implemented.")
        sizes: dict[str, Any] = {size: positive(config, size) for size in _SIZES}
        if switches.get("depth") and _scales_rope(config):
            raise UnsupportedError("rope_scaling, also as rope_parameters, is not implemented for a looped model.")
        heads = config["num_attention_heads"]
        kv_heads = config.get("num_key_value_heads") or heads
        head_dim = config.get("head_dim") or config["hidden_size"] // heads
        if heads % kv_heads or head_dim % 2 or head_dim < 2:
            raise InputError(
                f"num_attention_heads ({heads}) must be a multiple of num_key_value_heads ({kv_heads}), "
                f"and head_dim ({head_dim}) must be even and positive."
            )
        return cls(
            **sizes,
            num_key_value_heads=kv_heads,
            head_dim=head_dim,
            rms_norm_eps=float(config.get("rms_norm_eps", 1e-6)),
            initializer_range=float(config.get("initializer_range", 0.02)),
            rope=Rope.from_config(config, head_dim),
            tie_word_embeddings=bool(config.get("tie_word_embeddings")),
            max_position_embeddings=config["max_position_embeddings"],
            hf_config=json.dumps(config, sort_keys=True),
            **switches,
        )

    @property
    def arithmetic(self) -> Arithmetic:
        return Arithmetic(self.platform, self.bf16)

    @property
    def max_length(self) -> int:
        """The largest number of tokens that a sequence may have."""
        return min(self.max_position_embeddings, self.sliding_window or self.max_position_embeddings)

    def check_length(self, length: int, what: str) -> None:
        """Raise an error if `length` tokens are too many for the model. The message calls the sequence `what`."""
        if length <= self.max_length:
            return
        if self.max_length == self.max_position_embeddings:
            limit = f"max_position_embeddings={self.max_length}"
        else:
            limit = f"sliding_window={self.max_length}, and sliding attention is not implemented"
        raise UnsupportedError(f"{what} has {length} tokens, more than the model's {limit}.")

    def check_tokens(
        self, tokens: Int[np.ndarray, "B S"], used: Bool[np.ndarray, "B S"] | bool = True, first_row: int = 0
    ) -> None:
        """Raise an error if a `used` position has an id outside the vocabulary. Rows are numbered from `first_row`."""
        is_outside = (tokens < 0) | (tokens >= self.vocab_size)
        mistakes = np.argwhere(used & is_outside)
        if len(mistakes) > 0:
            row, position = mistakes[0]
            raise InputError(
                f"Row {first_row + row}, position {position}: the token id {tokens[row, position]} is outside "
                f"the model's vocabulary, 0 to {self.vocab_size - 1}."
            )


def _scales_rope(config: Mapping[str, Any]) -> bool:
    for key in ("rope_scaling", "rope_parameters"):
        settings = config.get(key) or {}
        kind = settings.get("rope_type", settings.get("type", "default"))
        if kind != "default":
            return True
    return False
