"""Spell the words that a grammar can recognise in a model's tokens."""

import itertools
import logging
from collections.abc import Iterator

from jaxprefix.automata.arpa import BackoffModel
from jaxprefix.automata.lines import read_lines
from jaxprefix.data.files import read_choices
from jaxprefix.errors import InputError
from jaxprefix.speech.units import Units

__all__ = ["lexicon_words", "read_word_list", "spellable_words", "token_sequences"]

logger = logging.getLogger(__name__)

# A lexicon's entries for noise, silence and disambiguation start with one of these: <unk>, [noise], !SIL, ++UM++, #0.
_NON_WORD_PREFIXES = ("<", "[", "!", "+", "#")


def read_word_list(units: Units, path: str) -> list[str]:
    """Read the distinct words of a file. A word that cannot be spelled is reported with its line."""
    words = []
    for entry in read_choices(path):
        words += str(entry).split()
    first_places: dict[str, str] = {}
    for line in read_lines(path):
        for word in line.text.split():
            first_places.setdefault(word, f"{path}:{line.number}")
    for word in words:
        _spellings_by_part(units, word, first_places.get(word, path))
    return list(dict.fromkeys(words))


def lexicon_words(units: Units) -> list[str]:
    """Return the words of the lexicon, without its entries for noise and silence."""
    return [word for word in units.lexicon or {} if not word.startswith(_NON_WORD_PREFIXES)]


def spellable_words(units: Units, model: BackoffModel) -> list[str]:
    """Return a language model's words, leaving out those that `units` cannot spell, such as a marker for noise."""
    words = model.words
    spellable = []
    errors = []
    for word in words:
        try:
            _spellings_by_part(units, word, model.unigrams[word])
        except InputError as error:
            errors.append(str(error))
        else:
            spellable.append(word)
    # If most words cannot be spelled, the language model was probably made for another lexicon or alphabet.
    if len(errors) > len(spellable):
        raise InputError(
            f"{len(errors)} of the {len(words)} words in {model.path} cannot be spelled with this model's tokens. "
            f"The first is at {errors[0]}"
        )
    if errors:
        logger.warning(
            "Leaving out %d of %d words, which cannot be spelled with this model's tokens. The first is at %s",
            len(errors),
            len(words),
            errors[0],
        )
    return spellable


def token_sequences(units: Units, word: str, place: str) -> Iterator[list[int]]:
    """Yield every token sequence that spells `word`: one for each choice of a spelling for each of its parts."""
    for first_part, *later_parts in itertools.product(*_spellings_by_part(units, word, place)):
        tokens = list(first_part)
        for part in later_parts:
            if units.spells:
                tokens.append(units.delimiter_id)
            tokens += part
        yield tokens


def _spellings_by_part(units: Units, word: str, place: str) -> list[list[list[int]]]:
    """Return the spellings of each part of `word`, or raise `InputError`. A word such as `ill-bred` has two parts."""
    parts = units.words(word)
    if not parts:
        raise InputError(f"{place}: {word!r} has nothing to pronounce.")
    return [units.spellings(part, place) for part in parts]
