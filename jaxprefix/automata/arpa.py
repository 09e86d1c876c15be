"""Back-off language models in the ARPA format."""

import collections
import math
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Self

from jaxprefix.automata.arcs import check_size
from jaxprefix.automata.automaton import Automaton
from jaxprefix.automata.lines import Line, PathLike, naming, read_lines
from jaxprefix.automata.reachable import explore
from jaxprefix.errors import InputError

__all__ = ["END", "START", "BackoffModel", "Words", "longest_known_suffix", "read_arpa"]

Words = tuple[str, ...]

START = "<s>"
END = "</s>"
_LOG10_TO_LN = math.log(10)


def read_arpa(path: PathLike, tokens: Mapping[str, int]) -> Automaton:
    r"""Read an ARPA language model as a deterministic graph over its words.

    Backing off is worked out exactly, so each sentence has one path and each history has an arc for every word. The
    usual back-off epsilons would add paths that the model does not have. The graph grows with the number of histories
    times the number of words, which suits phones, tokens and small vocabularies. To decode with a larger model, give
    its file to `speech.load`, which searches it with a beam.

    Args:
        path: The ARPA file, as UTF-8 text. It may be compressed, with a name that ends in `.gz`.
        tokens: The label of each word. Only `<s>`, `</s>` and `<unk>` may be missing. An arc's output label is its
            label plus one.

    Example:
        >>> lines = ["\\data\\", "ngram 1=3", "\\1-grams:", "-99 <s>", "-1 </s>", "-1 yes", "\\end\\"]
        >>> _ = Path("model.arpa").write_text("\n".join(lines))
        >>> arcs, initial, final = automata.read_arpa("model.arpa", {"yes": 0}).to_arcs()
        >>> [(arc.label, round(float(np.exp(arc.weight)), 3)) for arc in arcs]
        [(0, 0.1)]
    """
    return BackoffModel.read(path, for_graph=True).graph(tokens)


class BackoffModel(NamedTuple):
    """The contents of an ARPA file, with its weights converted to natural logarithms.

    Attributes:
        path: The file, for error messages.
        weights: The log-probability of each n-gram.
        backoffs: The back-off weight of each history. Weights of 0 and those of the highest order have no effect, and
            are left out.
        unigrams: The file and the line that list each word.
    """

    path: PathLike
    weights: dict[Words, float]
    backoffs: dict[Words, float]
    unigrams: dict[str, str]

    @classmethod
    def read(cls, path: PathLike, *, for_graph: bool = False) -> Self:
        """Parse an ARPA file. With `for_graph`, stop as soon as the model proves too large for `graph`."""
        lines = read_lines(path)
        # This search consumes the lines up to \data\, which are free text.
        if not any(_as_heading(line) == "\\data\\" for line in lines):
            raise InputError(f"{path}: there is no \\data\\ line, so this is not an ARPA file.")

        model = cls(path, weights={}, backoffs={}, unigrams={})
        declared_counts: dict[int, int] = {}
        order = 0  # The order of the section that is being read, or 0 in the header.
        for line in lines:
            heading = _as_heading(line) if line.fields[0].startswith("\\") else ""
            if heading == "\\end\\":
                model._check_counts(declared_counts, line)
                if END not in model.unigrams:
                    raise InputError(f"{path}: the model has no unigram {END}, so no sentence can end.")
                return model
            section = heading and re.fullmatch(r"\\([0-9]{1,2})-grams:", heading)
            if section:
                order += 1
                if int(section[1]) != order or order not in declared_counts:
                    raise line.error(f"the section {heading} is out of order, or the header does not declare it.")
                if for_graph:
                    model._check_size(1 + len(model.backoffs), len(model.words))
            elif order > 0:
                model._add(line, order, is_highest=order + 1 not in declared_counts)
            else:
                declared_order, count = _declaration(line)
                declared_counts[declared_order] = count
        raise InputError(f"{path}: there is no \\end\\ line, so the file has been cut short.")

    @classmethod
    def uniform(cls, words: Sequence[str], path: PathLike) -> Self:
        """Make the model in which all of `words` are equally likely, and a sentence may end anywhere at no cost."""
        weights: dict[Words, float] = {(word,): -math.log(len(words)) for word in words}
        weights[END,] = 0.0
        return cls(path, weights, backoffs={}, unigrams=dict.fromkeys([*words, END], str(path)))

    def write(self, path: Path) -> None:
        """Write the model as an ARPA file."""
        by_order = collections.defaultdict(list)
        for ngram in self.weights:
            by_order[len(ngram)].append(ngram)
        orders = range(1, max(by_order) + 1)
        with path.open("w", encoding="utf-8") as file:
            print("\\data\\", file=file)
            for order in orders:
                print(f"ngram {order}={len(by_order[order])}", file=file)
            for order in orders:
                print(f"\n\\{order}-grams:", file=file)
                for ngram in by_order[order]:
                    fields = [str(self.weights[ngram] / _LOG10_TO_LN), " ".join(ngram)]
                    if ngram in self.backoffs:
                        fields.append(str(self.backoffs[ngram] / _LOG10_TO_LN))
                    print("\t".join(fields), file=file)
            print("\n\\end\\", file=file)

    @property
    def words(self) -> list[str]:
        """The vocabulary, without `<s>`, `</s>` and `<unk>`."""
        return [word for word in self.unigrams if word not in (START, END) and word.lower() != "<unk>"]

    def graph(self, tokens: Mapping[str, int]) -> Automaton:
        """Build the graph that `read_arpa` describes. Each of its states is a history."""
        # Unlike `self.words`, this list includes <unk> if `tokens` gives it a label.
        words = [word for word in self.unigrams if word in tokens and word not in (START, END)]
        for word in self.words + words:
            if tokens.get(word, -1) < 0:
                raise InputError(f"{self.unigrams[word]}: the word {word!r} has no column in tokens.")
        histories = self.histories()
        self._check_size(len(histories), len(words))

        def follow(history: Words) -> tuple[float, list[tuple]]:
            arcs = []
            for word in words:
                target = longest_known_suffix((*history, word), histories)
                label = tokens[word]
                arcs.append((target, label, self.weight(history, word), label + 1))
            return self.weight(history, END), arcs

        with naming(self.path):
            return explore({longest_known_suffix((START,), histories): 0.0}, follow)

    def histories(self) -> set[Words]:
        """Collect every history that can change the probability of the next word."""
        histories: set[Words] = {()}
        # A file may list an n-gram without listing its prefixes.
        for ngram in self.weights:
            prefix = ngram[:-1]
            while prefix not in histories:
                histories.add(prefix)
                prefix = prefix[:-1]
        histories.update(self.backoffs)
        return histories

    def weight(self, history: Words, word: str) -> float:
        """Compute the log-probability of `word` after `history`, backing off to shorter histories as needed."""
        ngram = (*history, word)
        if ngram in self.weights:
            return self.weights[ngram]
        if not history:
            return -math.inf
        return self.backoffs.get(history, 0.0) + self.weight(history[1:], word)

    def _add(self, line: Line, order: int, *, is_highest: bool) -> None:
        """Store the n-gram on a line of the form `probability word ... [back-off]`."""
        if len(line.fields) not in (order + 1, order + 2):
            raise line.error(
                f"expected a probability, {order} words and an optional back-off weight, "
                f"but the line has {len(line.fields)} fields."
            )
        # Interning stores each word once, and not once for each of its n-grams.
        ngram = tuple(map(sys.intern, line.fields[1 : order + 1]))
        if ngram in self.weights:
            raise line.error(f"the n-gram {' '.join(ngram)!r} is listed twice.")
        if order == 1:
            self.unigrams[ngram[0]] = line.place
        for word in ngram:
            if word not in self.unigrams:
                raise line.error(f"the word {word!r} is not among the unigrams.")
        self.weights[ngram] = line.weight(0, _LOG10_TO_LN)
        backoff = line.weight(order + 1, _LOG10_TO_LN)
        if backoff != 0 and not is_highest:
            self.backoffs[ngram] = backoff

    def _check_counts(self, declared_counts: Mapping[int, int], end: Line) -> None:
        found = collections.Counter(map(len, self.weights))
        for order, count in declared_counts.items():
            if found[order] != count:
                raise end.error(f"the header declares {count} {order}-grams, but the file has {found[order]}.")

    def _check_size(self, histories: int, words: int) -> None:
        with naming(self.path):
            check_size(histories * words, f"A model of {histories:,} histories and {words:,} words")


def longest_known_suffix(words: Words, histories: set[Words]) -> Words:
    """Drop words from the start of `words` until they are one of a model's `histories`."""
    while words not in histories:
        words = words[1:]
    return words


def _as_heading(line: Line) -> str:
    """Return a line in lower case and without spaces, since toolkits differ in both."""
    return "".join(line.fields).lower()


def _declaration(line: Line) -> tuple[int, int]:
    """Parse a header line `ngram order=count`."""
    match = re.fullmatch(r"ngram([0-9]{1,2})=([0-9]{1,18})", _as_heading(line))
    if not match:
        raise line.error("a line of the header must be 'ngram N=count' or '\\1-grams:'.")
    return int(match[1]), int(match[2])
