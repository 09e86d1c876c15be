"""Write an alignment as CTM, as a Praat TextGrid or as a picture."""

import numpy as np
from jaxtyping import Float

from jaxprefix.extras import speech_library
from jaxprefix.speech.audio import Recording
from jaxprefix.speech.recognizer import Recognizer, Word
from jaxprefix.text import printable

__all__ = ["ctm", "plot", "write_textgrid"]

_PLOTTED_SECONDS = 30


def ctm(name: str, words: list[Word]) -> str:
    """Lines of recording, channel, start, duration, word and confidence."""
    name = "_".join(name.split())
    return printable("".join(f"{name} 1 {w.start:.3f} {w.duration:.3f} {w.word} {w.confidence:.3f}\n" for w in words))


def write_textgrid(words: list[Word], end: float, path: str) -> None:
    """One tier, `words`. Praat has no intervals of length 0, so bare punctuation is left out."""
    textgrid = speech_library("praatio.textgrid")
    intervals = [(word.start, round(word.start + word.duration, 3), word.word) for word in words if word.duration]
    grid = textgrid.Textgrid()
    grid.addTier(textgrid.IntervalTier("words", intervals, 0, end))
    grid.save(path, format="long_textgrid", includeBlankSpaces=True)


def plot(
    recognizer: Recognizer, recording: Recording, scores: Float[np.ndarray, "T V"], words: list[Word], path: str
) -> None:
    """Draw the first 30 seconds: the words over the waveform, and below them each token's probability."""
    arch, units = recognizer.module.arch, recognizer.units
    scores = scores[: round(_PLOTTED_SECONDS / arch.frame_seconds), : units.columns]
    seconds, start = len(scores) * arch.frame_seconds, recording.offset
    samples = recording.samples(arch.sampling_rate)[: round(seconds * arch.sampling_rate)]
    figure = speech_library("matplotlib.figure").Figure(figsize=(max(8, 2 * seconds), 7), layout="constrained")
    wave, heat = figure.subplots(2, sharex=True, height_ratios=[1, 2.5])

    wave.plot(start + np.arange(len(samples)) / arch.sampling_rate, samples, linewidth=0.4, color="0.35")
    wave.set_yticks([])
    for word in (word for word in words if word.start < start + seconds):
        wave.axvspan(word.start, word.start + word.duration, alpha=0.25, linewidth=0)
        place = {"transform": wave.get_xaxis_transform(), "rotation": 40, "parse_math": False}
        wave.text(word.start, 1.02, printable(word.word), **place)

    by_token = np.exp(scores).reshape(len(scores), -1, units.states_per_token).sum(axis=2)
    extent = start, start + seconds, by_token.shape[1] - 0.5, -0.5
    heat.imshow(by_token.T, aspect="auto", interpolation="nearest", extent=extent, cmap="Blues", vmin=0, vmax=1)
    heat.set_yticks(list(units.tokens.values()), list(map(printable, units.tokens)), fontsize=7, parse_math=False)
    heat.set_xlabel("seconds")
    figure.savefig(path)
