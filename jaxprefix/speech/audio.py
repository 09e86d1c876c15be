"""Read a manifest's recordings, and turn them into a model's inputs."""

import contextlib
import hashlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxprefix.data.columns import Row
from jaxprefix.data.files import read_rows
from jaxprefix.errors import InputError, UnsupportedError
from jaxprefix.extras import speech_library
from jaxprefix.models.acoustic.model import Acoustics
from jaxprefix.text import user_path

__all__ = ["Recording", "model_inputs", "read_manifest"]

_MAX_SECONDS = 7200
_SAMPLE_BYTES = 4096
_BLOCK = 2**20  # Samples read at a time, so that many channels take no more memory than one.


def read_manifest(path: str | Path) -> list["Recording"]:
    """Read rows of `audio_filepath`, relative to the manifest, and optionally `text`, `offset` and `duration`."""
    rows = read_rows(path, [], ["audio_filepath", "text", "offset", "duration"])
    if not any("audio_filepath" in row.columns for row in rows):
        raise InputError(f"{rows[0].place}: there is no column 'audio_filepath' among {list(rows[0].columns)}.")
    return [Recording(row, user_path(path).parent) for row in rows]


class Recording(NamedTuple):
    """A manifest's row. Its faults are raised when it is used, so that they stop no other row."""

    row: Row
    folder: Path

    @property
    def place(self) -> str:
        return self.row.place

    @property
    def name(self) -> str:
        if not (name := self.row.columns.get("audio_filepath")):
            raise InputError(f"{self.place}: the row has no audio_filepath.")
        return str(name)

    @property
    def text(self) -> str:
        if type(text := self.row.columns.get("text")) not in (str, int, float):
            raise InputError(f"{self.place}: text must be the transcript, got {text!r:.80}.")
        return str(text)

    @property
    def offset(self) -> float:
        return self._seconds("offset") or 0.0

    def seconds(self) -> float:
        """The length, from the file's header."""
        with self._open() as (file, count):
            return count / file.samplerate

    def sample_of_bytes(self) -> str:
        """The SHA-256 of a part from the middle of the file. To hash a whole corpus would take as long as an epoch."""
        path = self.folder / user_path(self.name)
        with path.open("rb") as file:
            file.seek(path.stat().st_size // 2)
            return hashlib.sha256(file.read(_SAMPLE_BYTES)).hexdigest()

    def samples(self, rate: int) -> Float[np.ndarray, " N"]:
        """The sound, mixed down to one channel and resampled to `rate`."""
        with self._open() as (file, count):
            sizes = [min(_BLOCK, count - start) for start in range(0, count, _BLOCK)]
            mono = np.concatenate([file.read(size, "float32", always_2d=True).mean(axis=1) for size in sizes])
            if not len(mono) or not np.isfinite(mono).all():
                raise InputError(
                    f"{self.place}: {self.name} is corrupt: it has no samples, or some that are not finite."
                )
            return mono if file.samplerate == rate else speech_library("soxr").resample(mono, file.samplerate, rate)

    @contextlib.contextmanager
    def _open(self) -> Iterator[tuple[Any, int]]:
        """The file at the row's offset, and how many samples the row has from there."""
        soundfile, path = speech_library("soundfile"), self.folder / user_path(self.name)
        if not path.is_file():
            raise InputError(f"{self.place}: there is no file {path}.")
        if path.suffix.lower() == ".raw":
            raise UnsupportedError(f"{self.place}: {self.name} has no header to give its rate. Convert it to WAV.")
        try:
            with soundfile.SoundFile(path) as file:
                start, duration = round(self.offset * file.samplerate), self._seconds("duration")
                count = min(file.frames - start, file.frames if duration is None else round(duration * file.samplerate))
                if count <= 0:
                    lasts = f"it lasts {file.frames / file.samplerate:g} s"
                    raise InputError(f"{self.place}: {self.name} is empty at this offset and duration; {lasts}.")
                if count > _MAX_SECONDS * file.samplerate:
                    raise UnsupportedError(f"{self.place}: {self.name} is longer than the limit of {_MAX_SECONDS} s.")
                if start:
                    file.seek(start)
                yield file, count
        except soundfile.LibsndfileError as error:
            cause = error.error_string if path.stat().st_size else "the file is empty."
            raise InputError(f"{self.place}: {self.name} cannot be read as audio: {cause}") from None

    def _seconds(self, column: str) -> float | None:
        if (value := self.row.columns.get(column)) in (None, ""):
            return None
        with contextlib.suppress(TypeError, ValueError):
            if 0 <= float(value) < math.inf:
                return float(value)
        raise InputError(f"{self.place}: {column} must be a number of seconds, at least 0; got {value!r:.80}.")


def model_inputs(samples: Float[np.ndarray, " N"], arch: Acoustics, normalize: bool) -> Float[np.ndarray, "_ *bins"]:
    """The waveform or Kaldi's log filter banks, brought to mean 0 and variance 1 over the whole recording if asked."""
    inputs = _filter_banks(samples, arch.sampling_rate, arch.num_mel_bins) if arch.num_mel_bins else samples
    return (inputs - inputs.mean()) / np.sqrt(inputs.var() + 1e-7) if normalize and inputs.size else inputs


def _filter_banks(samples: Float[np.ndarray, " N"], rate: int, bins: int) -> Float[np.ndarray, "T bins"]:
    kaldi = speech_library("kaldi_native_fbank")
    options = kaldi.FbankOptions()
    options.frame_opts.samp_freq = rate
    options.frame_opts.dither = 0
    options.frame_opts.snip_edges = False
    options.mel_opts.num_bins = bins
    banks = kaldi.OnlineFbank(options)
    for start in range(0, len(samples), _BLOCK):
        banks.accept_waveform(rate, (samples[start : start + _BLOCK] * 2**15).tolist())
    banks.input_finished()
    frames = np.array([banks.get_frame(n) for n in range(banks.num_frames_ready)], np.float32).reshape(-1, bins)
    return frames.clip(0)  # Below the noise of 16-bit sound, all is silence.
