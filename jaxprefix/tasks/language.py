"""The language model and tokenizer that a text task starts from."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path
from typing import Self

import jax
import pydantic
from pydantic import PositiveInt

from jaxprefix.binding import Model
from jaxprefix.checkpoints import load_pretrained, model_files, read_module, write_config
from jaxprefix.data import Tokenizer
from jaxprefix.models import Decoder, build_module
from jaxprefix.settings import Section

__all__ = ["ModelConfig", "StartingPoint"]


class ModelConfig(Section):
    source: str | None = None
    """A hub id, a Hugging Face folder or a run folder to start from. It takes the place of the other `model` keys."""
    family: str | None = None
    """Start from random weights of this family, with a token for each character of the data."""
    hidden_size: PositiveInt = 64
    """A random model's width."""
    intermediate_size: PositiveInt = 128
    """Its MLP's width."""
    num_hidden_layers: PositiveInt = 2
    """Its layers."""
    num_attention_heads: PositiveInt = 4
    """Its query heads."""
    num_key_value_heads: PositiveInt = 2
    """Its key and value heads."""

    @pydantic.model_validator(mode="after")
    def _has_an_origin(self) -> Self:
        if not (self.source or self.family):
            raise ValueError("set model.source, or model.family to start from random weights.")
        return self


@dataclasses.dataclass(frozen=True)
class StartingPoint:
    """A module and tokenizer, and the way to their first weights, which are loaded only when asked for."""

    module: Decoder
    tokenizer: Tokenizer
    source: str | None
    seed: int

    @classmethod
    def open(cls, config: ModelConfig, seed: int, saved: Path | None, texts: Iterable[str]) -> Self:
        """Use the files that a run has `saved`, or the source's, or make a new model for the characters of `texts`."""
        if folder := saved or (model_files(config.source) if config.source else None):
            return cls(read_module(folder), Tokenizer.load(folder), config.source, seed)
        tokenizer = Tokenizer.of_characters(texts)
        hf_config = {
            **config.model_dump(exclude={"source", "family"}),
            **tokenizer.generation_config,
            "model_type": config.family,
            "head_dim": config.hidden_size // config.num_attention_heads,
            "vocab_size": len(tokenizer),
            "bos_token_id": None,
        }
        return cls(build_module(hf_config), tokenizer, None, seed)

    def model(self) -> Model:
        if self.source:
            return load_pretrained(self.source)
        return Model.create(self.module, jax.jit(self.module.init_params)(jax.random.key(self.seed)))

    def save(self, folder: Path) -> None:
        write_config(self.module, folder)
        self.tokenizer.save(folder)
