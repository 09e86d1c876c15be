"""Back-off language models in the ARPA format."""

import collections
import math
import re
from collections.abc import Mapping

from jaxprefix.automata.arcs import check_size
from jaxprefix.automata.automaton import Automaton
from jaxprefix.automata.lines import Line, PathLike, naming, read_lines
from jaxprefix.automata.reachable import explore
from jaxprefix.errors import InputError

Words = tuple[str, ...]
_START, _END = "<s>", "</s>"


def read_arpa(path: PathLike, tokens: Mapping[str, int]) -> Automaton:
    """Read a model as a deterministic graph whose labels are `tokens[word]` and whose outputs are those plus one.

    Backing off is worked out exactly, so a sentence has one path, and each history has an arc for every word. Back-off
    epsilons would add paths that the model does not have. `tokens` must hold every word but `<s>`, `</s>` and `<unk>`.
    """
    weights, backoffs = _read_ngrams(path, tokens)
    words = [gram[0] for gram in weights if len(gram) == 1 and gram[0] in tokens and gram[0] not in (_START, _END)]
    # A file may list an n-gram without its prefixes.
    histories = {(), *backoffs, *(gram[:n] for gram in weights for n in range(len(gram)))}

    def weight(history: Words, word: str) -> float:
        if (*history, word) in weights:
            return weights[*history, word]
        return backoffs.get(history, 0.0) + weight(history[1:], word) if history else -math.inf

    def remembered(history: Words) -> Words:
        return history if history in histories else remembered(history[1:])

    def follow(history: Words) -> tuple[float, list[tuple]]:
        arcs = [(remembered((*history, word)), tokens[word], weight(history, word), tokens[word] + 1) for word in words]
        return weight(history, _END), arcs

    with naming(path):
        if (_END,) not in weights:
            raise InputError(f"the model has no unigram {_END}, so no sentence can end")
        check_size(len(histories) * len(words), f"a model of {len(histories):,} histories and {len(words):,} words")
        return explore({remembered((_START,)): 0.0}, follow)


def read_vocabulary(path: PathLike) -> list[str]:
    """The model's words, less `<s>`, `</s>` and `<unk>`."""
    unigrams = (gram[0] for gram in _read_ngrams(path, None)[0] if len(gram) == 1)
    return [word for word in unigrams if word not in (_START, _END) and word.lower() != "<unk>"]


def _read_ngrams(path: PathLike, tokens: Mapping[str, int] | None) -> tuple[dict[Words, float], dict[Words, float]]:
    """The natural logarithms of the probabilities, and of those back-off weights that can apply."""
    lines = read_lines(path)
    if not any(line.fields == ["\\data\\"] for line in lines):
        raise InputError(f"{path}: no \\data\\ line, so this is not an ARPA file")
    declared: dict[int, int] = {}
    weights: dict[Words, float] = {}
    backoffs: dict[Words, float] = {}
    order = 0
    for line in lines:
        text = "".join(line.fields)
        if text == "\\end\\":
            found = collections.Counter(map(len, weights))
            for n in (n for n in declared if found[n] != declared[n]):
                raise line.error(f"the header declares {declared[n]} {n}-grams, but the file has {found[n]}")
            return weights, backoffs
        if section := re.fullmatch(r"\\([0-9]{1,2})-grams:", text):
            order += 1
            if int(section[1]) != order or order not in declared:
                raise line.error(f"section {text} is out of order, or the header does not declare it")
        elif order:
            gram = _checked_ngram(line, order, weights, tokens)
            weights[gram] = line.weight(0, math.log(10))
            if (backoff := line.weight(order + 1, math.log(10))) and order + 1 in declared:
                backoffs[gram] = backoff
        elif count := re.fullmatch(r"ngram([0-9]{1,2})=([0-9]{1,18})", text):
            declared[int(count[1])] = int(count[2])
        else:
            raise line.error("expected 'ngram N=count' or '\\1-grams:'")
    raise InputError(f"{path}: no \\end\\ line; the file is cut short")


def _checked_ngram(line: Line, order: int, known: Mapping[Words, float], tokens: Mapping[str, int] | None) -> Words:
    if len(line.fields) not in (order + 1, order + 2):
        raise line.error(f"expected a probability, {order} words and perhaps a back-off, got {len(line.fields)} fields")
    gram = tuple(line.fields[1 : order + 1])
    if gram in known:
        raise line.error(f"the n-gram {' '.join(gram)!r} is listed twice")
    for word in gram:
        if order > 1 and (word,) not in known:
            raise line.error(f"{word!r} is not among the unigrams")
        if (
            tokens is not None
            and word not in (_START, _END)
            and tokens.get(word, 0 if word.lower() == "<unk>" else -1) < 0
        ):
            raise line.error(f"{word!r} has no column in tokens")
    return gram
