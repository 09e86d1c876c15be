"""Write an alignment as CTM, as a Praat TextGrid or as a plot."""

import collections
import os
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxprefix.extras import speech_library
from jaxprefix.speech.alignment import Word
from jaxprefix.speech.audio import Recording
from jaxprefix.speech.recognizer import Recognizer
from jaxprefix.speech.units import Units
from jaxprefix.text import printable

__all__ = ["ctm", "ctm_names", "plot", "write_textgrid"]

_PLOTTED_SECONDS = 30


def ctm_names(paths: Sequence[str]) -> dict[str, str]:
    """Name the recording of each audio file: by the file's stem, or by its whole path where two files share a stem."""

    def without_spaces(name: str) -> str:
        return "_".join(name.split())  # Spaces separate CTM's fields.

    files = {path: os.path.normpath(path) for path in paths}
    stems = {file: without_spaces(PurePath(file).stem) for file in files.values()}
    stem_counts = collections.Counter(stems.values())
    names: dict[str, str] = {}
    taken = set(stems.values())
    for file, stem in stems.items():
        name = stem
        if stem_counts[stem] > 1:
            name = without_spaces(file)
            while name in taken:
                name += "_"
            taken.add(name)
        names[file] = name
    return {path: names[file] for path, file in files.items()}


def ctm(name: str, words: list[Word]) -> str:
    """Format one line for each word: the recording's name, the channel, start, duration, word and confidence."""
    lines = [f"{name} 1 {word.start:.3f} {word.duration:.3f} {word.word} {word.confidence:.3f}\n" for word in words]
    return printable("".join(lines))


def write_textgrid(words: list[Word], end: float, path: str) -> None:
    """Write a TextGrid with one tier, `words`. Praat has no intervals of length 0, so bare punctuation is left out."""
    textgrid = speech_library("praatio.textgrid")
    intervals = [(word.start, round(word.start + word.duration, 3), word.word) for word in words if word.duration]
    grid = textgrid.Textgrid()
    grid.addTier(textgrid.IntervalTier("words", intervals, 0, end))
    grid.save(path, format="long_textgrid", includeBlankSpaces=True)


def plot(
    recognizer: Recognizer, recording: Recording, scores: Float[np.ndarray, "T V"], words: list[Word], path: str
) -> None:
    """Draw the first 30 seconds: the words over the waveform, and each token's probability below them."""
    arch = recognizer.module.arch
    scores = scores[: round(_PLOTTED_SECONDS / arch.frame_seconds)]
    seconds = len(scores) * arch.frame_seconds
    start = recording.offset
    end = start + seconds
    samples = recording.samples(arch.sampling_rate)[: round(seconds * arch.sampling_rate)]
    times = start + np.arange(len(samples)) / arch.sampling_rate

    figure = speech_library("matplotlib.figure").Figure(figsize=(max(8, 2 * seconds), 7), layout="constrained")
    top, bottom = figure.subplots(2, sharex=True, height_ratios=[1, 2.5])
    _draw_waveform(top, times, samples, [word for word in words if word.start < end])
    _draw_probabilities(bottom, recognizer.units, scores, start, end)
    figure.savefig(path)


def _draw_waveform(
    axes: Any, times: Float[np.ndarray, " N"], samples: Float[np.ndarray, " N"], words: list[Word]
) -> None:
    axes.plot(times, samples, linewidth=0.4, color="0.35")
    axes.set_yticks([])
    # Under this transform, x is a time and y is a share of the axes' height.
    transform = axes.get_xaxis_transform()
    for word in words:
        axes.axvspan(word.start, word.start + word.duration, alpha=0.25, linewidth=0)
        axes.text(word.start, 1.02, printable(word.word), transform=transform, rotation=40, parse_math=False)


def _draw_probabilities(axes: Any, units: Units, scores: Float[np.ndarray, "T V"], start: float, end: float) -> None:
    by_column = np.exp(scores[:, : units.columns])
    by_token = by_column.reshape(len(scores), -1, units.states_per_token).sum(axis=2)
    extent = (start, end, by_token.shape[1] - 0.5, -0.5)
    axes.imshow(by_token.T, aspect="auto", interpolation="nearest", extent=extent, cmap="Blues", vmin=0, vmax=1)
    names = [printable(token) for token in units.tokens]
    axes.set_yticks(list(units.tokens.values()), names, fontsize=7, parse_math=False)
    axes.set_xlabel("seconds")
