"""Convert between text and token ids, with exactly one start token and no text lost at the end of a prompt."""

import array
import dataclasses
import functools
import json
import logging
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from jaxprefix.checkpoints import model_files, read_json
from jaxprefix.data.alphabet import Alphabet
from jaxprefix.data.chat import Chat
from jaxprefix.data.chat_template import ChatTemplate, Closers
from jaxprefix.data.common_prefix import CommonPrefixEncoder
from jaxprefix.data.messages import Message, plain_message
from jaxprefix.data.prompts import Prompt
from jaxprefix.data.spelled import SpelledTokens
from jaxprefix.data.template_check import TemplateCheck
from jaxprefix.errors import InputError

__all__ = ["Tokenizer"]

logger = logging.getLogger(__name__)

_GENERATION_CONFIG = "generation_config.json"
_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_CACHED_TURNS = 1024


def _transformers() -> Any:
    # Only the tokenizers of transformers are used, so its advice to install torch does not apply.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    import transformers

    return transformers


@dataclasses.dataclass(frozen=True)
class Tokenizer:
    """A Hugging Face tokenizer, and the generation config that names the model's other end tokens.

    What is worked out from the backend is cached, so make a new `Tokenizer` after changing its template or its tokens.
    """

    backend: Any
    generation_config: Mapping[str, Any]
    _reported: set[str] = dataclasses.field(default_factory=set, init=False, repr=False, compare=False)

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
        """Write the tokenizer, and a generation config under which transformers stops at each of `end_tokens`."""
        self.backend.save_pretrained(folder)
        self.save_generation_config(folder)

    def save_generation_config(self, folder: Path) -> None:
        """Write the generation config, with all of `end_tokens` in it."""
        config = dict(self.generation_config)
        if not config and not self.closers.answer:
            return
        added = sorted(self.end_tokens.difference(self._configured_end_tokens))
        if added:
            config["eos_token_id"] = [*self._configured_end_tokens, *added]
        (folder / _GENERATION_CONFIG).write_text(json.dumps(config, indent=2), encoding="utf-8")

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

    def chat(self, messages: list[Message], place: str, **options: Any) -> Chat:
        """Put messages under the chat template, with the options of `apply_chat_template`, such as `tools`."""
        check = self._check_of(self.template(place, options.get("tools")))
        plain = [plain_message(message, place) for message in messages]
        # The arguments are parsed first, since JSON text may spell a token with escapes such as \u003c.
        parsed = [check.template.with_arguments(message, place) for message in plain]
        for name in ("tools", "documents"):
            if options.get(name):
                options[name] = self._spelled.escaped(options[name], place)
        return Chat(check, self._spelled.escaped(parsed, place), place, options)

    def apply_template(self, messages: list[Message], place: str, **options: Any) -> str:
        """Return a chat's text for `encode`. Raise `InputError` if the template leaves out a part of the chat."""
        chat = self.chat(messages, place, **options)
        return chat.text(chat.messages)

    def render(self, prompt: Prompt, place: str, **template_options: Any) -> str:
        """Return the text of a prompt, to be shown to a user."""
        return "".join(self._spelled.split(self._prompt_text(prompt, place, **template_options)))

    def encode(self, text: str, place: str) -> list[int]:
        """Return the ids of `text`, to which no start or end token is added."""
        try:
            text.encode()  # JSON can hold an unpaired surrogate, which is not valid text.
        except UnicodeEncodeError as error:
            surrogate = text[error.start]
            raise InputError(f"{place}: the text holds {surrogate!a}, which is only half of a character.") from None
        first, *rest = self._spelled.split(text)
        ids = self._encode_by_turn(first)
        if self._alphabet:
            self._alphabet.warn_of_lost(first, place)
        for piece in rest:
            ids += self.encode_completion(ids, piece, place)
        return ids

    def encode_prompt(self, prompt: Prompt, place: str, **template_options: Any) -> list[int]:
        """Return the ids of text, or of a chat with its `tools`. A chat is checked as in `apply_template`.

        A chat ends where the assistant begins its turn, or continues the last one. The start token is added only to
        plain text that does not already begin with it, and an end token is never added.
        """
        text = self._prompt_text(prompt, place, **template_options)
        ids = self.encode(text, place)
        start_token = self.backend.bos_token
        has_start = bool(start_token) and text.startswith(start_token)
        if isinstance(prompt, str) and not has_start:
            ids = self._start_ids + ids
        if not ids:
            raise InputError(f"{place}: the prompt has no tokens.")
        return ids

    def encode_completion(self, prompt_ids: list[int], completion: str, place: str) -> list[int]:
        """Return a completion's ids. As in sampling, none of them merges with the prompt's last token."""
        ids = self.encode(completion, place)
        prompt_end = prompt_ids[-4:]
        text = "".join(self._spelled.split(completion))
        if self.decode(prompt_end + ids, special=True) == self.decode(prompt_end, special=True) + text:
            return ids
        # SentencePiece has put a space before the text. It adds none after a newline, and it never merges a newline,
        # so the completion is encoded after a newline whose ids are then removed.
        newline = self._encode("\n")
        with_newline = self.encode("\n" + completion, place)
        if with_newline[: len(newline)] == newline:
            return with_newline[len(newline) :]
        return ids

    def encode_text_answer(self, prompt_ids: list[int], answer: str, place: str, *, close: bool = True) -> list[int]:
        """Return the ids of an answer that is given as text. It has an end token nowhere but at its end.

        With `close`, an answer that does not end with an end token of its own gets the tokenizer's.
        """
        for token in self._end_texts:
            body, found, rest = answer.rpartition(token)
            if found and not rest.strip():
                return self.encode_completion(prompt_ids, self._spelled.escaped(body, place) + token + rest, place)
        ids = self.encode_completion(prompt_ids, self._spelled.escaped(answer, place), place)
        return self.closed(ids) if close else ids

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
        return self.backend.decode(known_ids, skip_special_tokens=not special, clean_up_tokenization_spaces=False)

    def decode_completion(self, ids: Sequence[int]) -> str:
        """Return the text of `ids` as it reads after a prompt, with its special tokens but for a closing end token."""
        if len(ids) and ids[-1] in self.end_tokens:
            ids = ids[:-1]
        return self.decode_continuation(ids)

    def decode_continuation(self, ids: Sequence[int]) -> str:
        """Return the text of `ids`, with all its special tokens, as it reads after other tokens."""
        # SentencePiece drops the space that a text begins with, so any other token is decoded in front.
        anchor, anchor_text = self._anchor
        return self.decode([*anchor, *ids], special=True).removeprefix(anchor_text)

    def warn_once(self, place: str, problem: str) -> None:
        """Log a `problem` of this tokenizer or its template for only the first row that shows it."""
        if problem not in self._reported:
            self._reported.add(problem)
            logger.warning("%s: %s", place, problem)

    @functools.cached_property
    def end_tokens(self) -> frozenset[int]:
        """The tokens that end a completion: the model's, and those that close the assistant's turn in its template."""
        closers = [token for token in (self.closers.answer, self.closers.calls) if token]
        closer_ids = self.backend.convert_tokens_to_ids(closers)
        return frozenset({self.backend.eos_token_id, *self._configured_end_tokens, *closer_ids} - {None})

    @functools.cached_property
    def closers(self) -> Closers:
        """The tokens with which the chat template closes a turn."""
        sources = self.backend.chat_template
        source = sources.get("default") if isinstance(sources, dict) else sources
        if not source:
            return Closers()
        tokens = [token.content for token in self.backend.added_tokens_decoder.values() if token.content.strip()]
        return self._check_of(source).template.closers(tokens)

    def _prompt_text(self, prompt: Prompt, place: str, **template_options: Any) -> str:
        if isinstance(prompt, str):
            return prompt
        has_begun = prompt[-1]["role"] == "assistant"
        return self.apply_template(
            prompt, place, add_generation_prompt=not has_begun, continue_final_message=has_begun, **template_options
        )

    def _encode_by_turn(self, text: str) -> list[int]:
        """Tokenize each turn of a chat apart, so that the turns that it has in common with a recent one cost little."""
        if not self._separator or self._separator not in text:
            return self._encode(text)
        first, *others = text.split(self._separator)
        ids = self._encode_turn(first).tolist()
        for turn in others:
            ids += self._encode_turn(self._separator + turn)
        return ids

    @functools.cached_property
    def _encode_turn(self) -> Callable[[str], "array.array[int]"]:
        """The cache holds arrays, which take far less memory than lists."""
        return functools.lru_cache(_CACHED_TURNS)(lambda text: array.array("i", self._encode(text)))

    @functools.cached_property
    def _separator(self) -> str | None:
        """The token that closes a turn, if the tokens on each side of it are the same whatever is on the other."""
        added = self.backend.added_tokens_decoder.values()
        matches = [token for token in added if self.closers.answer and self.closers.answer in token.content]
        if len(matches) != 1 or matches[0].lstrip or matches[0].single_word or matches[0].normalized:
            return None
        return self.closers.answer

    @functools.cached_property
    def _encode(self) -> Callable[[str], list[int]]:
        encode = functools.partial(self.backend.encode, add_special_tokens=False, verbose=False)
        # Only byte-pair encoding can reuse a common prefix. In other models, a word's end may change its first token.
        return CommonPrefixEncoder(encode) if self._is_byte_pair else encode

    @functools.cached_property
    def _alphabet(self) -> Alphabet | None:
        """A tokenizer of whole words has no alphabet."""
        return Alphabet(self.backend) if self._is_byte_pair else None

    @property
    def _is_byte_pair(self) -> bool:
        import tokenizers

        core = getattr(self.backend, "backend_tokenizer", None)
        return core is not None and isinstance(core.model, tokenizers.models.BPE)

    @functools.cached_property
    def _check_of(self) -> Callable[[str], TemplateCheck]:
        """The function from a template's text to its check, which remembers the shapes of chat that have passed."""
        return functools.cache(lambda source: TemplateCheck(ChatTemplate(source, self.backend.special_tokens_map)))

    @functools.cached_property
    def _spelled(self) -> SpelledTokens:
        return SpelledTokens([*self._end_texts, self.closers.question or ""])

    @functools.cached_property
    def _end_texts(self) -> list[str]:
        added = self.backend.added_tokens_decoder
        return [added[token].content for token in sorted(self.end_tokens) if token in added]

    @functools.cached_property
    def _configured_end_tokens(self) -> list[int]:
        configured = self.generation_config.get("eos_token_id")
        if configured is None:
            return []
        return configured if isinstance(configured, list) else [configured]

    @functools.cached_property
    def _start_ids(self) -> list[int]:
        """The tokens that the backend puts in front of a text. It may also put some behind."""
        text = "a" + (self.backend.eos_token or "")
        bare = self.backend.encode(text, add_special_tokens=False)
        wrapped = self.backend.encode(text, add_special_tokens=True)
        start = next(start for start in range(len(wrapped) + 1) if wrapped[start : start + len(bare)] == bare)
        return wrapped[:start]

    @functools.cached_property
    def _anchor(self) -> tuple[list[int], str]:
        ids = self.backend.encode(self.backend.eos_token or "a", add_special_tokens=False)
        return ids, self.decode(ids, special=True)

    @functools.cached_property
    def _size(self) -> int:
        return len(self)


def _load_backend(folder: Path) -> Any:
    auto_tokenizer = _transformers().AutoTokenizer
    # transformers would warn that it has no class for a looped model, although the tokenizer does not need one.
    config_logger = logging.getLogger("transformers.configuration_utils")
    config_logger.addFilter(_is_error)
    try:
        return auto_tokenizer.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError, KeyError, ImportError) as error:
        raise InputError(f"{folder}: the tokenizer cannot be loaded: {error}") from None
    finally:
        config_logger.removeFilter(_is_error)


def _is_error(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.ERROR
