"""Read a user's text file."""

from pathlib import Path

from jaxprefix.errors import InputError, UnsupportedError

__all__ = ["read_text"]


def read_text(path: str | Path, max_bytes: int) -> str:
    """Read UTF-8, with or without a byte-order mark, turning every kind of line end into `\\n`."""
    file = Path(path).expanduser()
    try:
        if (size := file.stat().st_size) > max_bytes:
            raise UnsupportedError(f"{path}: the file has {size:,} bytes, and the limit is {max_bytes:,}.")
        return file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}:{line}: this is not UTF-8 text. Save the file as UTF-8.") from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None
