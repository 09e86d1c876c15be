"""An acoustic model with its tokens and its grammar, for arrays and files."""

import dataclasses
import functools
import os
from collections.abc import Callable
from pathlib import Path

import numpy as np
from jaxtyping import ArrayLike, Float

from jaxprefix.binding import Model
from jaxprefix.checkpoints import load_pretrained
from jaxprefix.errors import InputError
from jaxprefix.speech.alignment import Transcript, Word
from jaxprefix.speech.audio import Recording, Waveform
from jaxprefix.speech.beam_search import BeamSearch, Hypothesis
from jaxprefix.speech.building import recognizer_for_decoding
from jaxprefix.speech.recognizer import Recognizer

__all__ = ["SpeechModel", "load"]

Audio = str | os.PathLike | ArrayLike


def load(
    source: str | Path,
    *,
    lexicon: str | Path | None = None,
    words: str | Path | None = None,
    arpa: str | Path | None = None,
    graph: str | Path | None = None,
    lm_weight: float | None = None,
    word_bonus: float | None = None,
    beam: int | None = None,
    best_path: bool = False,
) -> "SpeechModel":
    """Load a wav2vec2 or HuBERT model with a CTC head, or a speech run. The options are `jaxprefix transcribe`'s.

    Without options, a run decodes as its evaluation did, and any other model takes the likeliest letter of each frame.

    Args:
        source: A hub id, a Hugging Face folder or a run folder.
        lexicon: A file with the pronunciations of words. Without one, words are spelled in the model's letters.
        words: A file with the only words that may be recognised, or the symbol table of `graph`.
        arpa: An ARPA language model over words.
        graph: An OpenFst text graph from the model's columns to words.
        lm_weight: The weight of the language model's log-probabilities, which is 1 by default.
        word_bonus: A score that is added for each word, which is 0 by default.
        beam: The number of hypotheses that a beam search keeps, or 0 for the exact search. By default, only a large
            ARPA model is searched with a beam.
        best_path: Take the likeliest letter of each frame, even if the run has a grammar.

    Example:
        >>> _ = Path("words.txt").write_text("cab bab")
        >>> jp.speech.load("tones-model", words="words.txt").transcribe("tones.wav")
        'cab bab'
    """
    options = {
        "words": words,
        "arpa": arpa,
        "graph": graph,
        "lm_weight": lm_weight,
        "word_bonus": word_bonus,
        "beam": beam,
    }
    build = functools.partial(recognizer_for_decoding, source, lexicon, best_path, options)
    recognizer = build(needs_beam=False)
    return SpeechModel(load_pretrained(source), recognizer, build)


@dataclasses.dataclass(frozen=True, repr=False)
class SpeechModel:
    """What `speech.load` returns.

    The `audio` of each method is the path of a file, or an array of one channel's samples with their `sampling_rate`.
    Floats lie between -1 and 1, and signed integers use their type's whole range. Any rate is resampled.

    Attributes:
        model: The acoustic model's weights.

    Example:
        >>> speech = jp.speech.load("tones-model")
        >>> speech.transcribe("tones.wav")
        'cab bab'
        >>> [(word.word, word.wildcard) for word in speech.align("tones.wav", "Cab 2!")]
        [('Cab', False), ('2!', True)]
        >>> speech.scores(np.zeros(8000), sampling_rate=8000).shape, speech.frame_seconds, speech.tokens
        ((50, 5), 0.02, {'<pad>': 0, '|': 1, 'a': 2, 'b': 3, 'c': 4})
    """

    model: Model
    _recognizer: Recognizer
    _build_recognizer: Callable[..., Recognizer]

    @property
    def tokens(self) -> dict[str, int]:
        """The id of each token. Under CTC, that id is the token's column in `scores`."""
        return dict(self._recognizer.units.tokens)

    @property
    def frame_seconds(self) -> float:
        """The time from one frame of `scores` to the next."""
        return self._recognizer.module.arch.frame_seconds

    def scores(self, audio: Audio, *, sampling_rate: int | None = None) -> Float[np.ndarray, "frames columns"]:
        """Return the log-probability of each of the model's columns in each frame."""
        return self._recognizer.scores(self.model, self._inputs(audio, sampling_rate))

    def transcribe(self, audio: Audio, *, sampling_rate: int | None = None) -> str:
        """Return the words that are said."""
        return self._recognizer.transcribe(self.scores(audio, sampling_rate=sampling_rate))

    def n_best(self, audio: Audio, count: int, *, sampling_rate: int | None = None) -> list[Hypothesis]:
        """Return up to `count` different transcripts, the best first. This needs `words`, `arpa` or `lexicon`."""
        if count < 1:
            raise InputError(f"count must be at least 1, but it is {count}.")
        return self._beam_search.n_best(self.scores(audio, sampling_rate=sampling_rate), count)

    def align(
        self, audio: Audio, text: str, *, sampling_rate: int | None = None, wildcards: bool = True, skip: bool = True
    ) -> list[Word]:
        """Return the time and the confidence of each word of `text`.

        With `wildcards`, a word that the model cannot spell is timed and flagged, and not refused. With `skip`, speech
        that `text` lacks is passed over.
        """
        if not isinstance(text, str):
            raise InputError(f"text must be the transcript as one string, but it is {text!r:.80}.")
        transcript = Transcript.spell(self._recognizer.units, text, "text", wildcards)
        return transcript.align(self.scores(audio, sampling_rate=sampling_rate), 0.0, self.frame_seconds, skip)

    @functools.cached_property
    def _beam_search(self) -> BeamSearch:
        search = self._recognizer.grammar
        if not isinstance(search, BeamSearch):
            search = self._build_recognizer(needs_beam=True).grammar
        assert isinstance(search, BeamSearch)
        return search

    def _inputs(self, audio: Audio, sampling_rate: int | None) -> Float[np.ndarray, "N *bins"]:
        if not isinstance(audio, str | os.PathLike):
            return self._recognizer.inputs(Waveform.of(audio, sampling_rate))
        if sampling_rate is not None:
            raise InputError("sampling_rate is only for an array. A file's header gives its rate.")
        return self._recognizer.inputs(Recording.of_file(audio))
