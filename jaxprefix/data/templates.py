"""The chat template that `chat_template_path` names: a Jinja file's, or another model's."""

import contextlib
from pathlib import Path

from jaxprefix.checkpoints import checksum
from jaxprefix.data.tokenizer import Tokenizer
from jaxprefix.errors import InputError
from jaxprefix.text import read_text, user_path

__all__ = ["read_template", "template_fingerprint"]


def read_template(source: str) -> str:
    if user_path(source).is_file() or Path(source).suffix in (".jinja", ".j2"):
        return read_text(source, max_bytes=2**20)
    return Tokenizer.load(source).template(f"chat_template_path={source}")


def template_fingerprint(source: str | None) -> str | None:
    """None if the template cannot be read. A run that is resumed has a copy of its own."""
    with contextlib.suppress(InputError):
        return source and checksum(read_template(source))
    return None
