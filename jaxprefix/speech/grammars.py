"""The graphs that recognition searches: frames in, words out."""

import collections
import itertools
import logging
import math
from collections.abc import Sequence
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

_GRAPH, _WORDS = "grammar.fst.txt", "grammar.words.txt"


class Grammar(NamedTuple):
    """A graph over a model's columns, and the word of each of its output labels."""

    graph: Automaton
    words: dict[int, str]

    @classmethod
    def of_words(cls, units: Units, words: Sequence[str], place: str, lm_weight: float) -> Self:
        """Any sequence of `words`, which are equally likely."""
        words = list(dict.fromkeys(words))
        loop = Automaton.from_arcs([(0, 0, n, -math.log(len(words))) for n in range(len(words))], {0: 0.0}, {0: 0.0})
        return cls._spell(units, loop, words, place, lm_weight)

    @classmethod
    def of_word_list(cls, units: Units, path: str, lm_weight: float) -> Self:
        """Any sequence of the words in a file. One that cannot be said is named with its line."""
        words = [word for item in read_choices(path) for word in str(item).split()]
        lines = {word: line.number for line in reversed([*read_lines(path)]) for word in line.text.split()}
        for word in words:
            _parts(units, word, f"{path}:{lines[word]}" if word in lines else path)
        return cls.of_words(units, words, path, lm_weight)

    @classmethod
    def of_transcripts(cls, units: Units, transcripts: Sequence[Sequence[str]], order: int, lm_weight: float) -> Self:
        """The unsmoothed n-grams of `transcripts`."""
        numbers = {word: n for n, word in enumerate(sorted(set().union(*transcripts)))}
        model = automata.estimate_ngram([[numbers[word] for word in words] for words in transcripts], order)
        return cls._spell(units, model, list(numbers), "data.train", lm_weight)

    @classmethod
    def of_arpa(cls, units: Units, path: str | Path, lm_weight: float) -> Self:
        """A model's sentences, less those with a word that `units` cannot say, such as a marker for noise."""
        arpa = BackoffModel.read(path)
        words, faults = arpa.words, dict[int, InputError]()
        model = arpa.graph({word: n for n, word in enumerate(words)})
        for number, word in enumerate(words):
            try:
                _parts(units, word, arpa.unigrams[word].place)
            except InputError as error:
                faults[number] = error
        first = next(iter(faults.values()), None)
        if len(faults) * 2 > len(words):
            raise InputError(f"{first} So it is for {len(faults)} of the {len(words)} words.")
        if faults:
            logger.warning("Leaving out %d of %d words, as in %s", len(faults), len(words), first)
        sayable = model.replace(weights=np.where(np.isin(model.labels, list(faults)), -np.inf, model.weights))
        return cls._spell(units, sayable, words, str(path), lm_weight)

    @classmethod
    def read(cls, units: Units, graph_file: str | Path, words_file: str | Path) -> Self:
        """Read OpenFst text with numbers for labels, and the symbol table of its outputs."""
        words = {number: word for word, number in automata.read_symbols(words_file).items()}
        graph = units.read_graph(graph_file)
        if unnamed := set(graph.outputs.tolist()) - {0, *words}:
            raise InputError(f"{graph_file}: the output label {min(unnamed)} is not in {words_file}.")
        return cls(graph, words)

    @classmethod
    def load(cls, units: Units, folder: Path) -> Self | None:
        """The grammar that was saved with a model, if any."""
        return cls.read(units, folder / _GRAPH, folder / _WORDS) if (folder / _GRAPH).exists() else None

    @staticmethod
    def save(grammar: "Grammar | None", folder: Path) -> None:
        (folder / _GRAPH).unlink(missing_ok=True)
        if grammar:
            automata.write_openfst(grammar.graph, folder / _GRAPH)
            automata.write_symbols({word: number for number, word in grammar.words.items()}, folder / _WORDS)

    @classmethod
    def _spell(cls, units: Units, model: Automaton, words: list[str], place: str, lm_weight: float) -> Self:
        """Spell out each arc of `model`, a graph over `words`. Arcs with one word and target share their tokens."""
        word_arcs, initial, final = model.to_arcs()
        entering = collections.defaultdict(list)
        for arc in word_arcs:
            if arc.weight > -math.inf:
                entering[arc.label, arc.target].append(arc)
        fresh = itertools.count(model.num_states)
        arcs: list[tuple] = [(state, state, units.tokens[units.delimiter]) for state in range(model.num_states)]
        for (word, target), group in entering.items():
            between = [units.tokens[units.delimiter]] if units.spells else []
            for way in itertools.product(*_parts(units, words[word], place)):
                first, *rest = [token for part in way for token in (*between, *part)][len(between) :]
                states = [*itertools.islice(fresh, len(rest)), target]
                arcs += [(arc.source, states[0], first, lm_weight * arc.weight, word + 1) for arc in group]
                arcs += zip(states, states[1:], rest, strict=False)
        tokens = Automaton.from_arcs(arcs, initial, {state: lm_weight * weight for state, weight in final.items()})
        return cls(units.over_frames(tokens), dict(enumerate(words, start=1)))


def _parts(units: Units, word: str, place: str) -> list[list[list[int]]]:
    """The spellings of each part of a word; one with a dash may have several."""
    if parts := [units.spellings(part, place) for part in units.words(word)]:
        return parts
    raise InputError(f"{place}: {word!r} has nothing to pronounce.")
