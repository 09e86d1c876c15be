"""Normalise a transcript: into plain lower-case words, or into the characters that a model's tokenizer has."""

import unicodedata
from collections.abc import Container, Iterable

__all__ = [
    "fold",
    "is_silent",
    "is_turkish_alphabet",
    "is_turkish_text",
    "plain_words",
    "without_outer_punctuation",
    "words_in_alphabet",
]

# Unicode counts these as punctuation, but a speaker says them, so they must not be dropped silently.
_SPOKEN_PUNCTUATION = "#%&@"
_CURLY_APOSTROPHE = "\N{RIGHT SINGLE QUOTATION MARK}"
_DOTLESS_I = "\N{LATIN SMALL LETTER DOTLESS I}"
_DOTTED_CAPITAL_I = "\N{LATIN CAPITAL LETTER I WITH DOT ABOVE}"
# The letters beyond ASCII of Turkish and of its neighbours that also have two kinds of i, such as Azerbaijani.
_TURKISH_LETTERS = f"âçəğîñöşûü{_DOTLESS_I}"


def plain_words(text: str, turkish: bool = False) -> list[str]:
    """Split `text` into lower-case words at spaces, dashes and slashes. Of punctuation, inner apostrophes are kept."""
    plain_text = "".join("'" if character == "'" else _plain(character) for character in fold(text, turkish))
    words = [word.strip("'") for word in plain_text.split()]
    return [word for word in words if word]


def words_in_alphabet(text: str, alphabet: Container[str], turkish: bool, upper_case: bool) -> list[str]:
    """Split `text` into words, keeping every character that `alphabet` has, whether a capital or punctuation.

    Another letter takes the case or the Unicode form that `alphabet` has, and other punctuation is treated as in
    `plain_words`. With `upper_case`, a capital is preferred even where `alphabet` has the small letter too.
    """

    def has(characters: str) -> bool:
        return all(character in alphabet for character in characters)

    def convert(character: str) -> str:
        upper = _upper(character, turkish)
        forms = [upper, character] if upper_case else [character, upper]
        forms.append(fold(character, turkish))
        forms += [unicodedata.normalize("NFD", form) for form in forms]
        return next(filter(has, forms), _plain(character))

    words = []
    for written in text.split():
        if not has(written):
            written = unicodedata.normalize("NFC", written)
        words += "".join(map(convert, written)).split()
    return words


def fold(text: str, turkish: bool = False) -> str:
    """Remove the differences of case, of Unicode composition and between the two kinds of apostrophe."""
    # Python would turn the dotted capital into an i with a second dot.
    text = unicodedata.normalize("NFC", text).replace(_DOTTED_CAPITAL_I, "i")
    if turkish:
        text = text.replace("I", _DOTLESS_I)
    return text.lower().replace(_CURLY_APOSTROPHE, "'")


def is_turkish_text(texts: Iterable[str]) -> bool:
    """Return whether I is the capital of the dotless i in `texts`. A few Turkish names do not make it so."""
    text = unicodedata.normalize("NFC", " ".join(texts))
    num_turkish = text.count(_DOTLESS_I) + text.count(_DOTTED_CAPITAL_I)
    return 10 * num_turkish > text.count("i") + text.count("I")


def is_turkish_alphabet(alphabet: Iterable[str]) -> bool:
    """Return whether I is the capital of the dotless i in `alphabet`. One among other stray letters does not count."""
    letters = {token for token in alphabet if len(token) == 1 and token.isalpha() and not token.isascii()}
    if not letters & {_DOTLESS_I, _DOTTED_CAPITAL_I}:
        return False
    num_turkish = sum(fold(letter) in f"i{_TURKISH_LETTERS}" for letter in letters)
    return 2 * num_turkish > len(letters)


def is_silent(character: str) -> bool:
    """Return whether a character is punctuation that nobody says, or is invisible."""
    category = unicodedata.category(character)
    return (category.startswith("P") or category == "Cf") and character not in _SPOKEN_PUNCTUATION


def without_outer_punctuation(word: str) -> str:
    """Strip silent punctuation from both ends of a word."""
    return word.strip("".join(filter(is_silent, word)))


def _plain(character: str) -> str:
    """Turn a dash or a slash into a space, and drop other silent punctuation."""
    is_dash = unicodedata.category(character) == "Pd"
    if is_dash or character == "/":
        return " "
    return "" if is_silent(character) else character


def _upper(character: str, turkish: bool) -> str:
    return _DOTTED_CAPITAL_I if turkish and character == "i" else character.upper()
