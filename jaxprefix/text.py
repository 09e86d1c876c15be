"""Read a user's text file."""

from pathlib import Path

from jaxprefix.errors import InputError, UnsupportedError

__all__ = ["check_size", "read_text"]


def check_size(path: str | Path, max_bytes: int) -> Path:
    """Find the file, and refuse it unread if it is too large."""
    file = Path(path).expanduser()
    if (size := file.stat().st_size) > max_bytes:
        raise UnsupportedError(f"{path}: the file has {size:,} bytes, and the limit is {max_bytes:,}.")
    return file


def read_text(path: str | Path, max_bytes: int) -> str:
    """Read UTF-8, with or without a byte-order mark, turning every kind of line end into `\\n`."""
    try:
        return check_size(path, max_bytes).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}:{line}: this is not UTF-8 text. Save the file as UTF-8.") from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None
