"""Users' text: find and read its files, and show it so that nothing acts on it."""

import codecs
import contextlib
import contextvars
import hashlib
import io
import os
import re
from collections.abc import Iterator
from pathlib import Path

from jaxprefix.errors import InputError, UnsupportedError

__all__ = ["file_within", "printable", "read_bytes", "read_text", "reading_once", "text_fingerprint", "user_path"]

_MAX_BYTES = 2**30
_ALREADY_READ = contextvars.ContextVar[dict[Path, bytes]]("files already read")

# Control codes but the newline, the codes that reorder a line, and halves of characters.
_UNPRINTABLE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def user_path(path: str | Path) -> Path:
    """Expand `~`. A name such as `~draft.csv`, on which `Path.expanduser` raises, stays as it is."""
    return Path(os.path.expanduser(path))


def file_within(path: str | Path, max_bytes: int) -> Path:
    """Find the file, and refuse it unread if it is too large."""
    file = user_path(path)
    if (size := file.stat().st_size) > max_bytes:
        raise UnsupportedError(f"{path}: the file has {size:,} bytes, and the limit is {max_bytes:,}.")
    return file


@contextlib.contextmanager
def reading_once() -> Iterator[None]:
    """Within the block, a file that is read again gives what it held the first time."""
    token = _ALREADY_READ.set({})
    try:
        yield
    finally:
        _ALREADY_READ.reset(token)


def read_bytes(path: str | Path, max_bytes: int) -> bytes:
    known = _ALREADY_READ.get({})
    try:
        name = user_path(path).absolute()
        if name not in known or len(known[name]) > max_bytes:
            known[name] = file_within(path, max_bytes).read_bytes()
        return known[name]
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None


def read_text(path: str | Path, max_bytes: int) -> str:
    """Read UTF-8, with or without a byte-order mark, turning every kind of line end into `\\n`."""
    try:
        return io.TextIOWrapper(io.BytesIO(read_bytes(path, max_bytes)), encoding="utf-8-sig").read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}:{line}: this is not UTF-8 text. Save the file as UTF-8, uncompressed.") from None


def text_fingerprint(path: str | Path | None) -> str | None:
    """A text file's SHA-256, whatever its line ends and byte-order mark; None if there is no such file."""
    if path is None or not user_path(path).is_file():
        return None
    lines = read_bytes(path, _MAX_BYTES).removeprefix(codecs.BOM_UTF8).splitlines()
    return hashlib.sha256(b"\n".join(lines)).hexdigest()


def printable(text: str) -> str:
    """Write control codes as Python's escapes, for a terminal or a picture. Every script's own characters stay."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)
