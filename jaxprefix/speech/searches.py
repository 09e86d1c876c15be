"""Choose the search that the decoding options ask for: the exact one through a graph, or a beam search."""

from pathlib import Path

from jaxprefix.automata.arcs import MAX_ARCS
from jaxprefix.automata.arpa import BackoffModel
from jaxprefix.speech.beam_search import BeamSearch, has_beam_search
from jaxprefix.speech.config import Decoding
from jaxprefix.speech.grammars import Grammar
from jaxprefix.speech.units import Units
from jaxprefix.speech.vocabulary import read_word_list

__all__ = ["DEFAULT_BEAM", "Search", "load_search", "named_search", "save_search", "word_loop"]

Search = Grammar | BeamSearch

DEFAULT_BEAM = 100
# The exact search has an arc for every word after every history. With more, it takes longer than the audio lasts.
_MAX_EXACT_WORD_ARCS = 250_000


def named_search(units: Units, decode: Decoding) -> Search | None:
    """Build the search through the files that `decode` names, or return None if it names none."""
    if decode.graph and decode.words:
        return Grammar.read(units, decode.graph, decode.words)
    if decode.words:
        return word_loop(units, read_word_list(units, decode.words), decode.words, decode)
    if not decode.arpa:
        return None
    model = BackoffModel.read(decode.arpa, for_graph=decode.beam == 0)
    beam = _default_beam(model) if decode.beam is None else decode.beam
    if beam:
        return BeamSearch(units, model, beam, decode.lm_weight, decode.word_bonus)
    return Grammar.of_arpa(units, model, decode)


def word_loop(units: Units, words: list[str], place: str, decode: Decoding) -> Search:
    """Build the search for any sequence of `words`, all of which are equally likely."""
    if decode.beam:
        return BeamSearch(units, BackoffModel.uniform(words, place), decode.beam, decode.lm_weight, decode.word_bonus)
    return Grammar.of_words(units, words, place, decode)


def load_search(units: Units, folder: Path) -> Search | None:
    """Read the search that was saved with a model, or return None if there is none."""
    return BeamSearch.load(units, folder) or Grammar.load(units, folder)


def save_search(search: Search | None, folder: Path) -> None:
    """Replace the search in a model's folder, or remove it if `search` is None."""
    Grammar.save(search if isinstance(search, Grammar) else None, folder)
    BeamSearch.save(search if isinstance(search, BeamSearch) else None, folder)


def _default_beam(model: BackoffModel) -> int:
    """Return 0 for a model that suits the exact search. Without a beam search, any model that fits a graph does."""
    limit = _MAX_EXACT_WORD_ARCS if has_beam_search() else MAX_ARCS
    num_word_arcs = len(model.histories()) * len(model.words)
    return DEFAULT_BEAM if num_word_arcs > limit else 0
