"""Turn words into a model's outputs: normalise them, spell them in letters or phones, and spread them over frames.

A *token* is a letter, a phone, the word delimiter or CTC's blank. A *column* is one of the model's outputs at a frame.
Under CTC each token has one column, and in an HMM it has one column for each of its states.
"""

import dataclasses
import functools
import itertools
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Self

from jaxprefix import automata
from jaxprefix.automata import Automaton
from jaxprefix.checkpoints import read_json, write_json
from jaxprefix.errors import InputError, UnsupportedError
from jaxprefix.speech.normalizing import fold, is_turkish_alphabet, is_turkish_text, plain_words, words_in_alphabet

__all__ = ["Lexicon", "Units", "read_lexicon"]

Lexicon = dict[str, list[tuple[str, ...]]]
"""The pronunciations of each word, as sequences of phones."""

_SURROUNDING_PUNCTUATION = '",.;:?!()'
_SPECIAL_TOKEN = re.compile(r"<.+>|\[.+\]")

# These are the defaults of transformers' CTC tokenizer.
_BLANK = "<pad>"
_DELIMITER = "|"

_VOCABULARY_FILE = "vocab.json"
_TOKENIZER_FILE = "tokenizer_config.json"
_UNITS_FILE = "units.json"


def read_lexicon(path: str | Path) -> Lexicon:
    """Read a lexicon with its words in lower case, merging the entries that differ only in case."""
    entries = automata.read_lexicon(path)
    turkish = is_turkish_text(entries)
    lexicon: Lexicon = {}
    for word, pronunciations in entries.items():
        known = lexicon.setdefault(fold(word, turkish), [])
        known += [phones for phones in pronunciations if phones not in known]
    return lexicon


@dataclasses.dataclass(frozen=True)
class Units:
    """A model's tokens and their topology.

    Attributes:
        tokens: The id of each token.
        delimiter: The token between words. CTC on letters requires it, and for other models it is optional silence.
        blank: CTC's blank token, or None for HMMs.
        states_per_token: The number of HMM states, and so of columns, that each token has.
        lexicon: The pronunciations of each word. Without a lexicon, words are spelled in letters.
        turkish: Whether I is the capital of the dotless i.
        verbatim: Whether a transcript keeps the capitals and punctuation that are tokens, as transformers' tokenizer
            does. Otherwise it is reduced to plain words.
        upper_case: The tokenizer's `do_lower_case`, which despite its name puts a transcript in capitals.
    """

    tokens: dict[str, int]
    delimiter: str
    blank: str | None
    states_per_token: int = 1
    lexicon: Lexicon | None = None
    turkish: bool = False
    verbatim: bool = False
    upper_case: bool = False

    @classmethod
    def new(
        cls, words: Iterable[str], lexicon: Lexicon | None, states_per_token: int | None, turkish: bool = False
    ) -> Self:
        """Make a token of each phone of `lexicon`, or else of each letter of `words`.

        The units are for HMMs if `states_per_token` is given, and for CTC if it is None.
        """
        spellings = itertools.chain.from_iterable(lexicon.values()) if lexicon else words
        symbols = set().union(*spellings)
        blank = None if states_per_token else _BLANK
        special = [_DELIMITER] if blank is None else [blank, _DELIMITER]
        names = special + sorted(symbols - set(special))
        tokens = {name: token_id for token_id, name in enumerate(names)}
        return cls(tokens, _DELIMITER, blank, states_per_token or 1, turkish=turkish).with_lexicon(lexicon)

    @classmethod
    def load(cls, folder: Path) -> Self:
        """Read the files of transformers' CTC tokenizer. What they do not hold comes from `units.json`."""
        tokens = read_json(folder / _VOCABULARY_FILE)
        if not all(isinstance(token_id, int) for token_id in tokens.values()):
            raise InputError(f"{folder / _VOCABULARY_FILE}: expected one column number for each token.")
        tokenizer = _read_optional_json(folder / _TOKENIZER_FILE)
        extras = _read_optional_json(folder / _UNITS_FILE)

        blank = _token_text(tokenizer.get("pad_token", _BLANK))
        delimiter = _token_text(tokenizer.get("word_delimiter_token", _DELIMITER))
        missing = {blank, delimiter} - {None, *tokens}
        if missing:
            raise InputError(
                f"{folder / _VOCABULARY_FILE} lacks the token {min(missing)!r}, which {_TOKENIZER_FILE} needs."
            )

        lexicon: Lexicon = {}
        for word, pronunciations in (extras.get("lexicon") or {}).items():
            lexicon[word] = [tuple(phones) for phones in pronunciations]
        is_from_transformers = not extras
        return cls(
            tokens=tokens,
            delimiter=delimiter,
            blank=blank,
            states_per_token=extras.get("states_per_token", 1),
            lexicon=lexicon or None,
            turkish=extras.get("turkish", is_from_transformers and is_turkish_alphabet(tokens)),
            verbatim=extras.get("verbatim", is_from_transformers),
            upper_case=bool(tokenizer.get("do_lower_case")),
        )

    def save(self, folder: Path) -> None:
        """Write the files that `load` reads."""
        write_json(self.tokens, folder / _VOCABULARY_FILE)
        special_tokens = {"pad_token": self.blank, "word_delimiter_token": self.delimiter}
        write_json(special_tokens, folder / _TOKENIZER_FILE, update=True)
        extras = {name: getattr(self, name) for name in ("states_per_token", "lexicon", "turkish", "verbatim")}
        write_json(extras, folder / _UNITS_FILE)

    def with_lexicon(self, lexicon: Lexicon | None) -> Self:
        """Return units that spell words by `lexicon`. If it is None, they spell as these do."""
        if not lexicon:
            return self
        return dataclasses.replace(self, lexicon=lexicon, turkish=is_turkish_text(lexicon))

    @property
    def columns(self) -> int:
        """The number of outputs that a model needs at each frame."""
        return (max(self.tokens.values()) + 1) * self.states_per_token

    @property
    def delimiter_id(self) -> int:
        """The id of the delimiter. Some tokenizers of phones have none, which raises `UnsupportedError`."""
        if self.delimiter not in self.tokens:
            raise UnsupportedError("The model's tokenizer has no word_delimiter_token to put between words.")
        return self.tokens[self.delimiter]

    @property
    def spells(self) -> bool:
        """Whether these units are for CTC on letters, so that any sequence of columns can be read as a text."""
        return self.blank is not None and self.lexicon is None

    def words(self, text: str) -> list[str]:
        """Normalise `text` into the words that are spelled. A lexicon's entries, such as `uh-huh`, stay whole."""
        if self.verbatim and self.lexicon is None:
            return self._verbatim_words(text)
        lexicon = self.lexicon or {}
        words = []
        for written in fold(text, self.turkish).split():
            stripped = written.strip(_SURROUNDING_PUNCTUATION)
            if written in lexicon:
                words.append(written)
            elif stripped in lexicon:
                words.append(stripped)
            else:
                words += plain_words(written)
        return words

    def spellings(self, word: str, place: str) -> list[list[int]]:
        """Return the token ids of each pronunciation of a normalised word. `place` begins any error message."""
        if self.lexicon is None:
            return [self._token_ids(self._letters(word), "character", word, place)]
        if word not in self.lexicon:
            raise InputError(f"{place}: the word {word!r} is not in the lexicon.")
        return [self._token_ids(phones, "phone", word, place) for phones in self.lexicon[word]]

    def transcript(self, words: Sequence[str], place: str) -> Automaton:
        """Build the graph over tokens of a transcript. A word's first token outputs the word's position, from 1."""
        if self.spells:
            return self._letter_chain(words, place)
        # `automata.pronounce` looks tokens up by their exact names, which may differ in case from the lexicon's.
        names = {token_id: name for name, token_id in self.tokens.items()}
        lexicon: dict[str, list[list[str]]] = {}
        for word in words:
            lexicon[word] = []
            for spelling in self.spellings(word, place):
                lexicon[word].append([names[token_id] for token_id in spelling])
        return automata.pronounce(words, lexicon, self.tokens, silence=self.delimiter)

    def spelled(self, words: Sequence[str], place: str) -> list[int]:
        """Return the token ids of a transcript under CTC on letters, where a transcript has only one spelling."""
        token_ids = []
        for position, word in enumerate(words):
            if position > 0:
                token_ids.append(self.delimiter_id)
            token_ids += self.spellings(word, place)[0]
        return token_ids

    def fewest_frames(self, words: Sequence[str], place: str) -> int:
        """Return a lower bound on the number of frames that `words` need."""
        if self.spells:
            return self.frames_to_say(self.spelled(words, place))
        num_tokens = 0
        for word in words:
            num_tokens += min(len(spelling) for spelling in self.spellings(word, place))
        return self.states_per_token * num_tokens

    def frames_to_say(self, token_ids: Sequence[int]) -> int:
        """Return the least number of frames in which a sequence of tokens can be said."""
        if self.blank is None:
            return self.states_per_token * len(token_ids)
        # CTC needs a blank between two equal tokens.
        num_repeats = sum(left == right for left, right in itertools.pairwise(token_ids))
        return len(token_ids) + num_repeats

    def columns_of(self, token_ids: Iterable[int]) -> list[int]:
        """Return the columns of a sequence of tokens, in the order in which they are read."""
        columns: list[int] = []
        for token_id in token_ids:
            columns += range(token_id * self.states_per_token, (token_id + 1) * self.states_per_token)
        return columns

    def read_graph(self, path: str | Path) -> Automaton:
        """Read OpenFst text whose input labels are this model's columns."""
        graph = automata.read_openfst(path)
        last_column = graph.labels.max()
        if last_column >= self.columns:
            # OpenFst reserves the label 0 for epsilon, so the file's labels count from 1.
            raise InputError(f"{path}: the input label {last_column + 1} is past the model's {self.columns} columns.")
        return graph

    def over_frames(self, graph: Automaton) -> Automaton:
        """Expand a graph over tokens into one that reads a column at each frame, by the HMM or the CTC topology."""
        if self.blank is None:
            return automata.hmm_graph(graph, self.states_per_token)
        return automata.ctc_graph(graph, self.tokens[self.blank])

    def text(self, columns: Iterable[int]) -> str:
        """Read a CTC path of letters as text: merge repeats, and drop blanks and special tokens such as `<unk>`."""
        names = {token_id: name for name, token_id in self.tokens.items() if name != self.blank}
        letters = []
        for column, _ in itertools.groupby(columns):
            name = names.get(column, "")
            if name == self.delimiter:
                letters.append(" ")
            elif not _SPECIAL_TOKEN.fullmatch(name):
                letters.append(name)
        return " ".join("".join(letters).split())

    @functools.cached_property
    def _long_token(self) -> re.Pattern[str]:
        """A pattern with one group, for the tokens of several characters that a transcript may hold, such as `ch`."""
        names = [name for name in self.tokens if len(name) > 1 and name not in (self.blank, self.delimiter)]
        longest_first = sorted(names, key=len, reverse=True)
        matches_nothing = "(?!)"
        return re.compile(f"({'|'.join(map(re.escape, longest_first)) or matches_nothing})")

    def _verbatim_words(self, text: str) -> list[str]:
        words = []
        for written in text.split():
            # A token such as `[noise]` must keep its brackets and its case.
            if self._long_token.search(written) and all(letter in self.tokens for letter in self._letters(written)):
                words.append(written)
            else:
                words += words_in_alphabet(written, self.tokens, self.turkish, self.upper_case)
        return words

    def _letters(self, word: str) -> list[str]:
        """Split a word into characters, but keep the tokens of several characters whole, as transformers does."""
        letters: list[str] = []
        for piece in self._long_token.split(word):
            letters += [piece] if piece in self.tokens else piece
        return letters

    def _letter_chain(self, words: Sequence[str], place: str) -> Automaton:
        """Build the graph of a transcript under CTC on letters, which is a single chain of arcs."""
        arcs = []
        position = 0
        starts_word = True
        for state, token_id in enumerate(self.spelled(words, place)):
            output = 0
            if starts_word:
                position += 1
                output = position
            arcs.append((state, state + 1, token_id, 0.0, output))
            starts_word = token_id == self.delimiter_id
        return Automaton.from_arcs(arcs, {0: 0.0}, {len(arcs): 0.0})

    def _token_ids(self, symbols: Iterable[str], kind: str, word: str, place: str) -> list[int]:
        token_ids = []
        for symbol in symbols:
            token_id = self._find_token(symbol)
            if token_id is None:
                raise InputError(f"{place}: the model has no {kind} {symbol!r}, which the word {word!r} needs.")
            token_ids.append(token_id)
        return token_ids

    def _find_token(self, symbol: str) -> int | None:
        """Return the id of a letter or phone, in whichever case the model has it."""
        for name in (symbol, symbol.upper(), symbol.lower()):
            # A lexicon may use the delimiter as its silence phone, but as a letter it would split the word.
            is_reserved = name == self.blank or (name == self.delimiter and not self.lexicon)
            if name in self.tokens and not is_reserved:
                return self.tokens[name]
        return None


def _read_optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def _token_text(token: Any) -> Any:
    """Read a special token, which transformers stores either as its text or as an object with a `content`."""
    return token["content"] if isinstance(token, dict) else token
