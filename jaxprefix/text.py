"""Users' text: find and read its files, and show it so that nothing acts on it."""

import os
import re
from pathlib import Path

from jaxprefix.errors import InputError, UnsupportedError

__all__ = ["file_within", "printable", "read_text", "user_path"]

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


def read_text(path: str | Path, max_bytes: int) -> str:
    """Read UTF-8, with or without a byte-order mark, turning every kind of line end into `\\n`."""
    try:
        return file_within(path, max_bytes).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}:{line}: this is not UTF-8 text. Save the file as UTF-8, uncompressed.") from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None


def printable(text: str) -> str:
    """Write control codes as Python's escapes, for a terminal or a picture. Every script's own characters stay."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)
