"""Decode with a language model that is too large for an exact search, through flashlight's lexicon decoder.

The decoder walks a prefix tree of the words' spellings. At the end of each word it asks the language model for that
word's probability, so backing off is exact and no graph of the model is built.
"""

import collections
import dataclasses
import functools
import importlib.util
import itertools
import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import Float

from jaxprefix.automata.arpa import END, START, BackoffModel, Words, longest_known_suffix
from jaxprefix.checkpoints import read_json, write_json
from jaxprefix.errors import UnsupportedError
from jaxprefix.extras import speech_library
from jaxprefix.speech.units import Units
from jaxprefix.speech.vocabulary import spellable_words, token_sequences

__all__ = ["BeamSearch", "Hypothesis", "has_beam_search"]

_MODEL_FILE = "grammar.arpa.txt"
_SETTINGS_FILE = "grammar.json"

# The decoder keeps the beam of every frame, so a longer recording is cut into pieces to bound the memory.
_MAX_PIECE_FRAMES = 2000
_PAUSE_FRAMES = 15
# The decoder subtracts scores from each other, so it needs a finite number in place of -inf.
_IMPOSSIBLE = -1e6
# The prefix tree drops any further words that have the same spelling.
_MAX_HOMOPHONES = 6


class Hypothesis(NamedTuple):
    """An entry of an n-best list.

    Attributes:
        text: The words, separated by spaces.
        score: The log-probability of the best path that says the text, plus `lm_weight` times the language model's
            log-probability, plus `word_bonus` for each word.

    Example:
        >>> _ = Path("words.txt").write_text("cab bab")
        >>> first, second = jp.speech.load("tones-model", words="words.txt").n_best("tones.wav", 2)
        >>> first.text, first.score > second.score
        ('cab bab', True)
    """

    text: str
    score: float


class _Lexicon(NamedTuple):
    """The decoder's prefix tree, whose labels index `words`. The label after the last word's is an HMM's silence.

    The tree reads the model's columns, then one column for the gaps between words, and then copies of some columns.

    Attributes:
        copied_columns: The column that each copy repeats.
    """

    tree: Any
    words: list[str]
    copied_columns: list[int]


@dataclasses.dataclass(frozen=True)
class BeamSearch:
    """A search for the words of `model` that keeps the `beam` best hypotheses in each frame."""

    units: Units
    model: BackoffModel
    beam: int
    lm_weight: float
    word_bonus: float

    @classmethod
    def load(cls, units: Units, folder: Path) -> Self | None:
        """Read the search that was saved with a model, or return None if there is none."""
        if not (folder / _SETTINGS_FILE).exists():
            return None
        return cls(units, BackoffModel.read(folder / _MODEL_FILE), **read_json(folder / _SETTINGS_FILE))

    @staticmethod
    def save(search: "BeamSearch | None", folder: Path) -> None:
        """Replace the search in a model's folder, or remove it if `search` is None."""
        (folder / _SETTINGS_FILE).unlink(missing_ok=True)
        (folder / _MODEL_FILE).unlink(missing_ok=True)
        if search is not None:
            search.model.write(folder / _MODEL_FILE)
            settings = {"beam": search.beam, "lm_weight": search.lm_weight, "word_bonus": search.word_bonus}
            write_json(settings, folder / _SETTINGS_FILE)

    def __post_init__(self) -> None:
        # A missing library or a model in another alphabet is reported now, and not at the first recording.
        _ = self._lexicon

    def transcribe(self, scores: Float[np.ndarray, "T V"]) -> str:
        """Return the words of the best hypothesis."""
        return self.n_best(scores, 1)[0].text

    def n_best(self, scores: Float[np.ndarray, "T V"], count: int) -> list[Hypothesis]:
        """Return at most `count` hypotheses with different words, the best first."""
        best = [Hypothesis("", 0.0)]
        for piece in self._pieces(scores):
            found = self._search(piece, merge_histories=True)
            # Merging the hypotheses that end alike makes the most of the beam, but it loses the runners-up.
            if count > 1:
                found += self._search(piece, merge_histories=False)
            joined = []
            for start, ending in itertools.product(best, _best_distinct(found, count)):
                joined.append(Hypothesis(f"{start.text} {ending.text}".strip(), start.score + ending.score))
            best = _best_distinct(joined, count)
        return [Hypothesis(text, round(score, 4)) for text, score in best]

    def _pieces(self, scores: Float[np.ndarray, "T V"]) -> Iterator[Float[np.ndarray, "_ V"]]:
        """Cut a long recording at its clearest pauses."""
        shortest = _MAX_PIECE_FRAMES // 2
        while len(scores) > _MAX_PIECE_FRAMES:
            silence = np.exp(self._silence(scores[shortest:_MAX_PIECE_FRAMES]))
            pauses = np.convolve(silence, np.ones(_PAUSE_FRAMES), mode="same")
            cut = shortest + int(pauses.argmax())
            yield scores[:cut]
            scores = scores[cut:]
        yield scores

    def _silence(self, scores: Float[np.ndarray, "T V"]) -> Float[np.ndarray, " T"]:
        units = self.units
        silent_tokens = [units.tokens[token] for token in (units.blank, units.delimiter) if token is not None]
        return scores[:, units.columns_of(silent_tokens)].max(axis=1)

    def _search(self, scores: Float[np.ndarray, "T V"], merge_histories: bool) -> list[Hypothesis]:
        flashlight = _flashlight()
        units = self.units
        emissions = self._emissions(scores)
        num_frames, num_columns = emissions.shape
        is_ctc = units.blank is not None
        options = flashlight.LexiconDecoderOptions(
            beam_size=self.beam,
            beam_size_token=num_columns,
            beam_threshold=-_IMPOSSIBLE / 2,
            lm_weight=1.0,
            word_score=0.0,
            unk_score=-math.inf,
            sil_score=0.0,
            log_add=False,
            criterion_type=flashlight.CriterionType.CTC if is_ctc else flashlight.CriterionType.ASG,
        )
        # ASG without transition scores is the HMM's topology: each column lasts one frame or more.
        transitions = [] if is_ctc else [0.0] * num_columns**2
        blank = -1 if units.blank is None else units.tokens[units.blank]
        language_model = _language_model(self, merge_histories)
        decoder = flashlight.LexiconDecoder(
            options, self._lexicon.tree, language_model, units.columns, blank, -1, transitions, False
        )

        words = self._lexicon.words
        found = []
        for result in decoder.decode(emissions.ctypes.data, num_frames, num_columns):
            text = " ".join(words[label] for label in result.words if 0 <= label < len(words))
            found.append(Hypothesis(text, result.score))
        return found or [Hypothesis("", _IMPOSSIBLE)]

    def _emissions(self, scores: Float[np.ndarray, "T V"]) -> Float[np.ndarray, "frames columns"]:
        """Lay out the scores in the columns that the prefix tree reads, as one block of float32."""
        units = self.units
        gap = np.full(len(scores), _IMPOSSIBLE) if units.blank is None else self._silence(scores)
        emissions = np.column_stack([scores[:, : units.columns], gap])
        if units.blank is not None:
            # A last word may need a gap to end it, so one frame of silence is added.
            last_frame = np.full(units.columns + 1, _IMPOSSIBLE)
            last_frame[[units.tokens[units.blank], units.columns]] = 0
            emissions = np.vstack([emissions, last_frame])
        emissions = np.hstack([emissions, emissions[:, self._lexicon.copied_columns]])
        # This also replaces NaN, which would break the decoder's sorting.
        return np.ascontiguousarray(np.fmax(emissions, _IMPOSSIBLE), np.float32)

    @functools.cached_property
    def _lexicon(self) -> _Lexicon:
        flashlight = _flashlight()
        units = self.units
        words = spellable_words(units, self.model)
        spellings = []
        for label, word in enumerate(words):
            # Until a word ends, a hypothesis is ranked by the likeliest unigram that it can still become.
            look_ahead = self._word_score((), word)
            for tokens in token_sequences(units, word, str(self.model.path)):
                spellings += [(path, label, look_ahead) for path in self._paths(tokens)]
        if units.blank is None:
            spellings += [(path, len(words), 0.0) for path in self._paths([units.delimiter_id])]

        # Words beyond the limit on homophones end in a copy of their last column, which gives them another node.
        copies: dict[tuple[int, int], int] = {}
        counts = collections.Counter[tuple[int, ...]]()
        for path, _, _ in spellings:
            copy = counts[tuple(path)] // _MAX_HOMOPHONES
            counts[tuple(path)] += 1
            if copy:
                path[-1] = copies.setdefault((path[-1], copy), units.columns + 1 + len(copies))

        tree = flashlight.Trie(units.columns + 1 + len(copies), units.columns)
        for spelling in spellings:
            tree.insert(*spelling)
        tree.smear(flashlight.SmearingMode.MAX)
        return _Lexicon(tree, words, [column for column, _ in copies])

    def _paths(self, tokens: list[int]) -> list[list[int]]:
        """Return the paths of the prefix tree that say `tokens`. The decoder gives a path's last column one frame."""
        columns = self.units.columns_of(tokens)
        if self.units.blank is None:
            return [columns, [*columns, columns[-1]]]
        with_gap = [*columns, self.units.columns]
        # The decoder would let a doubled token end a word without the blank in between, and read "to" as "too".
        ends_doubled = len(columns) > 1 and columns[-1] == columns[-2]
        return [with_gap] if ends_doubled else [with_gap, columns]

    @functools.cached_property
    def _histories(self) -> set[Words]:
        return self.model.histories()

    def _word_score(self, history: Words, word: str) -> float:
        weight = self.model.weight(history, word)
        if weight == -math.inf:
            return _IMPOSSIBLE
        return self.lm_weight * weight + (0.0 if word == END else self.word_bonus)


def _language_model(search: BeamSearch, merge_histories: bool) -> Any:
    """Wrap the search's model for the decoder, which merges hypotheses only if they have the very same state object."""
    flashlight = _flashlight()
    words = search._lexicon.words
    history_of: dict[Any, Words] = {}
    state_of: dict[Words, Any] = {}

    def state_after(context: Words) -> Any:
        history = longest_known_suffix(context, search._histories)
        if not merge_histories or history not in state_of:
            state_of[history] = flashlight.LMState()
            history_of[state_of[history]] = history
        return state_of[history]

    @functools.cache
    def score(state: Any, label: int) -> tuple[Any, float]:
        is_silence = label == len(words)
        if is_silence:
            return state, 0.0
        history = history_of[state]
        return state_after((*history, words[label])), search._word_score(history, words[label])

    def start(_: bool) -> Any:
        return state_after((START,))

    def finish(state: Any) -> tuple[Any, float]:
        return state, search._word_score(history_of[state], END)

    return _language_model_class()(start, score, finish)


def _best_distinct(hypotheses: list[Hypothesis], count: int) -> list[Hypothesis]:
    """Return the `count` best texts with their best scores, the best first."""
    best: dict[str, Hypothesis] = {}
    for hypothesis in sorted(hypotheses, key=lambda hypothesis: (-hypothesis.score, hypothesis.text)):
        best.setdefault(hypothesis.text, hypothesis)
    return list(best.values())[:count]


@functools.cache
def _language_model_class() -> Any:
    """Subclass the decoder's language model, which cannot be done before the optional library is imported."""

    class Callbacks(_flashlight().LM):  # type: ignore[misc]
        def __init__(self, start: Any, score: Any, finish: Any) -> None:
            super().__init__()
            self.start = start
            self.score = score
            self.finish = finish

    return Callbacks


def has_beam_search() -> bool:
    """Return whether the decoder's library is installed. The `speech` extra leaves it out from Python 3.13 on."""
    return importlib.util.find_spec("flashlight") is not None


def _flashlight() -> Any:
    if sys.version_info >= (3, 13) and not has_beam_search():
        raise UnsupportedError(
            "A large ARPA model, a beam and an n-best list need the package flashlight-text, which has no wheels for "
            "Python 3.13 or later. Install jaxprefix with its speech extra under Python 3.11 or 3.12."
        )
    return speech_library("flashlight.lib.text.decoder")
