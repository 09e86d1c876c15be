"""Build the graphs that the exact search goes through, which read frames and write words."""

import collections
import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jaxtyping import Float

from jaxprefix import automata
from jaxprefix.automata import Automaton
from jaxprefix.automata.arpa import BackoffModel
from jaxprefix.automata.buckets import bucket
from jaxprefix.errors import InputError
from jaxprefix.speech.batches import pad_rows
from jaxprefix.speech.config import Decoding
from jaxprefix.speech.units import Units
from jaxprefix.speech.vocabulary import spellable_words, token_sequences

__all__ = ["Grammar", "best_path"]

_GRAPH_FILE = "grammar.fst.txt"
_WORDS_FILE = "grammar.words.txt"
# Above this many frames times states, the search recomputes its backpointers in place of storing them all.
_MAX_BACKPOINTERS = 2**26


class Grammar(NamedTuple):
    """A decoding graph.

    Attributes:
        graph: A graph whose input labels are the model's output columns.
        words: The word that each output label stands for. The label 0 stands for no word.
    """

    graph: Automaton
    words: dict[int, str]

    @classmethod
    def of_words(cls, units: Units, words: Sequence[str], place: str, decode: Decoding) -> Self:
        """Accept any sequence of `words`, all of which are equally likely."""
        words = list(dict.fromkeys(words))
        arcs = [(0, 0, label, -math.log(len(words))) for label in range(len(words))]
        word_loop = Automaton.from_arcs(arcs, {0: 0.0}, {0: 0.0})
        return cls._of_word_graph(units, word_loop, words, place, decode)

    @classmethod
    def of_transcripts(cls, units: Units, transcripts: Sequence[Sequence[str]], order: int, decode: Decoding) -> Self:
        """Follow the unsmoothed word n-grams of `transcripts`."""
        words = sorted(set().union(*transcripts))
        labels = {word: label for label, word in enumerate(words)}
        sentences = []
        for transcript in transcripts:
            sentences.append([labels[word] for word in transcript])
        word_graph = automata.estimate_ngram(sentences, order)
        return cls._of_word_graph(units, word_graph, words, "data.train", decode)

    @classmethod
    def of_arpa(cls, units: Units, model: BackoffModel, decode: Decoding) -> Self:
        """Follow an ARPA model, leaving out the words that `units` cannot spell."""
        words = model.words
        spellable = set(spellable_words(units, model))
        word_graph = model.graph({word: label for label, word in enumerate(words)})
        left_out = [label for label, word in enumerate(words) if word not in spellable]
        is_left_out = np.isin(word_graph.labels, left_out)
        word_graph = word_graph.replace(weights=np.where(is_left_out, -np.inf, word_graph.weights))
        return cls._of_word_graph(units, word_graph, words, str(model.path), decode)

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

    def transcribe(self, scores: Float[np.ndarray, "T V"]) -> str:
        """Return the words of the best path. The text is empty if the graph has no path of this length."""
        outputs = best_path(self.graph, scores).outputs
        return " ".join(self.words[output] for output in outputs[outputs > 0].tolist())

    @classmethod
    def _of_word_graph(
        cls, units: Units, word_graph: Automaton, words: list[str], place: str, decode: Decoding
    ) -> Self:
        """Replace each arc of `word_graph`, whose labels index `words`, by a chain of arcs for each spelling."""
        word_arcs, initial, final = word_graph.to_arcs()

        # Arcs with the same word and the same target share their chains, which keeps an n-gram graph small.
        groups = collections.defaultdict(list)
        for arc in word_arcs:
            if arc.weight > -math.inf:
                groups[arc.label, arc.target].append(arc)

        # Any number of delimiters may stand between two words.
        delimiter = units.delimiter_id
        arcs: list[tuple] = [(state, state, delimiter) for state in range(word_graph.num_states)]

        new_states = itertools.count(word_graph.num_states)
        for (label, target), group in groups.items():
            for first_token, *later_tokens in token_sequences(units, words[label], place):
                chain = [next(new_states) for _ in later_tokens]
                chain.append(target)
                # The first token's arc carries the word's weight and its output label, which counts from 1.
                for arc in group:
                    weight = decode.lm_weight * arc.weight + decode.word_bonus
                    arcs.append((arc.source, chain[0], first_token, weight, label + 1))
                for position, token in enumerate(later_tokens):
                    arcs.append((chain[position], chain[position + 1], token))

        scaled_final = {state: decode.lm_weight * weight for state, weight in final.items()}
        token_graph = Automaton.from_arcs(arcs, initial, scaled_final)
        return cls(units.over_frames(token_graph), dict(enumerate(words, start=1)))


def best_path(graph: Automaton, scores: Float[np.ndarray, "T V"]) -> Any:
    """Run `automata.viterbi` on one recording, and return its result on the host, without the batch's axis."""
    num_frames = len(scores)
    padded, lengths = pad_rows([scores], 1, bucket(num_frames, per_doubling=2, smallest=64))
    best = automata.viterbi(graph, padded, lengths, low_memory=num_frames * graph.num_states > _MAX_BACKPOINTERS)
    score, labels, outputs, states = jax.tree.map(lambda field: np.asarray(field)[0], best)
    return type(best)(score, labels[:num_frames], outputs[:num_frames], states[:num_frames])
