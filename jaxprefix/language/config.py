"""The config keys that all language tasks share."""

from collections.abc import Mapping
from typing import Any, Literal, Self

import pydantic
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from jaxprefix.checkpoints.source_config import SourceConfig
from jaxprefix.data import DataConfig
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
    """A random model's width."""
    intermediate_size: PositiveInt = 128
    """Its MLP's width."""
    num_hidden_layers: PositiveInt = 2
    """Its layers; for Huginn, those of the core."""
    num_attention_heads: PositiveInt = 4
    """Its query heads."""
    num_key_value_heads: PositiveInt | None = None
    """Its key and value heads; by default as many."""

    @pydantic.model_validator(mode="after")
    def _has_an_origin(self) -> Self:
        if not (self.source or self.family):
            raise ValueError("set model.source, or model.family to start from random weights.")
        return self


class LanguageConfig(RunConfig):
    model: ModelConfig
    data: DataConfig
    per_device_train_batch_size: PositiveInt = 8
    """Rows in a step, whatever the mesh; in GRPO and RLTT, completions."""
    gradient_accumulation_steps: PositiveInt = 1
    """Multiplies that number. The whole step is one tree, and `token_budget` is what bounds its memory."""
    per_device_eval_batch_size: PositiveInt = 64
    """Rows evaluated together."""
    token_budget: PositiveInt = 2048
    """A cap on the distinct tokens in a microbatch, on each data shard. A step that fits in one is fastest."""
    activation_checkpointing: bool | None = None
    """Recompute each layer's products in the backward pass. By default, only if there is no memory to keep them."""
    bf16: bool | Literal["auto"] = "auto"
    """Multiply matrices, and hold frozen ones, in bfloat16. `auto`: in a new run, if its GPU or TPU has bfloat16."""
    shuffle_dataset: bool = True
    """Shuffle the training rows anew for each epoch."""
    group_by_prefix: bool = True
    """In shuffling, keep together rows that share most of their tokens. Each row still comes once in an epoch."""
    chat_template_path: str | None = None
    """A Jinja file, or a model to take the template from, in place of the tokenizer's chat template."""
    chat_template_kwargs: dict[str, Any] = Field(default={})
    """Passed to the chat template."""
    backprop_depth: NonNegativeInt | None = None
    """Differentiate through only this many of a looped model's last loops; by default all."""
    use_peft: bool = False
    """Freeze the model and train a LoRA adapter."""
    lora_r: PositiveInt = 16
    """The adapter's rank."""
    lora_alpha: PositiveFloat = 32
    """The adapter is scaled by `lora_alpha / lora_r`."""
    lora_target_modules: Several[str] | None = None
    """The matrices to adapt, by their Hugging Face names, or `all-linear`. By default the queries' and values'."""
    use_rslora: bool = False
    """Scale by `lora_alpha / sqrt(lora_r)` instead."""

    @property
    def rows_per_step(self) -> int:
        return self.per_device_train_batch_size * self.gradient_accumulation_steps

    @property
    def uses_bf16(self) -> bool:
        return Platform.current().has_bf16 if self.bf16 == "auto" else bool(self.bf16)

    @property
    def uses_reference(self) -> bool:
        """Whether the loss compares the model with the one of step 0."""
        return False

    def place_frozen(self, name: str, x: Any) -> Any:
        return place_in_bf16(name, x) if self.uses_bf16 else super().place_frozen(name, x)

    def resolved(self, saved: Mapping[str, Any] | None) -> Self:
        bf16 = saved.get("bf16", False) if saved and self.bf16 == "auto" else self.uses_bf16
        return super().resolved(saved).model_copy(update={"bf16": bf16})

    def fingerprints(self) -> dict[str, str | None]:
        return super().fingerprints() | {"chat_template_path": template_fingerprint(self.chat_template_path)}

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
