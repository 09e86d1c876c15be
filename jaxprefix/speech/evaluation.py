"""Transcribe held-out recordings, and measure the word error rate."""

from collections.abc import Callable, Sequence

from jaxprefix.binding import Model
from jaxprefix.extras import speech_library
from jaxprefix.speech.audio import Recording
from jaxprefix.speech.normalizing import plain_words
from jaxprefix.speech.recognizer import Recognizer
from jaxprefix.speech.skipping import RowSkipper

__all__ = ["predict", "word_error_rate"]


def predict(
    recognizer: Recognizer,
    model: Model,
    recordings: Sequence[Recording],
    skipper: RowSkipper,
    progress: Callable[[int, int], None],
) -> list[dict[str, str]]:
    """Return the recognised `text` and the `reference` transcript of each recording that can be used."""

    def predict_one(index: int) -> dict[str, str]:
        progress(index, len(recordings))
        recording = recordings[index]
        scores = recognizer.scores(model, recognizer.inputs(recording))
        text = recognizer.transcribe(scores)
        return {"audio_filepath": recording.name, "text": text, "reference": recording.text}

    return skipper.map(predict_one, range(len(recordings)))


def word_error_rate(predictions: Sequence[dict[str, str]], turkish: bool) -> float:
    """Return the word error rate over all of `predictions`, ignoring case and punctuation."""
    references = [" ".join(plain_words(row["reference"], turkish)) for row in predictions]
    hypotheses = [" ".join(plain_words(row["text"], turkish)) for row in predictions]
    return speech_library("jiwer").wer(references, hypotheses)
