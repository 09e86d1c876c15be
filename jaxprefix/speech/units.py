"""How words become a model's columns: normalised, spelled in letters or phones, and spread over frames."""

import dataclasses
import itertools
import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Self

from jaxprefix import automata
from jaxprefix.automata import Automaton
from jaxprefix.checkpoints import read_json, write_json
from jaxprefix.errors import InputError

__all__ = ["Lexicon", "Units", "plain_words", "read_lexicon"]

Lexicon = dict[str, list[tuple[str, ...]]]

_SPOKEN = "#%&@"  # Punctuation to Unicode, but words to a speaker.
_VOCABULARY, _TOKENIZER, _OWN = "vocab.json", "tokenizer_config.json", "units.json"


def plain_words(text: str) -> list[str]:
    """The words in lower case, parted at dashes and slashes, and with no punctuation but inner apostrophes."""

    def plain(character: str) -> str:
        kind = unicodedata.category(character)
        if character == "'":
            return "'"
        if kind == "Pd" or character == "/":
            return " "
        return "" if (kind.startswith("P") and character not in _SPOKEN) or kind == "Cf" else character

    words = "".join(map(plain, _folded(text))).split()
    return [word.strip("'") for word in words if word.strip("'")]


def _folded(text: str) -> str:
    return unicodedata.normalize("NFC", text).lower().replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")


def read_lexicon(path: str | Path) -> Lexicon:
    """Read a lexicon, with its words in lower case."""
    lexicon: Lexicon = {}
    for word, spellings in automata.read_lexicon(path).items():
        known = lexicon.setdefault(_folded(word), [])
        known += [spelling for spelling in spellings if spelling not in known]
    return lexicon


@dataclasses.dataclass(frozen=True)
class Units:
    """A model's tokens and their topology.

    Attributes:
        delimiter: The token between words. It is required between words spelled for CTC, and else an optional silence.
        blank: CTC's blank token; None for HMMs, in which each token has `states_per_token` columns.
        lexicon: Each word's pronunciations. Without one, words are spelled in letters.
    """

    tokens: dict[str, int]
    delimiter: str
    blank: str | None
    states_per_token: int = 1
    lexicon: Lexicon | None = None

    @classmethod
    def new(cls, words: Iterable[str], lexicon: Lexicon | None, states_per_token: int | None) -> Self:
        """Units for the lexicon's phones or the letters of `words`; for CTC, unless `states_per_token` is given."""
        spellings = itertools.chain.from_iterable(lexicon.values()) if lexicon else words
        special = ["|"] if states_per_token else ["<pad>", "|"]
        symbols = [*special, *sorted(set().union(*spellings) - set(special))]
        blank = None if states_per_token else "<pad>"
        return cls({symbol: n for n, symbol in enumerate(symbols)}, "|", blank, states_per_token or 1, lexicon)

    @classmethod
    def load(cls, folder: Path) -> Self:
        """Read the files of transformers' CTC tokenizer, and what they cannot say from one of our own."""
        tokens = read_json(folder / _VOCABULARY)
        if not all(isinstance(column, int) for column in tokens.values()):
            raise InputError(f"{folder / _VOCABULARY}: expected one column number for each token.")
        config, own = (read_json(folder / name) if (folder / name).exists() else {} for name in (_TOKENIZER, _OWN))
        blank, delimiter = (
            token["content"] if isinstance(token, dict) else token
            for token in (config.get("pad_token", "<pad>"), config.get("word_delimiter_token", "|"))
        )
        if missing := {blank, delimiter} - {None, *tokens}:
            raise InputError(f"{folder / _VOCABULARY} lacks the token {min(missing)!r}, which {_TOKENIZER} needs.")
        lexicon = {word: list(map(tuple, spellings)) for word, spellings in (own.get("lexicon") or {}).items()}
        return cls(tokens, delimiter, blank, own.get("states_per_token", 1), lexicon or None)

    def save(self, folder: Path) -> None:
        write_json(self.tokens, folder / _VOCABULARY)
        write_json({"pad_token": self.blank, "word_delimiter_token": self.delimiter}, folder / _TOKENIZER, update=True)
        write_json({"states_per_token": self.states_per_token, "lexicon": self.lexicon}, folder / _OWN)

    @property
    def columns(self) -> int:
        return (max(self.tokens.values()) + 1) * self.states_per_token

    @property
    def spells(self) -> bool:
        """Whether the tokens are CTC's letters, so that any path through them is a text."""
        return self.blank is not None and self.lexicon is None

    def words(self, text: str) -> list[str]:
        """The `plain_words` of `text`, but one that the lexicon has whole, such as `uh-huh` or `[noise]`, stays."""
        words = []
        for written in _folded(text).split():
            listed = [word for word in (written, written.strip('",.;:?!()')) if word in (self.lexicon or ())]
            words += listed[:1] or plain_words(written)
        return words

    def spellings(self, word: str, place: str) -> list[list[int]]:
        """The token ids of each way to say one of `words`."""
        if self.lexicon is not None:
            if word not in self.lexicon:
                raise InputError(f"{place}: the word {word!r} is not in the lexicon.")
            return [[self._id(phone, "phone", word, place) for phone in spelling] for spelling in self.lexicon[word]]
        return [[self._id(letter, "character", word, place) for letter in word]]

    def transcript(self, words: Sequence[str], place: str) -> Automaton:
        """The graph over tokens of a transcript. A word's first token has its position, from 1, as its output."""
        if not self.spells:
            spellings = {word: self.spellings(word, place) for word in words}
            names = {column: token for token, column in self.tokens.items()}
            lexicon = {word: [[names[n] for n in ids] for ids in ways] for word, ways in spellings.items()}
            return automata.pronounce(words, lexicon, self.tokens, silence=self.delimiter)
        tokens, positions = self.spelled(words, place), itertools.count(1)
        opens = [previous == self.tokens[self.delimiter] for previous in [self.tokens[self.delimiter], *tokens]]
        arcs = [(n, n + 1, token, 0.0, next(positions) if opens[n] else 0) for n, token in enumerate(tokens)]
        return Automaton.from_arcs(arcs, {0: 0.0}, {len(arcs): 0.0})

    def spelled(self, words: Sequence[str], place: str) -> list[int]:
        """The one token sequence of a transcript, for units that `spells`."""
        return [n for word in words for n in (self.tokens[self.delimiter], *self.spellings(word, place)[0])][1:]

    def fewest_frames(self, words: Sequence[str], place: str) -> int:
        """At least this many frames are needed to say `words`."""
        if self.spells:
            tokens = self.spelled(words, place)
            return len(tokens) + sum(a == b for a, b in itertools.pairwise(tokens))
        return self.states_per_token * sum(min(map(len, self.spellings(word, place))) for word in words)

    def read_graph(self, path: str | Path) -> Automaton:
        """Read OpenFst text whose input labels are this model's columns."""
        graph = automata.read_openfst(path)
        if (largest := graph.labels.max()) >= self.columns:
            raise InputError(f"{path}: the input label {largest + 1} is past the model's {self.columns} columns.")
        return graph

    def over_frames(self, graph: Automaton) -> Automaton:
        if self.blank is None:
            return automata.hmm_graph(graph, self.states_per_token)
        return automata.ctc_graph(graph, self.tokens[self.blank])

    def text(self, columns: Iterable[int]) -> str:
        """Read a CTC path of letters, leaving out special tokens such as `<unk>`."""
        names = {
            n: " " if token == self.delimiter else token for token, n in self.tokens.items() if token != self.blank
        }
        letters = (names.get(column, "") for column, _ in itertools.groupby(columns))
        return " ".join("".join(x for x in letters if not re.fullmatch(r"<.+>|\[.+\]", x)).split())

    def _id(self, symbol: str, kind: str, word: str, place: str) -> int:
        for spelling in (symbol, symbol.upper(), symbol.lower()):
            if spelling in self.tokens and spelling != self.blank and (self.lexicon or spelling != self.delimiter):
                return self.tokens[spelling]
        raise InputError(f"{place}: the model has no {kind} {symbol!r}, which the word {word!r} needs.")
