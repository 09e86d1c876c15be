"""Read the chat template that `chat_template_path` names."""

from pathlib import Path

from jaxprefix.checkpoints import checksum
from jaxprefix.data.tokenizer import Tokenizer
from jaxprefix.errors import InputError
from jaxprefix.text import read_text, user_path

__all__ = ["read_template", "template_fingerprint"]


def read_template(source: str) -> str:
    """Return the text of a Jinja file, or the chat template of a model's tokenizer."""
    if user_path(source).is_file() or Path(source).suffix in (".jinja", ".j2"):
        return read_text(source, max_bytes=2**20)
    return Tokenizer.load(source).template(f"chat_template_path={source}")


def template_fingerprint(source: str | None) -> str | None:
    """Return a template's checksum, or None if it cannot be read. A run can still resume then, from its own copy."""
    if not source:
        return source
    try:
        return checksum(read_template(source))
    except InputError:
        return None
