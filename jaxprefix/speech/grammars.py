"""Build the graphs that decoding searches, which read frames and write words."""

import collections
import itertools
import logging
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from jaxprefix import automata
from jaxprefix.automata import Automaton
from jaxprefix.automata.arpa import BackoffModel
from jaxprefix.automata.lines import read_lines
from jaxprefix.data.files import read_choices
from jaxprefix.errors import InputError
from jaxprefix.speech.units import Units

__all__ = ["Grammar"]

logger = logging.getLogger(__name__)

_GRAPH_FILE = "grammar.fst.txt"
_WORDS_FILE = "grammar.words.txt"


class Grammar(NamedTuple):
    """A decoding graph.

    Attributes:
        graph: A graph whose input labels are the model's output columns.
        words: The word that each output label stands for. The label 0 stands for no word.
    """

    graph: Automaton
    words: dict[int, str]

    @classmethod
    def of_words(cls, units: Units, words: Sequence[str], place: str, lm_weight: float) -> Self:
        """Accept any sequence of `words`, all of which are equally likely."""
        words = list(dict.fromkeys(words))
        arcs = [(0, 0, label, -math.log(len(words))) for label in range(len(words))]
        word_loop = Automaton.from_arcs(arcs, {0: 0.0}, {0: 0.0})
        return cls._of_word_graph(units, word_loop, words, place, lm_weight)

    @classmethod
    def of_word_list(cls, units: Units, path: str, lm_weight: float) -> Self:
        """Accept any sequence of the words in a file. A word that cannot be spelled is reported with its line."""
        words = []
        for entry in read_choices(path):
            words += str(entry).split()
        first_places: dict[str, str] = {}
        for line in read_lines(path):
            for word in line.text.split():
                first_places.setdefault(word, f"{path}:{line.number}")
        for word in words:
            _spellings_by_part(units, word, first_places.get(word, path))
        return cls.of_words(units, words, path, lm_weight)

    @classmethod
    def of_transcripts(cls, units: Units, transcripts: Sequence[Sequence[str]], order: int, lm_weight: float) -> Self:
        """Follow the unsmoothed word n-grams of `transcripts`."""
        words = sorted(set().union(*transcripts))
        labels = {word: label for label, word in enumerate(words)}
        sentences = []
        for transcript in transcripts:
            sentences.append([labels[word] for word in transcript])
        word_graph = automata.estimate_ngram(sentences, order)
        return cls._of_word_graph(units, word_graph, words, "data.train", lm_weight)

    @classmethod
    def of_arpa(cls, units: Units, path: str | Path, lm_weight: float) -> Self:
        """Follow an ARPA model, leaving out the words that `units` cannot spell, such as a marker for noise."""
        arpa = BackoffModel.read(path, for_graph=True)
        words = arpa.words
        word_graph = arpa.graph({word: label for label, word in enumerate(words)})

        errors: dict[int, InputError] = {}
        for label, word in enumerate(words):
            try:
                _spellings_by_part(units, word, arpa.unigrams[word].place)
            except InputError as error:
                errors[label] = error
        if errors:
            first_error = errors[min(errors)]
            # If most words cannot be spelled, the ARPA model was probably made for another lexicon or alphabet.
            if 2 * len(errors) > len(words):
                raise InputError(
                    f"{len(errors)} of the {len(words)} words in {path} cannot be spelled with this model's tokens. "
                    f"The first is at {first_error}"
                )
            logger.warning(
                "Leaving out %d of %d words, which cannot be spelled with this model's tokens. The first is at %s",
                len(errors),
                len(words),
                first_error,
            )

        is_left_out = np.isin(word_graph.labels, list(errors))
        word_graph = word_graph.replace(weights=np.where(is_left_out, -np.inf, word_graph.weights))
        return cls._of_word_graph(units, word_graph, words, str(path), lm_weight)

    @classmethod
    def read(cls, units: Units, graph_file: str | Path, words_file: str | Path) -> Self:
        """Read OpenFst text with numbers for labels, and the symbol table of its outputs."""
        words = {label: word for word, label in automata.read_symbols(words_file).items()}
        graph = units.read_graph(graph_file)
        unknown_labels = set(graph.outputs.tolist()) - {0, *words}
        if unknown_labels:
            raise InputError(f"{graph_file}: the output label {min(unknown_labels)} is not in {words_file}.")
        return cls(graph, words)

    @classmethod
    def load(cls, units: Units, folder: Path) -> Self | None:
        """Read the grammar that was saved with a model, or return None if there is none."""
        if not (folder / _GRAPH_FILE).exists():
            return None
        return cls.read(units, folder / _GRAPH_FILE, folder / _WORDS_FILE)

    @staticmethod
    def save(grammar: "Grammar | None", folder: Path) -> None:
        """Replace the grammar in a model's folder, or remove it if `grammar` is None."""
        (folder / _GRAPH_FILE).unlink(missing_ok=True)
        if grammar is not None:
            automata.write_openfst(grammar.graph, folder / _GRAPH_FILE)
            automata.write_symbols({word: label for label, word in grammar.words.items()}, folder / _WORDS_FILE)

    @classmethod
    def _of_word_graph(
        cls, units: Units, word_graph: Automaton, words: list[str], place: str, lm_weight: float
    ) -> Self:
        """Replace each arc of `word_graph`, whose labels index `words`, by a chain of arcs for each spelling."""
        word_arcs, initial, final = word_graph.to_arcs()

        # Arcs with the same word and the same target share their chains, which keeps an n-gram graph small.
        groups = collections.defaultdict(list)
        for arc in word_arcs:
            if arc.weight > -math.inf:
                groups[arc.label, arc.target].append(arc)

        # Any number of delimiters may stand between two words.
        delimiter = units.tokens[units.delimiter]
        arcs: list[tuple] = [(state, state, delimiter) for state in range(word_graph.num_states)]

        new_states = itertools.count(word_graph.num_states)
        for (label, target), group in groups.items():
            for first_token, *later_tokens in _token_sequences(units, words[label], place):
                chain = [next(new_states) for _ in later_tokens]
                chain.append(target)
                # The first token's arc carries the word's weight and its output label, which counts from 1.
                for arc in group:
                    arcs.append((arc.source, chain[0], first_token, lm_weight * arc.weight, label + 1))
                for position, token in enumerate(later_tokens):
                    arcs.append((chain[position], chain[position + 1], token))

        scaled_final = {state: lm_weight * weight for state, weight in final.items()}
        token_graph = Automaton.from_arcs(arcs, initial, scaled_final)
        return cls(units.over_frames(token_graph), dict(enumerate(words, start=1)))


def _token_sequences(units: Units, word: str, place: str) -> Iterator[list[int]]:
    """Yield every token sequence that spells `word`: one for each choice of a spelling for each of its parts."""
    for first_part, *later_parts in itertools.product(*_spellings_by_part(units, word, place)):
        tokens = list(first_part)
        for part in later_parts:
            if units.spells:
                tokens.append(units.tokens[units.delimiter])
            tokens += part
        yield tokens


def _spellings_by_part(units: Units, word: str, place: str) -> list[list[list[int]]]:
    """Return the spellings of each part of `word`, or raise `InputError`. A word such as `ill-bred` has two parts."""
    parts = units.words(word)
    if not parts:
        raise InputError(f"{place}: {word!r} has nothing to pronounce.")
    return [units.spellings(part, place) for part in parts]
