"""Read the recordings that a manifest lists, and those that a caller holds in an array."""

import contextlib
import hashlib
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import ArrayLike, Float

from jaxprefix.data.columns import Row
from jaxprefix.data.files import read_rows
from jaxprefix.errors import InputError, UnsupportedError
from jaxprefix.extras import speech_library
from jaxprefix.text import user_path

__all__ = ["Recording", "Waveform", "read_manifest"]

_MAX_SECONDS = 7200
_MIN_RATE = 1000
_FINGERPRINT_BYTES = 4096
# A file is mixed down this many samples at a time, so that many channels take no more memory than one.
_BLOCK_SAMPLES = 2**20


def read_manifest(path: str | Path) -> list["Recording"]:
    """Read a manifest, whose rows have `audio_filepath` and optionally `text`, `offset` and `duration`."""
    rows = read_rows(path, [], ["audio_filepath", "text", "offset", "duration"])
    if not any("audio_filepath" in row.columns for row in rows):
        raise InputError(f"{rows[0].place}: there is no column 'audio_filepath' among {list(rows[0].columns)}.")
    folder = user_path(path).parent
    return [Recording(row, folder) for row in rows]


class Waveform(NamedTuple):
    """One channel of samples between -1 and 1. `place` and `name` describe it in error messages."""

    values: Float[np.ndarray, " N"]
    rate: int
    place: str = "audio"
    name: str = "the array"

    @classmethod
    def of(cls, samples: ArrayLike, rate: int | None) -> "Waveform":
        """Check a caller's array and its sampling rate."""
        given = np.asarray(samples)
        values = given.squeeze()
        # No audio has 64 bits. Such integers come from a list, whose scale is unknown.
        has_sample_type = values.dtype.kind == "f" or values.dtype in (np.int8, np.int16, np.int32)
        if values.ndim != 1 or not has_sample_type:
            raise InputError(
                f"audio must be a path, or one channel of float, int16 or int32 samples, but it is {given.dtype} of "
                f"shape {given.shape}. Average several channels, and pass the recordings of a batch one at a time."
            )
        if not isinstance(rate, int | np.integer) or rate < _MIN_RATE:
            raise InputError(f"An array needs its sampling_rate in hertz, such as 16000, but it is {rate!r}.")
        if len(values) > _MAX_SECONDS * rate:
            raise UnsupportedError(f"audio is longer than the limit of {_MAX_SECONDS} s. Split it.")
        if not np.isfinite(values).all():
            raise InputError("audio has samples that are not finite.")
        if values.dtype.kind == "i":
            values = values / -float(np.iinfo(values.dtype).min)
        return cls(values.astype(np.float32), int(rate))

    def samples(self, rate: int) -> Float[np.ndarray, " M"]:
        """Return the waveform at `rate`."""
        if self.rate == rate:
            return self.values
        return speech_library("soxr").resample(self.values, self.rate, rate)


class Recording(NamedTuple):
    """One row of a manifest. A bad row raises `InputError` only when it is used, so that it stops no other row.

    Attributes:
        folder: The manifest's folder, to which `audio_filepath` is relative.
    """

    row: Row
    folder: Path

    @classmethod
    def of_file(cls, path: str | os.PathLike) -> "Recording":
        """Make the recording of a whole file that no manifest lists."""
        return cls(Row("audio", {"audio_filepath": os.fspath(path)}), Path())

    @property
    def place(self) -> str:
        """The manifest and line of the row, for error messages."""
        return self.row.place

    @property
    def name(self) -> str:
        """The path of the audio file, as the manifest gives it."""
        name = self.row.columns.get("audio_filepath")
        if not name:
            raise InputError(f"{self.place}: the row has no audio_filepath.")
        return str(name)

    @property
    def text(self) -> str:
        """The transcript, as the manifest gives it."""
        text = self.row.columns.get("text")
        if type(text) not in (str, int, float):
            raise InputError(f"{self.place}: text must be the transcript, got {text!r:.80}.")
        return str(text)

    @property
    def offset(self) -> float:
        """The time in the file at which the recording starts, in seconds."""
        return self._read_seconds("offset") or 0.0

    def seconds(self) -> float:
        """Return the length of the recording, reading only the file's header."""
        with self._open() as (file, num_samples):
            return num_samples / file.samplerate

    def fingerprint(self) -> str:
        """Hash a few bytes from the middle of the file. Hashing a corpus in full would take as long as an epoch."""
        path = self._path()
        with path.open("rb") as file:
            file.seek(path.stat().st_size // 2)
            return hashlib.sha256(file.read(_FINGERPRINT_BYTES)).hexdigest()

    def samples(self, rate: int) -> Float[np.ndarray, " N"]:
        """Read the waveform, mixed down to one channel and resampled to `rate`."""
        with self._open() as (file, num_samples):
            blocks = []
            for start in range(0, num_samples, _BLOCK_SAMPLES):
                channels = file.read(min(_BLOCK_SAMPLES, num_samples - start), "float32", always_2d=True)
                blocks.append(channels.mean(axis=1))
            mono = np.concatenate(blocks)
            if len(mono) == 0 or not np.isfinite(mono).all():
                raise InputError(
                    f"{self.place}: {self.name} is corrupt: it has no samples, or some that are not finite."
                )
            return Waveform(mono, file.samplerate).samples(rate)

    def _path(self) -> Path:
        return self.folder / user_path(self.name)

    @contextlib.contextmanager
    def _open(self) -> Iterator[tuple[Any, int]]:
        """Open the file at the row's offset, and yield it with the number of samples to read from there."""
        soundfile = speech_library("soundfile")
        path = self._path()
        if not path.is_file():
            raise InputError(f"{self.place}: there is no file {path}.")
        if path.suffix.lower() == ".raw":
            raise UnsupportedError(f"{self.place}: {self.name} has no header to give its rate. Convert it to WAV.")
        try:
            with soundfile.SoundFile(path) as file:
                start, num_samples = self._span(file.frames, file.samplerate)
                if start:
                    file.seek(start)
                yield file, num_samples
        except soundfile.LibsndfileError as error:
            cause = error.error_string if path.stat().st_size else "the file is empty."
            raise InputError(f"{self.place}: {self.name} cannot be read as audio: {cause}") from None

    def _span(self, file_samples: int, rate: int) -> tuple[int, int]:
        """Return the first sample and the number of samples that the row's offset and duration select."""
        start = round(self.offset * rate)
        num_samples = file_samples - start
        duration = self._read_seconds("duration")
        if duration is not None:
            num_samples = min(num_samples, round(duration * rate))
        if num_samples <= 0:
            raise InputError(
                f"{self.place}: {self.name} is empty at this offset and duration; it lasts {file_samples / rate:g} s."
            )
        if num_samples > _MAX_SECONDS * rate:
            raise UnsupportedError(
                f"{self.place}: {self.name} is longer than the limit of {_MAX_SECONDS} s. "
                "Split it into several rows with offset and duration."
            )
        return start, num_samples

    def _read_seconds(self, column: str) -> float | None:
        """Read a column as a number of seconds, or return None if it is empty."""
        value = self.row.columns.get(column)
        if value is None or value == "":
            return None
        with contextlib.suppress(TypeError, ValueError):
            seconds = float(value)
            if 0 <= seconds < math.inf:
                return seconds
        raise InputError(f"{self.place}: {column} must be a number of seconds, at least 0; got {value!r:.80}.")
