"""The config keys that all language tasks share."""

import re
from collections.abc import Mapping
from typing import Any, Literal, Self

import pydantic
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from jaxprefix.checkpoints.source_config import SourceConfig
from jaxprefix.data import DataConfig
from jaxprefix.data.sources import eval_fingerprint
from jaxprefix.data.templates import template_fingerprint
from jaxprefix.kernels.platform import Platform
from jaxprefix.models import place_in_bf16
from jaxprefix.run_config import RunConfig
from jaxprefix.settings import Several

__all__ = ["LanguageConfig", "ModelConfig"]

_BOOLEANS = {"true": True, "false": False}


class ModelConfig(SourceConfig):
    source: str | None = None
    """A hub id, a Hugging Face or PEFT folder or a run folder to start from. It takes the place of `model.family`."""
    family: str | None = None
    """Start from random weights of this family, with a token for each character of the data."""
    depth: PositiveInt | None = None
    """A looped model's loops, in the run and in its export. By default the source's, or 4."""
    hidden_size: PositiveInt = 64
    """The width of a randomly initialised model."""
    intermediate_size: PositiveInt = 128
    """The MLP width of a randomly initialised model."""
    num_hidden_layers: PositiveInt = 2
    """The layers of a randomly initialised model; for Huginn, those of its core."""
    num_attention_heads: PositiveInt = 4
    """The query heads of a randomly initialised model."""
    num_key_value_heads: PositiveInt | None = None
    """The key and value heads of a randomly initialised model; by default as many as its query heads."""

    @pydantic.model_validator(mode="after")
    def _has_an_origin(self) -> Self:
        if not (self.source or self.family):
            raise ValueError("set model.source, or model.family to start from random weights.")
        return self


class LanguageConfig(RunConfig):
    model: ModelConfig
    data: DataConfig
    per_device_train_batch_size: PositiveInt = 8
    """The rows in a step, whatever the mesh. A task that samples counts completions."""
    gradient_accumulation_steps: PositiveInt = 1
    """A multiplier of the batch size. The whole step is one tree, and `token_budget` is what bounds its memory."""
    per_device_eval_batch_size: PositiveInt = 64
    """The rows that are evaluated together."""
    token_budget: PositiveInt = 2048
    """A cap on the distinct tokens in a microbatch, on each data shard. A step that fits in one is fastest."""
    activation_checkpointing: bool | None = None
    """Recompute each layer's products in the backward pass. By default, only if there is no memory to keep them."""
    bf16: bool | Literal["auto"] = "auto"
    """Multiply matrices, and hold frozen ones, in bfloat16. `auto`: in a new run, if its GPU or TPU has bfloat16."""
    shuffle_dataset: bool = True
    """Shuffle the training rows anew for each epoch."""
    batches_span_epochs: bool | None = None
    """Fill an epoch's last batch from the next epoch. Otherwise, as in TRL, that batch is smaller, or is left out by a
    task that samples. By default this is on in a new run that sets `max_steps`."""
    group_by_prefix: bool = True
    """In shuffling, keep together rows that share most of their tokens. Each row still comes once in an epoch."""
    chat_template_path: str | None = None
    """A Jinja file to use as the chat template, or a model whose template and special tokens are taken.
    `bundled:brief_tools` adds tools to ChatML in few tokens."""
    eos_token: str | None = None
    """The token that ends a text or an answer, in place of the tokenizer's. It must be in the vocabulary."""
    chat_template_kwargs: dict[str, Any] = Field(default={})
    """Options that are passed to the chat template."""
    backprop_depth: NonNegativeInt | None = None
    """Differentiate through only this many of a looped model's last loops; by default all."""
    router_aux_loss_coef: NonNegativeFloat | None = None
    """The weight of the loss that spreads tokens evenly over a model's experts. By default the model's own."""
    use_peft: bool = False
    """Freeze the model and train a LoRA adapter."""
    lora_r: PositiveInt = 16
    """The adapter's rank."""
    lora_alpha: PositiveFloat = 32
    """The adapter is scaled by `lora_alpha / lora_r`."""
    lora_target_modules: Several[str] | None = None
    """The matrices to adapt, as Hugging Face names, one regular expression, or `all-linear`. By default the
    queries' and values'."""
    use_rslora: bool = False
    """Scale the adapter by `lora_alpha / sqrt(lora_r)`, in place of `lora_alpha / lora_r`."""

    @property
    def rows_per_step(self) -> int:
        return self.per_device_train_batch_size * self.gradient_accumulation_steps

    @property
    def spans_epochs(self) -> bool:
        return self.max_steps is not None if self.batches_span_epochs is None else self.batches_span_epochs

    @property
    def lora_targets(self) -> tuple[str, ...] | str | None:
        """As `add_lora` takes them. A single entry that is not a plain name is a pattern."""
        targets = self.lora_target_modules
        is_a_pattern = targets is not None and len(targets) == 1 and not re.fullmatch(r"\w+(\.\w+)*", targets[0])
        return targets[0] if targets and is_a_pattern else targets

    @property
    def new_chat_template(self) -> str | None:
        """The chat template of a model with random weights, unless `chat_template_path` gives it one."""
        return None

    @property
    def uses_bf16(self) -> bool:
        return Platform.current().has_bf16 if self.bf16 == "auto" else bool(self.bf16)

    def place_frozen(self, name: str, x: Any) -> Any:
        return place_in_bf16(name, x) if self.uses_bf16 else super().place_frozen(name, x)

    def resolved(self, saved: Mapping[str, Any] | None) -> Self:
        bf16 = saved.get("bf16", False) if saved and self.bf16 == "auto" else self.uses_bf16
        spans = self.spans_epochs
        if saved and self.batches_span_epochs is None:
            spans = saved.get("batches_span_epochs", True)  # A run that lacks the key has always spanned them.
        return super().resolved(saved).model_copy(update={"bf16": bf16, "batches_span_epochs": spans})

    def fingerprints(self) -> dict[str, str | None]:
        return super().fingerprints() | {
            "chat_template_path": template_fingerprint(self.chat_template_path),
            "data.eval": eval_fingerprint(self.data.eval),
        }

    def memory_keys(self) -> list[str]:
        return ["token_budget", "per_device_eval_batch_size"]

    @pydantic.field_validator("bf16", mode="wrap")
    @classmethod
    def _name_the_choices(cls, value: object, parse: pydantic.ValidatorFunctionWrapHandler) -> object:
        try:
            return parse(value)
        except pydantic.ValidationError:
            raise ValueError(f"expected true, false or auto, got {value!r}.") from None

    @pydantic.field_validator("chat_template_kwargs")
    @classmethod
    def _restore_booleans(cls, options: dict[str, Any]) -> dict[str, Any]:
        """These have no schema to convert them, and the text "false" would count as true."""
        return {key: _BOOLEANS.get(str(value).lower(), value) for key, value in options.items()}

    @pydantic.model_validator(mode="after")
    def _lora_is_switched_on(self) -> Self:
        for key, field in LanguageConfig.model_fields.items():
            if "lora" in key and getattr(self, key) != field.default and not self.use_peft:
                raise ValueError(f"{key} has no effect unless use_peft is true.")
        return self
