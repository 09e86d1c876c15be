"""The language model and tokenizer that a run starts from."""

import dataclasses
import json
import logging
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from jaxprefix.binding import Model
from jaxprefix.checkpoints import (
    RunFolder,
    checksum,
    copy_model_code,
    digests,
    has_adapter,
    load_pretrained,
    model_files,
    read_base,
    read_module,
)
from jaxprefix.checkpoints.peft import split_revision
from jaxprefix.compiling import compiled, is_rehearsal
from jaxprefix.data import Tokenizer
from jaxprefix.data.templates import ChatFormat
from jaxprefix.errors import ChangedInputError, InputError
from jaxprefix.language.config import LanguageConfig, ModelConfig
from jaxprefix.models import Decoder, Lora, add_lora, build_module, draw_params, merge_lora, resized
from jaxprefix.models.families import ACOUSTIC_FAMILIES
from jaxprefix.parameters import param_spec
from jaxprefix.sharding import Place, as_weights, blank_weights, place_weight, to_host
from jaxprefix.text import user_path

__all__ = ["StartingPoint", "load_frozen"]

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
        wanted = config.model
        chat_format = ChatFormat.read(config.chat_template_path, config.eos_token)
        if not wanted.source:
            characters = Tokenizer.of_characters([*texts, chat_format.template or ""])
            characters.backend.chat_template = config.new_chat_template
            tokenizer = chat_format.applied_to(characters)
            return cls(config, _random_module(wanted, tokenizer), tokenizer)

        module = read_module(model_files(wanted.pinned), Decoder)
        own_tokenizer = _tokenizer_of(wanted.pinned, texts)
        own_size = len(own_tokenizer)
        own_end_token = own_tokenizer.backend.eos_token_id
        tokenizer = chat_format.applied_to(own_tokenizer)
        changes = {}
        if len(tokenizer) > own_size:
            if config.use_peft or has_adapter(wanted.pinned):
                raise _new_tokens_error(config, len(tokenizer) - own_size, "LoRA cannot train their embeddings")
            changes["vocab_size"] = max(module.arch.vocab_size, len(tokenizer))
        if tokenizer.backend.eos_token_id != own_end_token:
            changes["eos_token_id"] = tokenizer.backend.eos_token_id
        if changes or wanted.depth:
            hf_config = json.loads(module.arch.hf_config) | changes
            module = build_module(resized(hf_config, wanted.depth) if wanted.depth else hf_config)
        return cls(config, module, tokenizer)

    @staticmethod
    def amend(config: LanguageConfig, saved: Path) -> None:
        """Give the tokenizer that a run has `saved` the template and the end token that the config now asks for."""
        tokenizer = Tokenizer.load(saved)
        size = len(tokenizer)
        chat_format = ChatFormat.read(config.chat_template_path, config.eos_token)
        if config.model.source and not (chat_format.template and chat_format.eos_token):
            original = Tokenizer.load(config.model.pinned).backend
            tokenizer.backend.chat_template = original.chat_template
            tokenizer.backend.eos_token = original.eos_token
        tokenizer = chat_format.applied_to(tokenizer)
        if len(tokenizer) > size:
            raise _new_tokens_error(config, len(tokenizer) - size, "a run cannot gain tokens once it has begun")
        tokenizer.save(saved)

    def model(self) -> "Loaded":
        """Read the source once, and make the model of step 0 of it."""
        config = self.config
        source = config.model.pinned
        if source and has_adapter(source):
            model = load_pretrained(source)
            _check_continued_adapter(config, model.module.arch.lora)
            model = model.replace(module=self.module.with_arch(lora=model.module.arch.lora))
            return Loaded(self.in_precision(model), _fingerprint(model.params), is_new_adapter=False)
        if not config.use_peft:
            model = Model.create(self.module, self._base_weights(place_weight))
            return Loaded(self.in_precision(model), _fingerprint(model.params), is_new_adapter=False)
        weights, fingerprint = self._fingerprinted_base(config.place_frozen)
        targets = config.lora_targets
        options = config.model_dump(include={"lora_alpha", "use_rslora"})
        key = jax.random.fold_in(jax.random.key(config.seed), 2**32 - 1)
        base = self.in_precision(Model.create(self.module, weights))
        return Loaded(add_lora(key, base, r=config.lora_r, target_modules=targets, **options), fingerprint, True)

    def source_fingerprint(self) -> str | None:
        """What `model` would give, without keeping the weights. None if the source is gone, or is a fixed commit."""
        wanted = self.config.model
        if not wanted.source or re.fullmatch("[0-9a-f]{40}", wanted.revision or ""):
            return None
        try:
            if has_adapter(wanted.pinned):
                return _fingerprint(load_pretrained(wanted.pinned).params)
            return self._fingerprinted_base(lambda *_: None)[1]
        except ChangedInputError:
            raise
        except InputError as error:
            logger.info("model.source cannot be compared with what the run began from, and is not needed: %s", error)
            return None

    def reference_params(self, start: Model) -> PyTree:
        """The parameters of step 0, in arrays that no update donates."""
        return _copied(as_weights(start.params, self.config.place_frozen))

    def in_precision(self, model: Model) -> Model:
        module = model.module.with_arch(bf16=self.config.uses_bf16)
        return model.replace(module=module, frozen=as_weights(model.frozen, self.config.place_frozen))

    def save(self, run: RunFolder, model: Model, fingerprint: str) -> None:
        source = self.config.model.pinned
        is_continued = bool(source) and has_adapter(source)
        if model.frozen is not None and self.config.uses_bf16:
            # The run folder gets the base as it was given, and not as the device holds it.
            exact, again = self._fingerprinted_base(lambda _, x: to_host(x))
            if again != fingerprint and not is_continued:
                raise ChangedInputError(f"model.source: {source} changed while it was being read. Start again.")
            model = model.replace(frozen=exact)
        # An exported adapter names its source as its base, if that is a plain model and the run uses it as it is.
        is_changed = self.config.model.depth or self.config.chat_template_path or self.config.eos_token
        is_a_run = bool(source) and RunFolder(user_path(split_revision(source)[0])).is_ours()
        is_base = source and not (is_changed or is_continued or is_a_run)
        run.write_model_files(model, source if is_base else None)
        self.tokenizer.save(run.model_files)
        if source:
            copy_model_code(model_files(source), run.model_files)

    def _base_weights(self, place: Place) -> PyTree:
        if self.config.model.source:
            size = self.module.arch.vocab_size
            return read_base(self.config.model.pinned, lambda name, x: place(name, _with_vocabulary(name, x, size)))
        return as_weights(draw_params(self.module, jax.random.key(self.config.seed)), place)

    def _fingerprinted_base(self, place: Place) -> tuple[PyTree, str]:
        return _read_and_fingerprint(self._base_weights, place)


class Loaded(NamedTuple):
    """The model of step 0, and the fingerprint of the weights that its source has trained."""

    model: Model
    fingerprint: str
    is_new_adapter: bool


def load_frozen(config: LanguageConfig, source: str, role: str) -> tuple[Model, str]:
    """Load a model that a run only reads, as the run holds frozen weights, and give the fingerprint of its weights."""

    def read(place: Place) -> PyTree:
        if has_adapter(source):
            return as_weights(merge_lora(load_pretrained(source)).params, place)
        return read_base(source, place)

    module = read_module(model_files(source), Decoder).with_arch(bf16=config.uses_bf16)
    weights, fingerprint = _read_and_fingerprint(read, config.place_frozen)
    return Model.create(module, weights).with_role(role), fingerprint


def _read_and_fingerprint(read: Callable[[Place], PyTree], place: Place) -> tuple[PyTree, str]:
    """The weights that `read` gives, as `place` leaves them, and the fingerprint of their exact values."""
    seen: dict[str, str] = {}

    def noting(name: str, x: Array) -> Array:
        exact = place_weight(name, x)
        seen.update(digests({name: exact}))
        return place(name, exact)

    weights = read(noting)
    return weights, checksum(seen)


def _random_module(wanted: ModelConfig, tokenizer: Tokenizer) -> Decoder:
    if wanted.family in ACOUSTIC_FAMILIES:
        raise InputError(f"model.family={wanted.family} is for the speech tasks: ctc, hmm and lfmmi.")
    sizes = wanted.model_dump(exclude={"source", "revision", "family", "depth"})
    sizes["num_key_value_heads"] = wanted.num_key_value_heads or wanted.num_attention_heads
    sizes["head_dim"] = wanted.hidden_size // wanted.num_attention_heads
    sizes["vocab_size"] = len(tokenizer)
    named = {"model_type": wanted.family, "bos_token_id": None, "eos_token_id": tokenizer.backend.eos_token_id}
    named["pad_token_id"] = None  # In transformers, some families have a default that lies beyond this vocabulary.
    return build_module(resized(named, wanted.depth, **sizes))


def _with_vocabulary(name: str, weight: Any, size: int) -> Any:
    """Give an embedding or a head `size` rows. A new token's row is the mean of the others, as in transformers."""
    if param_spec(name).kind != "table" or len(weight) >= size:
        return weight
    if is_rehearsal():
        return blank_weights({name: jax.ShapeDtypeStruct((size, *weight.shape[1:]), weight.dtype)})[name]
    table = to_host(weight)
    mean = table.mean(axis=0, dtype=np.float64).astype(table.dtype)
    return np.concatenate([table, np.tile(mean, (size - len(table), 1))])


def _new_tokens_error(config: LanguageConfig, count: int, obstacle: str) -> InputError:
    return InputError(
        f"chat_template_path={config.chat_template_path} brings {count} tokens that the model lacks, and {obstacle}. "
        "To take the template without its tokens, give the path of a Jinja file."
    )


def _fingerprint(params: PyTree) -> str:
    return checksum(digests(params))


@compiled(gives="frozen weights")
def _copied(params: PyTree) -> PyTree:
    return as_weights(jax.tree.map(jnp.copy, params))


def _check_continued_adapter(config: LanguageConfig, lora: Lora) -> None:
    """The source's adapter goes on being trained. A key that asks for another would be ignored."""
    targets = lora.target_modules
    own = {
        "lora_r": lora.r,
        "lora_alpha": lora.lora_alpha,
        "use_rslora": lora.use_rslora,
        "lora_target_modules": [targets] if isinstance(targets, str) else sorted(targets),
    }
    for key, value in own.items():
        asked = getattr(config, key)
        asked = sorted(asked) if isinstance(asked, tuple) else asked
        if asked not in (value, LanguageConfig.model_fields[key].default):
            raise InputError(
                f"{key} is {asked!r}, but the run would go on training the adapter of {config.model.source}, which has "
                f"{value!r}. Remove the key, or export that model merged, and start a new adapter on the export."
            )


def _tokenizer_of(source: str, texts: Iterable[str]) -> Tokenizer:
    if is_rehearsal() and not any(model_files(source, tokenizer=True).glob("*token*")):
        logger.warning("%s has no tokenizer, so each character of the data is counted as one token.", source)
        return Tokenizer.of_characters(list(texts))
    return Tokenizer.load(source)
