"""Between text and token ids, with one start token and no text lost at a prompt's end."""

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
from jaxprefix.data.openings import OpeningEncoder
from jaxprefix.data.prompts import Prompt
from jaxprefix.errors import InputError

__all__ = ["Tokenizer"]

_GENERATION_CONFIG = "generation_config.json"
# Such a template would quote arguments that are JSON text a second time, or fail on them.
_WANTS_PARSED_ARGUMENTS = re.compile(r"\A(?!.*arguments\W* is string).*arguments\W*(tojson|items|dictsort)", re.DOTALL)


def _transformers() -> Any:
    # Only its tokenizers are used, so its advice to install torch does not apply.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    import transformers

    return transformers


@dataclasses.dataclass(frozen=True)
class Tokenizer:
    """A Hugging Face tokenizer, and the generation config that names its further end tokens."""

    backend: Any
    generation_config: Mapping[str, Any]

    @classmethod
    def load(cls, source: str | Path) -> Self:
        """Load the tokenizer of a source, as in `load_pretrained`."""
        folder, base = model_files(source, tokenizer=True), model_files(source)
        if not any((folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")):
            raise InputError(f"{folder} has no tokenizer files.")
        # transformers would warn that it has no class for a looped model, which its tokenizer does not need.
        auto, logger = _transformers().AutoTokenizer, logging.getLogger("transformers.configuration_utils")
        logger.addFilter(_is_error)
        try:
            backend = auto.from_pretrained(folder, trust_remote_code=False)
        except (OSError, ValueError, KeyError, ImportError) as error:
            raise InputError(f"{folder}: the tokenizer cannot be loaded: {error}") from None
        finally:
            logger.removeFilter(_is_error)
        if (base / _GENERATION_CONFIG).exists():
            return cls(backend, read_json(base / _GENERATION_CONFIG))
        return cls(backend, {"eos_token_id": read_json(base / "config.json").get("eos_token_id")})

    @classmethod
    def of_characters(cls, texts: Iterable[str]) -> Self:
        """Make a tokenizer with one token for each character of `texts`, for a model that starts from nothing."""
        import tokenizers

        symbols = ["<end>", "<unknown>", *sorted(set().union(*texts))]
        core = tokenizers.Tokenizer(
            tokenizers.models.BPE({s: i for i, s in enumerate(symbols)}, [], unk_token="<unknown>")
        )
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
        """The chat template that transformers picks for a chat with these `tools`."""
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
        """Render a chat, with the options of `apply_chat_template`. Nothing in it is silently left out."""
        template = self.template(place, options.get("tools"))
        used = {"tool_calls": any(message.get("tool_calls") for message in messages), "tools": options.get("tools")}
        if ignored := [name for name, value in used.items() if value and name not in template]:
            raise InputError(
                f"{place}: the chat has {ignored[0].replace('_', ' ')}, which this chat template cannot render. "
                "Set chat_template_path to one that can."
            )
        try:
            messages = _parse_arguments(messages) if _WANTS_PARSED_ARGUMENTS.search(template) else messages
            return self.backend.apply_chat_template(messages, **{"tokenize": False, **options})
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise InputError(f"{place}: the chat template cannot render this chat: {error}") from None

    def render(self, prompt: Prompt, place: str, **template_options: Any) -> str:
        """The text of a prompt. A chat ends where the assistant is to speak, or go on speaking."""
        if isinstance(prompt, str):
            return prompt
        begun = prompt[-1]["role"] == "assistant"
        ending = {"add_generation_prompt": not begun, "continue_final_message": begun}
        return self.apply_template(prompt, place, **ending, **template_options)

    def encode(self, text: str, place: str, *, special: bool = False) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            half = f"{text[error.start]!a}, which is only half of a character"
            raise InputError(f"{place}: the text holds {half}.") from None
        return self._encoders[special](text)

    def encode_prompt(self, prompt: Prompt, place: str, **template_options: Any) -> list[int]:
        """A prompt's ids. The tokenizer adds its start token only to plain text that does not already have one."""
        text, start = self.render(prompt, place, **template_options), self.backend.bos_token
        has_start = bool(start) and text.startswith(start)
        if ids := self.encode(text, place, special=isinstance(prompt, str) and not has_start):
            return ids
        raise InputError(f"{place}: the prompt has no tokens.")

    def encode_completion(self, prompt_ids: list[int], completion: str, place: str) -> list[int]:
        """A completion's ids, which never merge with the prompt's last token."""
        alone, tail = self.encode(completion, place), prompt_ids[-4:]
        if self.backend.decode(tail + alone) == self.backend.decode(tail) + completion:
            return alone
        # SentencePiece puts a space before any text. It does not after a newline, which it never merges.
        newline, after_newline = self.encode("\n", place), self.encode("\n" + completion, place)
        return after_newline[len(newline) :] if after_newline[: len(newline)] == newline else alone

    def closed(self, ids: list[int]) -> list[int]:
        """`ids` with the end token after them, unless it is there already."""
        if (end := self.backend.eos_token_id) is None:
            raise InputError("The tokenizer has no end token to close an answer with.")
        return ids if ids[-1:] == [end] else [*ids, end]

    def decode(self, ids: Sequence[int], *, special: bool = False) -> str:
        """The text of `ids`, less any ids past the tokenizer's last, and less special tokens unless `special`."""
        return self.backend.decode([token for token in ids if token < self._size], skip_special_tokens=not special)

    @functools.cached_property
    def end_tokens(self) -> frozenset[int]:
        """The tokens that end a completion by themselves."""
        named = self.generation_config.get("eos_token_id")
        return frozenset({self.backend.eos_token_id, *(named if isinstance(named, list) else [named])} - {None})

    @functools.cached_property
    def special_texts(self) -> list[str]:
        """The text of each token that `decode` leaves out."""
        added = [token.content for token in self.backend.added_tokens_decoder.values() if token.special]
        return sorted({*added, *self.backend.all_special_tokens})

    @functools.cached_property
    def _encoders(self) -> dict[bool, Callable[[str], list[int]]]:
        """With and without special tokens. Other models than byte-pair encoding may cut a word by its far end."""
        import tokenizers

        core = getattr(self.backend, "backend_tokenizer", None)
        encoders: dict[bool, Callable[[str], list[int]]] = {}
        for special in (False, True):
            encode = functools.partial(self.backend.encode, add_special_tokens=special, verbose=False)
            is_bpe = core is not None and isinstance(core.model, tokenizers.models.BPE)
            encoders[special] = OpeningEncoder(encode) if is_bpe else encode
        return encoders

    @functools.cached_property
    def _size(self) -> int:
        return len(self)


def _is_error(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.ERROR


def _parse_arguments(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Turn tool calls' arguments, which OpenAI's shape has as JSON text, into objects."""
    messages = copy.deepcopy(messages)
    for call in (call.get("function", call) for message in messages for call in message.get("tool_calls", ())):
        if isinstance(call.get("arguments"), str):
            call["arguments"] = json.loads(call["arguments"] or "{}")
    return messages
