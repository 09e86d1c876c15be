"""Find and read a user's text files, and escape a user's text so that it is safe to display."""

import codecs
import contextlib
import contextvars
import gzip
import hashlib
import io
import os
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

from jaxprefix.errors import InputError, UnsupportedError

__all__ = [
    "decoded",
    "file_within",
    "printable",
    "read_bytes",
    "read_plain_or_gzip",
    "read_text",
    "reading_once",
    "text_fingerprint",
    "user_path",
]

_MAX_BYTES = 2**30
_ALREADY_READ = contextvars.ContextVar[dict[Path, bytes]]("files already read")

# This matches control codes other than the newline, Unicode's line separators and direction controls, lone
# surrogates, and the noncharacters U+FFFE and U+FFFF.
_UNPRINTABLE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def user_path(path: str | Path) -> Path:
    """Expand a leading `~`. A name such as `~draft.csv`, for which `Path.expanduser` raises, is left unchanged."""
    return Path(os.path.expanduser(path))


def file_within(path: str | Path, max_bytes: int) -> Path:
    """Return the expanded path of a file, or raise `UnsupportedError` if it has more than `max_bytes` bytes."""
    file = user_path(path)
    size = file.stat().st_size
    if size > max_bytes:
        raise UnsupportedError(f"{path}: the file has {size:,} bytes, and the limit is {max_bytes:,}.")
    return file


@contextlib.contextmanager
def reading_once() -> Iterator[None]:
    """Cache reads within the block, so that a file's fingerprint and its parsed content come from the same bytes."""
    token = _ALREADY_READ.set({})
    try:
        yield
    finally:
        _ALREADY_READ.reset(token)


def read_bytes(path: str | Path, max_bytes: int) -> bytes:
    """Read a file of at most `max_bytes` bytes. A file that cannot be read raises `InputError`."""
    cache = _ALREADY_READ.get({})
    try:
        key = user_path(path).absolute()
        # A file may have been cached under a higher limit, so `file_within` must still get to refuse it.
        if key not in cache or len(cache[key]) > max_bytes:
            cache[key] = file_within(path, max_bytes).read_bytes()
        return cache[key]
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None


def read_text(path: str | Path, max_bytes: int) -> str:
    """Read UTF-8, with or without a byte-order mark, turning every kind of line end into `\\n`."""
    return decoded(read_bytes(path, max_bytes), path)


def read_plain_or_gzip(path: str | Path, max_bytes: int) -> str:
    """Read a file as `read_text` does, but first decompress it if its name ends in `.gz`."""
    if Path(path).suffix.lower() != ".gz":
        return read_text(path, max_bytes)
    compressed = io.BytesIO(read_bytes(path, max_bytes))
    try:
        content = gzip.GzipFile(fileobj=compressed).read(max_bytes + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path}: this cannot be read as gzip: {error}.") from None
    if len(content) > max_bytes:
        raise UnsupportedError(f"{path}: uncompressed it has more than the limit of {max_bytes:,} bytes.")
    return decoded(content, path)


def decoded(content: bytes, path: str | Path) -> str:
    """Decode the bytes of the file at `path`, as `read_text` does."""
    try:
        return io.TextIOWrapper(io.BytesIO(content), encoding="utf-8-sig").read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}:{line}: this is not UTF-8 text. Save the file as UTF-8, uncompressed.") from None


def text_fingerprint(path: str | Path | None) -> str | None:
    """Return a text file's SHA-256, ignoring its line ends and byte-order mark, or None if there is no such file."""
    if path is None or not user_path(path).is_file():
        return None
    lines = read_bytes(path, _MAX_BYTES).removeprefix(codecs.BOM_UTF8).splitlines()
    return hashlib.sha256(b"\n".join(lines)).hexdigest()


def printable(text: str) -> str:
    """Replace control codes by Python's escapes, for a terminal or a plot. Letters of every script are unchanged."""
    return _UNPRINTABLE.sub(_escape, text)


def _escape(match: re.Match[str]) -> str:
    return ascii(match[0]).strip("'")
