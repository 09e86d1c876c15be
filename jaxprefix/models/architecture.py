"""The sizes and switches of a decoder, read from a Hugging Face config."""

import dataclasses
import itertools
import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal, Self

import numpy as np
from jaxtyping import Bool, Int

from jaxprefix.errors import InputError, UnsupportedError
from jaxprefix.kernels.platform import Platform
from jaxprefix.kernels.products import Arithmetic
from jaxprefix.models.blocks import Block
from jaxprefix.models.config_keys import check_options, context_length, head_size, positive
from jaxprefix.models.routing import Router

__all__ = ["Architecture", "Lora"]

_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")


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
        blocks: The description of each layer.
        first_norms: Whether the input of each branch of a layer is normalised.
        second_norms: Gives a layer two more norms: on the outputs of its branches ("branch"), or on their sums with the
            residual stream ("sum").
        norm_offset: Whether a norm multiplies by one plus its weight, as in Gemma.
        embedding_scale, branch_scale, logit_scale: The factors on the embeddings, on the output of each branch of a
            layer, and on the logits.
        logit_cap: If it is set, a logit `x` becomes `logit_cap * tanh(x / logit_cap)`.
        router: How tokens are routed in the layers that have experts; None if no layer has any.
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
    tie_word_embeddings: bool
    max_position_embeddings: int
    hf_config: str = dataclasses.field(repr=False)
    # Every call of a compiled function hashes the architecture, and `hf_config` already tells blocks apart.
    blocks: tuple[Block, ...] = dataclasses.field(repr=False, hash=False)
    first_norms: bool = True
    second_norms: Literal["branch", "sum"] | None = None
    norm_offset: bool = False
    embedding_scale: float = 1.0
    branch_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float | None = None
    router: Router | None = None
    depth: int | None = None
    norm_between_loops: bool = True
    exit_threshold: float | None = None
    has_latent: bool = False
    lora: Lora | None = None
    bf16: bool = False
    platform: Platform = dataclasses.field(default_factory=Platform.current)

    @classmethod
    def from_config(
        cls,
        config: Mapping[str, Any],
        blocks: Mapping[str, Block],
        pattern: Sequence[str] = ("full_attention",),
        implemented: Collection[str] = (),
        **switches: Any,
    ) -> Self:
        """Read the keys that all families share.

        Args:
            blocks: The block for each name that the config's `layer_types` may hold. Any other name is refused.
            pattern: The types of the layers if the config lists none. It is repeated, or cut off, to cover them all.
            implemented: The keys that the family reads itself, among those that are otherwise refused.
            switches: The fields that depend on the family.
        """
        check_options(config, implemented)
        sizes: dict[str, Any] = {size: positive(config, size) for size in _SIZES}
        if switches.get("depth") and _scales_rope(config):
            raise UnsupportedError("rope_scaling, also as rope_parameters, is not implemented for a looped model.")
        heads = config["num_attention_heads"]
        kv_heads = config.get("num_key_value_heads") or heads
        if heads % kv_heads:
            raise InputError(f"num_attention_heads ({heads}) must be a multiple of num_key_value_heads ({kv_heads}).")
        return cls(
            **sizes,
            num_key_value_heads=kv_heads,
            head_dim=head_size(config),
            rms_norm_eps=float(config.get("rms_norm_eps", 1e-6)),
            initializer_range=float(config.get("initializer_range", 0.02)),
            tie_word_embeddings=bool(config.get("tie_word_embeddings")),
            max_position_embeddings=context_length(config),
            hf_config=json.dumps(config, sort_keys=True),
            blocks=_listed_blocks(config, blocks, pattern),
            **switches,
        )

    @property
    def arithmetic(self) -> Arithmetic:
        return Arithmetic(self.platform, self.bf16)

    @property
    def reach(self) -> int:
        """The largest number of ancestors that a convolution reads; 0 if no layer has one."""
        return max(block.mixer.reach for block in self.blocks)

    @property
    def max_length(self) -> int:
        """The largest number of tokens that a sequence may have."""
        limits = [block.rope.max_length for block in self.blocks if block.rope]
        return min(limits, default=self.max_position_embeddings)

    def check_length(self, length: int, what: str) -> None:
        """Raise an error if `length` tokens are too many for the model. The message calls the sequence `what`."""
        most = self.max_length
        if length <= most:
            return
        if most == self.max_position_embeddings:
            limit = f"max_position_embeddings={most}"
        elif most > self.max_position_embeddings:
            limit = f"context, which YaRN lengthens to {most}"
        else:
            limit = (
                f"original_max_position_embeddings={most}. Past that length, LongRoPE turns the entire sequence by "
                "other angles, so no prefix could be shared. To use those angles at every length, set short_factor to "
                "the values of long_factor in config.json"
            )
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


def _listed_blocks(config: Mapping[str, Any], blocks: Mapping[str, Block], pattern: Sequence[str]) -> tuple[Block, ...]:
    count = config["num_hidden_layers"]
    layer_types = config.get("layer_types") or list(itertools.islice(itertools.cycle(pattern), count))
    unknown = sorted(set(layer_types) - set(blocks))
    if unknown:
        raise UnsupportedError(f"layer_types {unknown} are not implemented for this family; these are: {list(blocks)}.")
    if len(layer_types) < count:
        raise InputError(f"layer_types lists {len(layer_types)} layers, but num_hidden_layers is {count}.")
    return tuple(blocks[layer_type] for layer_type in layer_types[:count])


def _scales_rope(config: Mapping[str, Any]) -> bool:
    for key in ("rope_scaling", "rope_parameters"):
        settings = config.get(key) or {}
        kind = settings.get("rope_type", settings.get("type", "default"))
        if kind != "default":
            return True
    return False
