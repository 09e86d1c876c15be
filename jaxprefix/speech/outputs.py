"""The folder that `align` writes into, where a user may since have corrected a TextGrid by hand."""

from collections.abc import Iterable
from pathlib import Path

from jaxprefix.checkpoints.run import file_checksum
from jaxprefix.errors import InputError

__all__ = ["OutputFolder"]


class OutputFolder:
    """A file may be written over only if it is as an earlier call left it. The folder lists those checksums."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._list = path / ".jaxprefix-written"
        self._written = set(self._list.read_text().split()) if self._list.exists() else set()

    def check(self, files: Iterable[Path]) -> None:
        for file in files:
            if file.exists() and file_checksum(file) not in self._written:
                raise InputError(
                    f"{file} would be overwritten, and it is not as jaxprefix wrote it. Move it, or set another "
                    "--output-dir."
                )

    def note(self, file: Path) -> None:
        with self._list.open("a") as checksums:
            print(file_checksum(file), file=checksums)
