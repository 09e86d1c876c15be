"""Pronunciation lexicons, and the graph of the ways to say a transcript."""

import math
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jaxprefix.automata.arcs import EPSILON, Arc
from jaxprefix.automata.automaton import Automaton
from jaxprefix.automata.lines import Line, PathLike, read_lines
from jaxprefix.errors import InputError

__all__ = ["pronounce", "read_lexicon"]

Lexicon = Mapping[str, Sequence[Sequence[str]]]

_VARIANT_SUFFIX = re.compile(r"(?<=.)\([0-9]+\)$")  # This matches the "(2)" of "read(2)", but not the word "(2)".
_PROBABILITY = re.compile(r"[01]?\.[0-9]+|[0-9.]+e-[0-9]+")
_WRONG_SEPARATOR = re.compile(".[,;|]")
_OUTPUT_SYMBOL = re.compile(r"\[.*\]")
_DISAMBIGUATION_SYMBOL = re.compile(r"#[0-9]+")
_ESCAPED_QUOTE = re.compile(r"""^\\(?=['"].)""")
_OCTAL_ESCAPE = re.compile(r"\\[23][0-7]{2}")  # HTK writes each byte beyond ASCII like this.


class _Entry(NamedTuple):
    line: Line
    word: str
    phones: tuple[str, ...]


def read_lexicon(path: PathLike) -> dict[str, list[tuple[str, ...]]]:
    r"""Read a pronunciation lexicon with lines `word phone phone ...`, as Kaldi, HTK and CMUdict write it.

    A word with several pronunciations has a line for each, where it may be written `word(2)`. Any white space separates
    fields. Words are converted to Unicode's composed form (NFC). HTK's output symbols, as in `TEA [TEA] t iy`, and
    Kaldi's disambiguation symbols, as in `TEA t iy #1`, are dropped. A column of probabilities is refused.

    There are three kinds of comment: a line that starts with `;;;`, the rest of a line after a lone `#` that follows
    the word, and a line that starts with `#`. The last kind is read as an entry if all of its other fields are phones
    of the lexicon, so a word may begin with `#`.

    Args:
        path: The file, as UTF-8 text.

    Returns:
        The distinct pronunciations of each word, each as a tuple of phones.

    Example:
        >>> _ = Path("lexicon.txt").write_text("read R EH D\nread(2) R IY D # The present tense.\n")
        >>> automata.read_lexicon("lexicon.txt")
        {'read': [('R', 'EH', 'D'), ('R', 'IY', 'D')]}
    """
    entries = _read_entries(path)
    if not entries:
        raise InputError(f"{path}: the file has only comments.")
    _check_columns(entries)
    lexicon: dict[str, list[tuple[str, ...]]] = {}
    for entry in entries:
        _check_entry(entry)
        word = _VARIANT_SUFFIX.sub("", entry.word)
        pronunciations = lexicon.setdefault(word, [])
        if entry.phones not in pronunciations:
            pronunciations.append(entry.phones)
    return lexicon


def _read_entries(path: PathLike) -> list[_Entry]:
    """Parse the lines that are not comments."""
    entries = [_parse_entry(line) for line in read_lines(path) if not line.text.lstrip().startswith(";;;")]
    entries = _without_output_symbols(entries)
    known_phones: set[str] = set()
    for entry in entries:
        if not entry.word.startswith("#"):
            known_phones.update(entry.phones)

    def is_comment(entry: _Entry) -> bool:
        if not entry.word.startswith("#"):
            return False
        return not entry.phones or not known_phones.issuperset(entry.phones)

    return [entry for entry in entries if not is_comment(entry)]


def _parse_entry(line: Line) -> _Entry:
    word, *phones = line.text.split()
    if "#" in phones:
        phones = phones[: phones.index("#")]
    if len(phones) > 1 and _DISAMBIGUATION_SYMBOL.fullmatch(phones[-1]):
        phones.pop()
    # HTK writes a backslash before a quotation mark that begins a word.
    word = _ESCAPED_QUOTE.sub("", word)
    return _Entry(line, unicodedata.normalize("NFC", word), tuple(phones))


def _without_output_symbols(entries: list[_Entry]) -> list[_Entry]:
    """Drop HTK's bracketed field after a word, unless it is a phone such as `[noise]` that ends some entry."""
    last_phones = {entry.phones[-1] for entry in entries if entry.phones}
    stripped = []
    for entry in entries:
        if entry.phones and _OUTPUT_SYMBOL.fullmatch(entry.phones[0]) and entry.phones[0] not in last_phones:
            entry = entry._replace(phones=entry.phones[1:])
        stripped.append(entry)
    return stripped


def _probability_error(entry: _Entry) -> InputError:
    return entry.line.error(
        f"pronunciation probabilities, such as {entry.phones[0]}, are not supported. Remove that column."
    )


def _check_columns(entries: list[_Entry]) -> None:
    """Refuse the layouts that show only in the file as a whole."""
    if all(_WRONG_SEPARATOR.search(entry.word) for entry in entries):
        raise entries[0].line.error(
            "spaces or tabs must separate a word from its phones, but this file uses commas, semicolons or bars."
        )
    # A probability of 1 can be told from a phone named 1 only by looking at the whole file.
    has_named_phones = any(not entry.phones[-1].isdigit() for entry in entries if entry.phones)
    if has_named_phones and all(entry.phones[:1] == ("1",) for entry in entries):
        raise _probability_error(entries[0])
    if all(len(entry.phones) > 1 and entry.phones[0] == entry.word for entry in entries):
        raise entries[0].line.error("each word is given twice, as in Kaldi's align_lexicon.txt. Remove one column.")


def _check_entry(entry: _Entry) -> None:
    line, word, phones = entry
    if not phones:
        raise line.error(f"the word {word[:40]!r} has no phones. Separate the fields with spaces or tabs.")
    if _PROBABILITY.fullmatch(phones[0]):
        raise _probability_error(entry)
    if _OCTAL_ESCAPE.search(word):
        raise line.error(f"the word {word[:40]} has HTK's octal escapes. Write its letters as UTF-8.")
    # In "new york<tab>N UW ...", the word "york" would silently be read as a phone.
    columns = line.text.strip().split("\t")
    if len(columns) == 2 and 1 < len(columns[0].split()) <= len(phones):
        raise line.error(f"{columns[0][:40]!r}, before the tab, is more than one word. Join the words with _ or -.")


def pronounce(
    words: Sequence[str],
    lexicon: Lexicon,
    phones: Mapping[str, int],
    *,
    silence: str | None = None,
    silence_probability: float = 0.5,
) -> Automaton:
    """Build the graph over phones of every way to say a transcript.

    The pronunciations of a word are equally probable. The output label of a word's first phone is the position of that
    word, counted from 1. Pass the result to `ctc_graph` or `hmm_graph` to get a graph over frames.

    Args:
        words: The transcript, as a list of words.
        lexicon: The pronunciations of each word, as `read_lexicon` returns them.
        phones: The label of each phone.
        silence: A phone that may stand before, between and after the words. None allows no silence.
        silence_probability: The probability of silence in each of those places.

    Example:
        >>> lexicon = {"a": [["AH"], ["EY"]], "bee": [["B", "IY"]]}
        >>> graph = automata.pronounce(["a", "bee"], lexicon, phones={"AH": 0, "EY": 1, "B": 2, "IY": 3})
        >>> [(arc.source, arc.target, arc.label, arc.output) for arc in graph.to_arcs()[0]]
        [(0, 1, 0, 1), (0, 1, 1, 1), (1, 2, 2, 2), (2, 3, 3, 0)]
    """
    if isinstance(words, str):
        raise InputError("words must be a list of words, but it is one string. Split it first.")
    if not 0 < silence_probability < 1:
        raise InputError(f"silence_probability must be between 0 and 1, but it is {silence_probability}.")
    arcs: list[Arc] = []

    def add_optional_silence(state: int) -> int:
        if silence is None:
            return state
        label = _phone_id(phones, silence, "Silence")
        arcs.append(Arc(state, state + 1, label, math.log(silence_probability)))
        arcs.append(Arc(state, state + 1, EPSILON, math.log1p(-silence_probability)))
        return state + 1

    state = add_optional_silence(0)
    for position, word in enumerate(words, start=1):
        word_arcs, state = _word_arcs(_pronunciations(lexicon, phones, word, position), state, position)
        arcs.extend(word_arcs)
        state = add_optional_silence(state)
    return Automaton.from_arcs(arcs, initial={0: 0.0}, final={state: 0.0})


def _word_arcs(pronunciations: list[list[int]], start: int, position: int) -> tuple[list[Arc], int]:
    """Return one chain of arcs from `start` for each pronunciation, and the state where all the chains end."""
    num_inner_states = sum(len(labels) - 1 for labels in pronunciations)
    end = start + num_inner_states + 1
    weight = -math.log(len(pronunciations))
    arcs = []
    next_state = start + 1
    for labels in pronunciations:
        inner_states = range(next_state, next_state + len(labels) - 1)
        next_state += len(inner_states)
        targets = [*inner_states, end]
        arcs.append(Arc(start, targets[0], labels[0], weight, output=position))
        for index in range(1, len(labels)):
            arcs.append(Arc(targets[index - 1], targets[index], labels[index]))
    return arcs, end


def _pronunciations(lexicon: Lexicon, phones: Mapping[str, int], word: str, position: int) -> list[list[int]]:
    """Look up the pronunciations of a word, as lists of labels."""
    place = f"Word {position}, {word!r}"
    if word not in lexicon:
        word = unicodedata.normalize("NFC", str(word))
    if word not in lexicon:
        raise InputError(f"{place}, is not in the lexicon.")
    listed = lexicon[word]
    if not listed or any(isinstance(names, str) or not names for names in listed):
        raise InputError(f"{place}, needs a list of pronunciations, each a list of phones, but it has {listed!r}.")
    pronunciations = []
    for names in listed:
        pronunciations.append([_phone_id(phones, name, place) for name in names])
    return pronunciations


def _phone_id(phones: Mapping[str, int], phone: str, place: str) -> int:
    if phones.get(phone, -1) < 0:
        raise InputError(f"{place}: the phone {phone!r} has no column in phones.")
    return phones[phone]
