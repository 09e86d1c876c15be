"""Convert between text and token ids, with exactly one start token and no text lost at the end of a prompt."""

import copy
import dataclasses
import functools
import json
import logging
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import jinja2

from jaxprefix.checkpoints import model_files, read_json
from jaxprefix.data.common_prefix import CommonPrefixEncoder
from jaxprefix.data.prompts import Prompt
from jaxprefix.errors import InputError

__all__ = ["Tokenizer"]

_GENERATION_CONFIG = "generation_config.json"
_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
# This matches a chat template that treats a tool call's arguments as an object, and never tests whether they are text.
# Given JSON text, such a template would quote it a second time, or fail.
_WANTS_PARSED_ARGUMENTS = re.compile(r"\A(?!.*arguments\W* is string).*arguments\W*(tojson|items|dictsort)", re.DOTALL)


def _transformers() -> Any:
    # Only the tokenizers of transformers are used, so its advice to install torch does not apply.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    import transformers

    return transformers


@dataclasses.dataclass(frozen=True)
class Tokenizer:
    """A Hugging Face tokenizer, and the generation config that names the model's other end tokens."""

    backend: Any
    generation_config: Mapping[str, Any]

    @classmethod
    def load(cls, source: str | Path) -> Self:
        """Load the tokenizer of a source, as in `load_pretrained`."""
        folder = model_files(source, tokenizer=True)
        model_folder = model_files(source)
        if not any((folder / name).exists() for name in _VOCABULARY_FILES):
            raise InputError(f"{folder} has no tokenizer files.")
        backend = _load_backend(folder)
        if (model_folder / _GENERATION_CONFIG).exists():
            return cls(backend, read_json(model_folder / _GENERATION_CONFIG))
        model_config = read_json(model_folder / "config.json")
        return cls(backend, {"eos_token_id": model_config.get("eos_token_id")})

    @classmethod
    def of_characters(cls, texts: Iterable[str]) -> Self:
        """Make a tokenizer with one token for each character of `texts`, for a model that is trained from scratch."""
        import tokenizers

        characters: set[str] = set()
        for text in texts:
            characters.update(text)
        tokens = ["<end>", "<unknown>", *sorted(characters)]
        vocabulary = {token: index for index, token in enumerate(tokens)}
        core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges=[], unk_token="<unknown>"))
        core.decoder = tokenizers.decoders.Fuse()
        backend = _transformers().PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>", pad_token="<end>")
        return cls(backend, {"eos_token_id": backend.eos_token_id})

    def save(self, folder: Path) -> None:
        self.backend.save_pretrained(folder)
        if self.generation_config:
            (folder / _GENERATION_CONFIG).write_text(json.dumps(self.generation_config, indent=2), encoding="utf-8")

    def __len__(self) -> int:
        return len(self.backend)

    def template(self, place: str, tools: Any = None) -> str:
        """Return the chat template that transformers picks for a chat with these `tools`."""
        if not self.backend.chat_template:
            raise InputError(
                f"{place}: this is a chat, but the tokenizer has no chat template. Set chat_template_path."
            )
        try:
            return self.backend.get_chat_template(tools=tools)
        except ValueError:
            raise InputError(
                f"{place}: the tokenizer has several chat templates and no default. Set chat_template_path."
            ) from None

    def apply_template(self, messages: list[dict[str, Any]], place: str, **options: Any) -> Any:
        """Render a chat with the options of `apply_chat_template`. Refuse tools that the template would leave out."""
        template = self.template(place, options.get("tools"))
        is_used = {"tool_calls": any(message.get("tool_calls") for message in messages), "tools": options.get("tools")}
        for name in is_used:
            if is_used[name] and name not in template:
                raise InputError(
                    f"{place}: the chat has {name.replace('_', ' ')}, which this chat template cannot render. "
                    "Set chat_template_path to one that can."
                )
        options.setdefault("tokenize", False)
        try:
            if _WANTS_PARSED_ARGUMENTS.search(template):
                messages = _parse_arguments(messages)
            return self.backend.apply_chat_template(messages, **options)
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise InputError(f"{place}: the chat template cannot render this chat: {error}") from None

    def render(self, prompt: Prompt, place: str, **template_options: Any) -> str:
        """Return the text of a prompt. A chat ends where the assistant begins its turn, or continues the last one."""
        if isinstance(prompt, str):
            return prompt
        has_begun = prompt[-1]["role"] == "assistant"
        return self.apply_template(
            prompt, place, add_generation_prompt=not has_begun, continue_final_message=has_begun, **template_options
        )

    def encode(self, text: str, place: str, *, special: bool = False) -> list[int]:
        """Return the ids of `text`. With `special`, the tokenizer adds its special tokens, such as a start token."""
        try:
            text.encode()  # JSON can hold an unpaired surrogate, which is not valid text.
        except UnicodeEncodeError as error:
            surrogate = text[error.start]
            raise InputError(f"{place}: the text holds {surrogate!a}, which is only half of a character.") from None
        return self._encoders[special](text)

    def encode_prompt(self, prompt: Prompt, place: str, **template_options: Any) -> list[int]:
        """Return a prompt's ids. The start token is added only to plain text that does not already begin with it."""
        text = self.render(prompt, place, **template_options)
        start_token = self.backend.bos_token
        has_start = bool(start_token) and text.startswith(start_token)
        ids = self.encode(text, place, special=isinstance(prompt, str) and not has_start)
        if not ids:
            raise InputError(f"{place}: the prompt has no tokens.")
        return ids

    def encode_completion(self, prompt_ids: list[int], completion: str, place: str) -> list[int]:
        """Return a completion's ids. As in sampling, none of them merges with the prompt's last token."""
        ids = self.encode(completion, place)
        prompt_end = prompt_ids[-4:]
        if self.backend.decode(prompt_end + ids) == self.backend.decode(prompt_end) + completion:
            return ids
        # SentencePiece has put a space before the text. It adds none after a newline, and it never merges a newline,
        # so the completion is encoded after a newline whose ids are then removed.
        newline = self.encode("\n", place)
        with_newline = self.encode("\n" + completion, place)
        if with_newline[: len(newline)] == newline:
            return with_newline[len(newline) :]
        return ids

    def closed(self, ids: list[int]) -> list[int]:
        """Append the end token to `ids`, unless they already end with it."""
        end_token = self.backend.eos_token_id
        if end_token is None:
            raise InputError("The tokenizer has no end token to close an answer with.")
        if ids and ids[-1] == end_token:
            return ids
        return [*ids, end_token]

    def decode(self, ids: Sequence[int], *, special: bool = False) -> str:
        """Return the text of `ids`. Special tokens are included only with `special`.

        A model's output layer may be padded beyond the vocabulary. The ids in that padding are skipped.
        """
        known_ids = [token for token in ids if token < self._size]
        return self.backend.decode(known_ids, skip_special_tokens=not special)

    @functools.cached_property
    def end_tokens(self) -> frozenset[int]:
        """The tokens that end a completion by themselves."""
        configured = self.generation_config.get("eos_token_id")
        if not isinstance(configured, list):
            configured = [configured]
        return frozenset({self.backend.eos_token_id, *configured} - {None})

    @functools.cached_property
    def special_texts(self) -> list[str]:
        """The text of each token that `decode` leaves out."""
        added = [token.content for token in self.backend.added_tokens_decoder.values() if token.special]
        return sorted({*added, *self.backend.all_special_tokens})

    @functools.cached_property
    def _encoders(self) -> dict[bool, Callable[[str], list[int]]]:
        """The functions that encode a text, by whether they add special tokens."""
        import tokenizers

        # Only byte-pair encoding can reuse a common prefix. In other models, a word's end may change its first token.
        core = getattr(self.backend, "backend_tokenizer", None)
        is_bpe = core is not None and isinstance(core.model, tokenizers.models.BPE)
        encoders: dict[bool, Callable[[str], list[int]]] = {}
        for special in (False, True):
            encode = functools.partial(self.backend.encode, add_special_tokens=special, verbose=False)
            encoders[special] = CommonPrefixEncoder(encode) if is_bpe else encode
        return encoders

    @functools.cached_property
    def _size(self) -> int:
        return len(self)


def _load_backend(folder: Path) -> Any:
    auto_tokenizer = _transformers().AutoTokenizer
    # transformers would warn that it has no class for a looped model, although the tokenizer does not need one.
    logger = logging.getLogger("transformers.configuration_utils")
    logger.addFilter(_is_error)
    try:
        return auto_tokenizer.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError, KeyError, ImportError) as error:
        raise InputError(f"{folder}: the tokenizer cannot be loaded: {error}") from None
    finally:
        logger.removeFilter(_is_error)


def _is_error(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.ERROR


def _parse_arguments(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Parse the arguments of tool calls, which OpenAI's layout stores as JSON text."""
    messages = copy.deepcopy(messages)
    for message in messages:
        for call in message.get("tool_calls", ()):
            function = call.get("function", call)
            if isinstance(function.get("arguments"), str):
                function["arguments"] = json.loads(function["arguments"] or "{}")
    return messages
