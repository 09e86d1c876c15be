"""Protect the files in the folder that `align` writes into, where a user may have corrected a TextGrid by hand."""

from collections.abc import Iterable
from pathlib import Path

from jaxprefix.checkpoints.integrity import file_checksum
from jaxprefix.errors import InputError

__all__ = ["OutputFolder"]


class OutputFolder:
    """A folder that lists the checksums of the files written to it. Only a file that is listed may be overwritten."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._checksum_file = path / ".jaxprefix-written"
        self._checksums: set[str] = set()
        if self._checksum_file.exists():
            self._checksums = set(self._checksum_file.read_text().split())

    def check_overwritable(self, files: Iterable[Path]) -> None:
        """Raise `InputError` if one of `files` exists and is not exactly as an earlier command wrote it."""
        for file in files:
            if file.exists() and file_checksum(file) not in self._checksums:
                raise InputError(
                    f"{file} would be overwritten, and it is not as jaxprefix wrote it. Move it, or set another "
                    "--output-dir."
                )

    def record(self, file: Path) -> None:
        """List the checksum of a file that was just written."""
        with self._checksum_file.open("a") as checksums:
            print(file_checksum(file), file=checksums)
