"""The language model and tokenizer that a run starts from."""

import dataclasses
import json
import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Self

import jax
from jaxtyping import Array, PyTree

from jaxprefix.binding import Model
from jaxprefix.checkpoints import (
    RunFolder,
    copy_model_code,
    digests,
    has_adapter,
    load_pretrained,
    model_files,
    read_base,
    read_module,
)
from jaxprefix.compiling import is_rehearsal
from jaxprefix.data import Tokenizer
from jaxprefix.errors import InputError
from jaxprefix.models import Decoder, add_lora, base_model, build_module, draw_params, resized
from jaxprefix.sharding import Place, as_weights, place_weight, to_host
from jaxprefix.tasks.language_config import LanguageConfig
from jaxprefix.text import read_text, user_path

__all__ = ["StartingPoint"]

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class StartingPoint:
    """A module and tokenizer, and the way to their first weights, which are loaded only when asked for."""

    config: LanguageConfig
    module: Decoder
    tokenizer: Tokenizer

    @classmethod
    def open(cls, config: LanguageConfig, saved: Path | None, texts: Iterable[str]) -> Self:
        """Use the files that a run has `saved`, or the source's, or make a new model for the characters of `texts`."""
        if saved:
            return cls(config, read_module(saved, Decoder), Tokenizer.load(saved))
        wanted, template = config.model, config.chat_template_path and _read_template(config.chat_template_path)
        if wanted.source:
            module = read_module(model_files(wanted.source), Decoder)
            tokenizer = _tokenizer_of(wanted.source, texts)
            if wanted.depth:
                module = build_module(resized(json.loads(module.arch.hf_config), wanted.depth))
        else:
            tokenizer = Tokenizer.of_characters([*texts, template or ""])
            sizes = wanted.model_dump(exclude={"source", "family", "depth"}) | {
                "num_key_value_heads": wanted.num_key_value_heads or wanted.num_attention_heads,
                "head_dim": wanted.hidden_size // wanted.num_attention_heads,
                "vocab_size": len(tokenizer),
            }
            named = {"model_type": wanted.family, "bos_token_id": None, **tokenizer.generation_config}
            if wanted.family in ("tdnn", "wav2vec2"):
                raise InputError(f"model.family={wanted.family} is for the speech tasks: ctc, hmm and lfmmi.")
            module = build_module(resized(named, wanted.depth, **sizes))
        tokenizer.backend.chat_template = template or tokenizer.backend.chat_template
        return cls(config, module, tokenizer)

    def model(self) -> Model:
        config = self.config
        source = config.model.source
        if config.use_peft and not (source and has_adapter(source)):
            model = Model.create(self.module, self._base_weights(config.place_frozen))
        elif source:
            model = load_pretrained(source)
            model = model.replace(module=self.module.with_arch(lora=model.module.arch.lora))
        else:
            model = Model.create(self.module, self._base_weights(place_weight))
        model = self.in_precision(model)
        if not config.use_peft:
            return model
        targets = "all-linear" if config.lora_target_modules == ("all-linear",) else config.lora_target_modules
        options = config.model_dump(include={"lora_alpha", "use_rslora"})
        key = jax.random.fold_in(jax.random.key(config.seed), 2**32 - 1)
        return add_lora(key, model, r=config.lora_r, target_modules=targets, **options)

    def reference(self, actor: Model) -> tuple[Model, dict[str, str]]:
        """The model of step 0, in arrays that no update donates, and the `digests` of what was read again for it."""
        if self.config.use_peft:
            return base_model(actor), {}
        if actor.frozen is not None:
            start = self.model().replace(frozen=actor.frozen)
            return start, digests(start.params)
        seen: dict[str, str] = {}

        def place(name: str, x: Array) -> Array:
            exact = place_weight(name, x)
            seen.update(digests({name: exact}))
            return self.config.place_frozen(name, exact)

        return self.in_precision(Model.create(self.module, self._base_weights(place))), seen

    def in_precision(self, model: Model) -> Model:
        module = model.module.with_arch(bf16=self.config.uses_bf16)
        return model.replace(module=module, frozen=as_weights(model.frozen, self.config.place_frozen))

    def _base_weights(self, place: Place) -> PyTree:
        if self.config.model.source:
            return read_base(self.config.model.source, place)
        return as_weights(draw_params(self.module, jax.random.key(self.config.seed)), place)

    def save(self, run: RunFolder, model: Model) -> None:
        source = self.config.model.source
        if model.frozen is not None and self.config.uses_bf16:
            # The run folder gets the base as it was given, and not as the device holds it.
            model = model.replace(frozen=self._base_weights(lambda _, x: to_host(x)))
        # An exported adapter names its source as its base, if that is a plain model and the run uses it as it is.
        is_changed = self.config.model.depth or self.config.chat_template_path or not self.config.use_peft
        is_base = source and not is_changed and not RunFolder(user_path(source)).steps()
        run.write_model_files(model, source if is_base else None)
        self.tokenizer.save(run.model_files)
        if source:
            copy_model_code(model_files(source), run.model_files)


def _tokenizer_of(source: str, texts: Iterable[str]) -> Tokenizer:
    if is_rehearsal() and not any(model_files(source, tokenizer=True).glob("*token*")):
        logger.warning("%s has no tokenizer, so each character of the data is counted as one token.", source)
        return Tokenizer.of_characters(list(texts))
    return Tokenizer.load(source)


def _read_template(source: str) -> str:
    if user_path(source).is_file() or Path(source).suffix in (".jinja", ".j2"):
        return read_text(source, max_bytes=2**20)
    return Tokenizer.load(source).template(f"chat_template_path={source}")
