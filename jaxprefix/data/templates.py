"""Give a tokenizer the chat template and the special tokens that a run's config names."""

from pathlib import Path
from typing import Any, NamedTuple, Self

from jaxprefix.checkpoints import checksum
from jaxprefix.data.tokenizer import Tokenizer
from jaxprefix.errors import InputError
from jaxprefix.text import read_text, user_path

__all__ = ["ChatFormat", "template_fingerprint"]

_BUNDLED = "bundled:"


class ChatFormat(NamedTuple):
    """What a run changes in its model's tokenizer.

    Attributes:
        template: The text of the chat template, or None to keep the tokenizer's own.
        added_tokens: The tokens of the model that the template came from. Those that the tokenizer lacks are added.
        eos_token: The end token, or None to keep the tokenizer's own.
    """

    template: str | None = None
    added_tokens: tuple[Any, ...] = ()
    eos_token: str | None = None

    @classmethod
    def read(cls, chat_template_path: str | None, eos_token: str | None = None) -> Self:
        """Read a Jinja file, a bundled template, or the template and the tokens of a model.

        As in TRL, `eos_token` overrides a model's.
        """
        source = chat_template_path
        if not source:
            return cls(eos_token=eos_token)
        if source.startswith(_BUNDLED):
            return cls(_bundled_template(source), eos_token=eos_token)
        if user_path(source).is_file() or Path(source).suffix in (".jinja", ".j2"):
            return cls(read_text(source, max_bytes=2**20), eos_token=eos_token)
        donor = Tokenizer.load(source)
        template = donor.template(f"chat_template_path={source}")
        return cls(template, tuple(donor.backend.added_tokens_decoder.values()), eos_token or donor.backend.eos_token)

    def applied_to(self, tokenizer: Tokenizer) -> Tokenizer:
        """Change the backend of `tokenizer`, which must not be used afterwards, and return a tokenizer for it."""
        backend = tokenizer.backend
        backend.chat_template = self.template or backend.chat_template
        if self.added_tokens:
            vocabulary = backend.get_vocab()
            backend.add_tokens([token for token in self.added_tokens if token.content not in vocabulary])
        if self.eos_token is not None and self.eos_token != backend.eos_token:
            if self.eos_token not in backend.get_vocab():
                raise InputError(f"eos_token: {self.eos_token!r} is not a token of the model's vocabulary.")
            backend.eos_token = self.eos_token
        return Tokenizer(backend, tokenizer.generation_config)


def _bundled_template(name: str) -> str:
    files = {f"{_BUNDLED}{file.stem}": file for file in Path(__file__).with_name("bundled").glob("*.jinja")}
    if name not in files:
        raise InputError(f"chat_template_path: there is no template {name}. Choose one of: {', '.join(sorted(files))}.")
    return files[name].read_text(encoding="utf-8")


def template_fingerprint(source: str | None) -> str | None:
    """Return a template's checksum, or None if it cannot be read. A run can still resume then, from its own copy."""
    if not source:
        return source
    try:
        return checksum(ChatFormat.read(source).template)
    except InputError:
        return None
