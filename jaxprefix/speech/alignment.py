"""Find the time of each word of a transcript that may leave out some speech, or hold words that cannot be spelled.

The search reads three columns besides the model's own, which are computed from them:

- a *pause* reads the likeliest silent column;
- a *skip* also reads the likeliest column of speech, at a cost, and so passes over speech that the transcript lacks;
- a *wildcard* reads any column too, and stands for a word that the model cannot spell.
"""

import dataclasses
import itertools
import logging
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxprefix import automata
from jaxprefix.errors import InputError
from jaxprefix.speech.grammars import best_path
from jaxprefix.speech.normalizing import is_silent, without_outer_punctuation
from jaxprefix.speech.units import Units

__all__ = ["Transcript", "Word"]

logger = logging.getLogger(__name__)

# The added columns follow the model's own in this order.
_PAUSE, _SKIP, _WILDCARD = range(3)

# All costs are in nats. A skip's fixed cost keeps a short word from matching the same word inside the skipped speech,
# which would take two skips in place of one. It is lower where the transcript begins, ends or has a full stop.
_SKIP_COST = 16.0
_SKIP_COST_BETWEEN_SENTENCES = 8.0
# The other costs are for each frame. A wildcard reads speech for less than a skip does, so it takes a whole word. It
# pays for delimiters and long pauses, so it takes the few words of a numeral, but leaves other sentences to a skip.
_SKIPPED_SPEECH_COST = 1.0
_WILDCARD_SPEECH_COST = 0.9
_WILDCARD_DELIMITER_COST = 0.75
_WILDCARD_LONG_PAUSE_COST = 2.0
_LONG_PAUSE_FRAMES = 12

_SENTENCE_ENDS = ".!?\N{HORIZONTAL ELLIPSIS}\N{IDEOGRAPHIC FULL STOP}\N{DEVANAGARI DANDA}"

_Span = tuple[int, int]  # A first frame, and the frame after the last.


class Word(NamedTuple):
    """An aligned word.

    Attributes:
        word: The word as the transcript has it, with its case and punctuation.
        start, duration: The word's place in the audio, in seconds.
        confidence: How well the speech at this place matches the word, from 0 to 1. It is 0 for a wildcard.
        wildcard: Whether the model cannot spell the word, so that it was placed only by its neighbours.

    Example:
        >>> word = jp.speech.load("tones-model").align("tones.wav", "Cab, bab")[0]
        >>> word.word, word.start, word.duration, word.confidence > 0.9
        ('Cab,', 0.08, 0.3, True)
    """

    word: str
    start: float
    duration: float
    confidence: float
    wildcard: bool


class _Part(NamedTuple):
    """A normalised word. A written word has any number of parts: two for "ill-bred", and none for "-".

    Attributes:
        written: The index of the written word.
        spellings: The token ids of each pronunciation. A wildcard has none.
    """

    written: int
    spellings: list[list[int]]


@dataclasses.dataclass(frozen=True)
class Transcript:
    """The words of a transcript as they are written, and as `units` spell them. `place` begins any error message."""

    units: Units
    written: list[str]
    parts: list[_Part]
    place: str

    @classmethod
    def spell(cls, units: Units, text: str, place: str, wildcards: bool) -> "Transcript":
        """Spell `text`. A word that cannot be spelled is a wildcard, or without `wildcards` an `InputError`."""
        written = text.split()
        parts = []
        for index, word in enumerate(written):
            for part in _spoken_parts(units, word):
                try:
                    spellings = units.spellings(part, place)
                except InputError:
                    if not wildcards:
                        raise
                    spellings = []
                parts.append(_Part(index, spellings))
        num_wildcards = sum(not part.spellings for part in parts)
        if 2 * num_wildcards > len(parts):
            logger.warning(
                "%s: the model cannot spell %d of the %d words, so their times are only guesses.",
                place,
                num_wildcards,
                len(parts),
            )
        return cls(units, written, parts, place)

    def check_fits(self, num_frames: int) -> None:
        """Raise `InputError` if the words need more than `num_frames` frames, without searching."""
        needed = sum(min(map(self.units.frames_to_say, part.spellings), default=1) for part in self.parts)
        if self.units.spells:
            needed += len(self.parts) - 1
        if needed > num_frames:
            raise InputError(f"{self.place}: the transcript needs {needed} frames, and the recording has {num_frames}.")

    def align(self, scores: Float[np.ndarray, "T V"], offset: float, frame_seconds: float, skip: bool) -> list[Word]:
        """Time each written word, counting from `offset`. A word that is only punctuation has the duration 0."""
        self.check_fits(len(scores))
        frames = _Frames.of(self.units, scores)
        graph, written_of_state = self._graph(skip)
        path = best_path(automata.stack([graph]), frames.scores)
        if (path.labels < 0).any():
            raise InputError(f"{self.place}: the transcript is too long for the recording's {len(scores)} frames.")

        def time_of(frame: int) -> float:
            return round(offset + frame * frame_seconds, 3)

        written_of_frame = written_of_state[path.states]
        spans = _spans(written_of_frame, len(self.written))
        # Skipped speech is scored as the pause that the transcript has there.
        columns = np.where(written_of_frame < 0, self.units.columns + _PAUSE, path.labels)
        reaches = _reaches(spans, len(scores))
        wildcards = {part.written for part in self.parts if not part.spellings}
        words = []
        for index, (start, stop) in enumerate(spans):
            confidence = 1.0
            if index in wildcards:
                start, stop = frames.speech_within(start, stop)
                confidence = 0.0
            elif stop > start:
                confidence = frames.confidence(columns, (start, stop), reaches[index])
            duration = round(time_of(stop) - time_of(start), 3)
            words.append(Word(self.written[index], time_of(start), duration, round(confidence, 3), index in wildcards))
        return words

    def _graph(self, skip: bool) -> tuple[automata.Automaton, Int[np.ndarray, " states"]]:
        """Build the graph over frames, and return it with each state's written word, or -1 between the words."""
        builder = _GraphBuilder(self.units, skip)
        # A path starts in the first pause without reading a frame there, so that pause is optional.
        sources = builder.add_gap([], _SKIP_COST_BETWEEN_SENTENCES)
        word_ends: list[int] = []
        for number, part in enumerate(self.parts, start=1):
            word_ends = builder.add_word(part, sources)
            is_last = number == len(self.parts)
            ends_sentence = is_last or _ends_sentence(self.written[part.written])
            sources = builder.add_gap(word_ends, _SKIP_COST_BETWEEN_SENTENCES if ends_sentence else _SKIP_COST)
            # Letters need a gap between two words, but one word's phones may run into the next word's.
            if not self.units.spells:
                sources += word_ends
        final = dict.fromkeys([*word_ends, *sources], 0.0)
        return automata.Automaton.from_arcs(builder.arcs, {0: 0.0}, final), np.array(builder.owners)


class _GraphBuilder:
    """Adds states that each read one column, for one frame or more.

    Under CTC on letters no arc moves more than two states forward, so the search takes its fastest layout. Only the
    arcs into a skip have a weight, since an HMM's transitions would add the same amount to every path.
    """

    def __init__(self, units: Units, skip: bool) -> None:
        self.arcs: list[tuple] = []
        self.owners: list[int] = []
        self._columns: list[int] = []
        self._units = units
        self._skip = skip

    def add_gap(self, word_ends: list[int], skip_cost: float) -> list[int]:
        """Add a pause and a skip, and return the states from which the next word can be entered."""
        pause = self._add_state(self._units.columns + _PAUSE, -1, word_ends)
        if not self._skip:
            return [pause]
        skip = self._add_state(self._units.columns + _SKIP, -1, [*word_ends, pause], -skip_cost)
        return [pause, skip]

    def add_word(self, part: _Part, sources: list[int]) -> list[int]:
        """Add a wildcard, or a chain of states for each spelling, and return the last state of each."""
        if not part.spellings:
            return [self._add_state(self._units.columns + _WILDCARD, part.written, sources)]
        return [self._add_spelling(tokens, part.written, sources) for tokens in part.spellings]

    def _add_spelling(self, tokens: list[int], owner: int, sources: list[int]) -> int:
        units = self._units
        first_column, *later_columns = units.columns_of(tokens)
        state = self._add_token(first_column, owner, sources)
        for column in later_columns:
            sources = [state]
            if units.blank is not None:
                sources.append(self._add_state(units.tokens[units.blank], owner, [state]))
            state = self._add_token(column, owner, sources)
        return state

    def _add_token(self, column: int, owner: int, sources: list[int]) -> int:
        if self._units.blank is not None:
            # Under CTC, two equal tokens would merge without a blank between them.
            sources = [source for source in sources if self._columns[source] != column]
        return self._add_state(column, owner, sources)

    def _add_state(self, column: int, owner: int, sources: list[int], weight: float = 0.0) -> int:
        state = len(self._columns)
        self._columns.append(column)
        self.owners.append(owner)
        self.arcs += [(source, state, column, weight) for source in sources]
        self.arcs.append((state, state, column))
        return state


class _Frames(NamedTuple):
    """What the model heard in each frame.

    Attributes:
        scores: The model's log-probabilities, followed by the columns of a pause, a skip and a wildcard.
        is_speech: Whether the likeliest column is a letter or a phone.
        is_delimiter: Whether the likeliest column is the delimiter's.
    """

    scores: Float[np.ndarray, "T columns"]
    is_speech: Bool[np.ndarray, " T"]
    is_delimiter: Bool[np.ndarray, " T"]
    units: Units

    @classmethod
    def of(cls, units: Units, scores: Float[np.ndarray, "T V"]) -> "_Frames":
        def likeliest(tokens: set[str]) -> Float[np.ndarray, " T"]:
            columns = units.columns_of([units.tokens[token] for token in tokens])
            return scores[:, columns].max(axis=1, initial=-np.inf)

        silent_tokens = {units.blank} if units.blank else set()
        if units.spells:
            silent_tokens.update(token for token in units.tokens if len(token) == 1 and is_silent(token))
        silent_tokens.discard(units.delimiter)
        silence = likeliest(silent_tokens)
        delimiter = likeliest({units.delimiter} & set(units.tokens))
        speech = likeliest(set(units.tokens) - silent_tokens - {units.delimiter})

        pause = np.maximum(silence, delimiter)
        skip = np.maximum(pause, speech - _SKIPPED_SPEECH_COST)
        is_speech = speech > pause
        is_delimiter = ~is_speech & (delimiter > silence)
        wildcard = np.maximum(pause, speech - _WILDCARD_SPEECH_COST)
        wildcard[is_delimiter] -= _WILDCARD_DELIMITER_COST
        wildcard[_in_long_pause(is_speech)] -= _WILDCARD_LONG_PAUSE_COST
        extended = np.column_stack([scores[:, : units.columns], pause, skip, wildcard])
        return cls(extended, is_speech, is_delimiter, units)

    def speech_within(self, start: int, stop: int) -> _Span:
        """Narrow a span to its first and last frame of speech, or to one frame if it has none."""
        speech = start + np.flatnonzero(self.is_speech[start:stop])
        if not len(speech):
            return start, start + 1
        return int(speech[0]), int(speech[-1]) + 1

    def confidence(self, columns: Int[np.ndarray, " T"], span: _Span, reach: _Span) -> float:
        """Return the geometric mean of the probabilities of `columns` in a word's span, without its agreed blanks.

        A model that spells marks the ends of words. The letters that it heard between those marks count too, as far as
        `reach`, so that "he" is not certain inside "other".
        """
        start, stop = span
        own_frames = np.arange(start, stop)
        is_token = columns[own_frames] != self.units.tokens.get(self.units.blank or "")
        is_token &= columns[own_frames] < self.units.columns
        is_heard = self.is_speech[own_frames] | self.is_delimiter[own_frames]
        frames = own_frames[is_token | is_heard].tolist()
        if self.units.spells:
            earliest, latest = reach
            for outwards in (range(start - 1, earliest - 1, -1), range(stop, latest)):
                same_word = itertools.takewhile(lambda frame: not self.is_delimiter[frame], outwards)
                frames += [frame for frame in same_word if self.is_speech[frame]]
        return float(np.exp(self.scores[frames, columns[frames]].mean()))


def _in_long_pause(is_speech: Bool[np.ndarray, " T"]) -> Bool[np.ndarray, " T"]:
    """Mark each frame that ends a run of `_LONG_PAUSE_FRAMES` frames without speech."""
    frames = np.arange(len(is_speech))
    last_speech = np.maximum.accumulate(np.where(is_speech, frames, -1))
    return frames - last_speech >= _LONG_PAUSE_FRAMES


def _spoken_parts(units: Units, word: str) -> list[str]:
    """Normalise a written word. Its outer punctuation takes no time, even if the model has tokens for it."""
    parts = units.words(word)
    if units.lexicon is None:
        parts = [without_outer_punctuation(part) for part in parts]
    return [part for part in parts if part]


def _ends_sentence(word: str) -> bool:
    closing_punctuation = itertools.takewhile(is_silent, reversed(word))
    return any(mark in _SENTENCE_ENDS for mark in closing_punctuation)


def _spans(owners: Int[np.ndarray, " T"], count: int) -> list[_Span]:
    """Return the first frame of each of `count` owners and the frame after its last. `owners` ascend, or are -1.

    An owner without a frame gets an empty span at the end of the span before it.
    """
    frames = np.flatnonzero(owners >= 0)
    boundaries = np.searchsorted(owners[frames], np.arange(count + 1))
    spans = []
    stop = 0
    for first, after_last in itertools.pairwise(boundaries):
        start = stop
        if after_last > first:
            start = int(frames[first])
            stop = int(frames[after_last - 1]) + 1
        spans.append((start, stop))
    return spans


def _reaches(spans: list[_Span], num_frames: int) -> dict[int, _Span]:
    """Widen each span that is not empty to take in its two neighbours, or else the end of the recording."""
    indices = [index for index, (start, stop) in enumerate(spans) if stop > start]
    starts = [0, *(spans[index][0] for index in indices)]
    stops = [*(spans[index][1] for index in indices), num_frames]
    return {index: (starts[rank], stops[rank + 1]) for rank, index in enumerate(indices)}
