"""Pronunciation lexicons, and the graph of the ways to say a transcript."""

import itertools
import math
import re
import unicodedata
from collections.abc import Mapping, Sequence

from jaxprefix.automata.arcs import EPSILON, Arc
from jaxprefix.automata.automaton import Automaton
from jaxprefix.automata.lines import Line, PathLike, read_lines
from jaxprefix.errors import InputError

__all__ = ["pronounce", "read_lexicon"]

Lexicon = Mapping[str, Sequence[Sequence[str]]]


def read_lexicon(path: PathLike) -> dict[str, list[tuple[str, ...]]]:
    """Read lines `word phone phone ...`, as Kaldi and CMUdict write them.

    A word's other pronunciations repeat it, plainly or as `word(2)`. Comments are lines that start with `;;;`, lines
    that start with `#` and hold more than the lexicon's phones, and whatever follows a `#` that stands alone after
    the phones. Any white space separates fields, and words are put into Unicode's composed form (NFC).
    """
    entries = [(line, *_entry(line)) for line in read_lines(path) if not line.text.lstrip().startswith(";;;")]
    phone_set = {phone for _, word, phones in entries if not word.startswith("#") for phone in phones}
    entries = [
        (line, word, phones)
        for line, word, phones in entries
        if not word.startswith("#") or (phones and phone_set.issuperset(phones))
    ]
    if not entries:
        raise InputError(f"{path}: the file has only comments")
    if all(re.search(".[,;|]", word) for _, word, _ in entries):
        raise entries[0][0].error("spaces or tabs must part a word from its phones, not commas, semicolons or bars")
    lexicon: dict[str, list[tuple[str, ...]]] = {}
    for line, word, phones in entries:
        _check_entry(line, word, phones)
        known = lexicon.setdefault(re.sub(r"(?<=.)\([0-9]+\)$", "", word), [])
        if phones not in known:
            known.append(phones)
    return lexicon


def _entry(line: Line) -> tuple[str, tuple[str, ...]]:
    word, *rest = line.text.split()
    return unicodedata.normalize("NFC", word), tuple(itertools.takewhile(lambda field: field != "#", rest))


def _check_entry(line: Line, word: str, phones: tuple[str, ...]) -> None:
    if not phones:
        raise line.error(f"{word[:40]!r} has no phones; separate the fields with spaces or tabs")
    if re.fullmatch(r"[01]?\.[0-9]+|[0-9.]+e-[0-9]+", phones[0]):
        raise line.error(f"pronunciation probabilities, such as {phones[0]}, are not supported; remove the column")
    columns = line.text.strip().split("\t")
    if len(columns) == 2 and 1 < len(columns[0].split()) <= len(phones):
        raise line.error(f"{columns[0][:40]!r}, before the tab, is more than one word; join them with _ or -")


def pronounce(
    words: Sequence[str],
    lexicon: Lexicon,
    phones: Mapping[str, int],
    *,
    silence: str | None = None,
    silence_probability: float = 0.5,
) -> Automaton:
    """The graph over phone ids of every way to say `words`, with a word's pronunciations equally probable.

    The phone `silence`, if given, may stand before, between and after the words. A word's first phone has the word's
    position, counted from 1, as its output label.
    """
    if isinstance(words, str):
        raise InputError("words must be a list of words, got one string; split it first")
    if not 0 < silence_probability < 1:
        raise InputError(f"silence_probability must be between 0 and 1, got {silence_probability}")
    arcs: list[Arc] = []

    def pause(state: int) -> int:
        if silence is None:
            return state
        arcs.append(Arc(state, state + 1, _phone_id(phones, silence, "silence"), math.log(silence_probability)))
        arcs.append(Arc(state, state + 1, EPSILON, math.log1p(-silence_probability)))
        return state + 1

    start = pause(0)
    for position, word in enumerate(words, 1):
        spellings = _spellings(lexicon, phones, word, position)
        end = start + 1 + sum(len(spelling) - 1 for spelling in spellings)
        inner = iter(range(start + 1, end))
        for first, *rest in spellings:
            states = [*itertools.islice(inner, len(rest)), end]
            arcs.append(Arc(start, states[0], first, -math.log(len(spellings)), position))
            arcs.extend(map(Arc, states, states[1:], rest))
        start = pause(end)
    return Automaton.from_arcs(arcs, {0: 0.0}, {start: 0.0})


def _spellings(lexicon: Lexicon, phones: Mapping[str, int], word: str, position: int) -> list[list[int]]:
    place = f"word {position}, {word!r}"
    word = word if word in lexicon else unicodedata.normalize("NFC", str(word))
    if word not in lexicon:
        raise InputError(f"{place}, is not in the lexicon")
    if not lexicon[word] or any(isinstance(spelling, str) or not spelling for spelling in lexicon[word]):
        raise InputError(f"{place}, needs a list of pronunciations, each a list of phones, got {lexicon[word]!r}")
    return [[_phone_id(phones, phone, place) for phone in spelling] for spelling in lexicon[word]]


def _phone_id(phones: Mapping[str, int], phone: str, place: str) -> int:
    if phones.get(phone, -1) < 0:
        raise InputError(f"{place}: the phone {phone!r} has no column in phones")
    return phones[phone]
