"""Back-off language models in the ARPA format."""

import collections
import math
import re
from collections.abc import Mapping
from typing import NamedTuple, Self

from jaxprefix.automata.arcs import check_size
from jaxprefix.automata.automaton import Automaton
from jaxprefix.automata.lines import Line, PathLike, naming, read_lines
from jaxprefix.automata.reachable import explore
from jaxprefix.errors import InputError

__all__ = ["BackoffModel", "read_arpa"]

Words = tuple[str, ...]
_START, _END = "<s>", "</s>"


def read_arpa(path: PathLike, tokens: Mapping[str, int]) -> Automaton:
    """Read a model as a deterministic graph whose labels are `tokens[word]` and whose outputs are those plus one.

    Backing off is worked out exactly, so a sentence has one path, and each history has an arc for every word. Back-off
    epsilons would add paths that the model does not have. `tokens` must hold every word but `<s>`, `</s>` and `<unk>`.
    """
    return BackoffModel.read(path).graph(tokens)


class BackoffModel(NamedTuple):
    """The contents of an ARPA file, as natural logarithms.

    Attributes:
        backoffs: Only those weights that can apply.
        unigrams: The line that lists each word.
    """

    path: PathLike
    weights: dict[Words, float]
    backoffs: dict[Words, float]
    unigrams: dict[str, Line]

    @classmethod
    def read(cls, path: PathLike) -> Self:
        lines = read_lines(path)
        if not any("".join(line.fields).lower() == "\\data\\" for line in lines):
            raise InputError(f"{path}: no \\data\\ line, so this is not an ARPA file")
        model, declared, order = cls(path, {}, {}, {}), dict[int, int](), 0
        for line in lines:
            text = "".join(line.fields).lower()
            if text == "\\end\\":
                model._check_counts(declared, line)
                return model
            if section := re.fullmatch(r"\\([0-9]{1,2})-grams:", text):
                order += 1
                if int(section[1]) != order or order not in declared:
                    raise line.error(f"section {text} is out of order, or the header does not declare it")
                # A large model is refused after its unigrams, with most of the file still to be parsed.
                model._check_size(1 + len(model.backoffs), len(model.words))
            elif order:
                model._add(line, order, is_highest=order + 1 not in declared)
            elif count := re.fullmatch(r"ngram([0-9]{1,2})=([0-9]{1,18})", text):
                declared[int(count[1])] = int(count[2])
            else:
                raise line.error("expected 'ngram N=count' or '\\1-grams:'")
        raise InputError(f"{path}: no \\end\\ line; the file is cut short")

    @property
    def words(self) -> list[str]:
        """The vocabulary, less `<s>`, `</s>` and `<unk>`."""
        return [word for word in self.unigrams if word not in (_START, _END) and word.lower() != "<unk>"]

    def graph(self, tokens: Mapping[str, int]) -> Automaton:
        """The graph that `read_arpa` describes."""
        words = [word for word in self.unigrams if word in tokens and word not in (_START, _END)]
        for word in (*self.words, *words):
            if tokens.get(word, -1) < 0:
                raise self.unigrams[word].error(f"{word!r} has no column in tokens")
        if _END not in self.unigrams:
            raise InputError(f"{self.path}: the model has no unigram {_END}, so no sentence can end")
        # A file may list an n-gram without its prefixes.
        histories = {(), *self.backoffs, *(gram[:n] for gram in self.weights for n in range(len(gram)))}
        self._check_size(len(histories), len(words))

        def remembered(history: Words) -> Words:
            return history if history in histories else remembered(history[1:])

        def follow(history: Words) -> tuple[float, list[tuple]]:
            arcs = [(remembered((*history, w)), tokens[w], self._weight(history, w), tokens[w] + 1) for w in words]
            return self._weight(history, _END), arcs

        with naming(self.path):
            return explore({remembered((_START,)): 0.0}, follow)

    def _weight(self, history: Words, word: str) -> float:
        if (*history, word) in self.weights:
            return self.weights[*history, word]
        return self.backoffs.get(history, 0.0) + self._weight(history[1:], word) if history else -math.inf

    def _add(self, line: Line, order: int, *, is_highest: bool) -> None:
        if len(line.fields) not in (order + 1, order + 2):
            expected = f"a probability, {order} words and perhaps a back-off"
            raise line.error(f"expected {expected}, got {len(line.fields)} fields")
        gram = tuple(line.fields[1 : order + 1])
        if gram in self.weights:
            raise line.error(f"the n-gram {' '.join(gram)!r} is listed twice")
        if order == 1:
            self.unigrams[gram[0]] = line
        if unknown := [word for word in gram if word not in self.unigrams]:
            raise line.error(f"{unknown[0]!r} is not among the unigrams")
        self.weights[gram] = line.weight(0, math.log(10))
        if (backoff := line.weight(order + 1, math.log(10))) and not is_highest:
            self.backoffs[gram] = backoff

    def _check_counts(self, declared: Mapping[int, int], end: Line) -> None:
        found = collections.Counter(map(len, self.weights))
        for order, count in declared.items():
            if found[order] != count:
                raise end.error(f"the header declares {count} {order}-grams, but the file has {found[order]}")

    def _check_size(self, histories: int, words: int) -> None:
        with naming(self.path):
            check_size(histories * words, f"a model of {histories:,} histories and {words:,} words")
