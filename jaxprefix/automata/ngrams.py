"""N-gram models estimated from transcripts, as deterministic graphs over tokens."""

import collections
import math
from collections.abc import Iterable, Iterator

from jaxprefix.automata.arcs import by_source
from jaxprefix.automata.automaton import Automaton
from jaxprefix.automata.reachable import explore
from jaxprefix.automata.topologies import Tokens, token_arcs, token_ids
from jaxprefix.errors import InputError

__all__ = ["estimate_ngram"]

History = tuple[int, ...]

# These mark the start and the end of a transcript. Real tokens are never negative.
_START = -1
_END = -2


def estimate_ngram(transcripts: Iterable[Tokens], order: int = 2) -> Automaton:
    """Estimate the maximum-likelihood n-gram model of some transcripts, as a deterministic graph over tokens.

    The model is not smoothed, which keeps an LF-MMI denominator small. A sequence that contains an unseen n-gram
    therefore has no path. An arc's output label is its token plus one.

    Args:
        transcripts: Sequences of token ids. A transcript may also be a graph in which every arc leads to a higher
            state, such as `pronounce` returns. Each of its paths then counts in proportion to its weight.
        order: The length of the n-grams, such as 2 for a bigram model.

    Example:
        >>> arcs, initial, final = automata.estimate_ngram([[0], [1], [1], [1]], order=2).to_arcs()
        >>> [(arc.label, round(float(np.exp(arc.weight)), 2)) for arc in arcs]
        [(0, 0.25), (1, 0.75)]
    """
    if order < 1:
        raise InputError(f"order must be at least 1, but it is {order}.")

    start = (_START,) * (order - 1)
    counts: dict[History, dict[int, float]] = collections.defaultdict(lambda: collections.defaultdict(float))
    for index, transcript in enumerate(transcripts):
        for history, token, count in _ngram_counts(transcript, start, f"Transcript {index}"):
            counts[history][token] += count
    if not counts:
        raise InputError("An n-gram model needs at least one transcript.")

    def follow(history: History) -> tuple[float, list[tuple]]:
        total = sum(counts[history].values())
        final_weight = -math.inf
        arcs = []
        for token, count in sorted(counts[history].items()):
            weight = math.log(count / total)
            if token == _END:
                final_weight = weight
            else:
                arcs.append((_next_history(history, token), token, weight, token + 1))
        return final_weight, arcs

    return explore({start: 0.0}, follow)


def _next_history(history: History, token: int) -> History:
    return (*history, token)[1:]


def _ngram_counts(transcript: Tokens, start: History, name: str) -> Iterator[tuple[History, int, float]]:
    """Yield each history, the token that follows it and their expected count, by forward-backward over the states."""
    if not isinstance(transcript, Automaton):
        transcript = token_ids(transcript, name)
    arcs, initial, final = token_arcs(transcript)
    if any(arc.target <= arc.source for arc in arcs):
        raise InputError(f"{name}: every arc of a transcript's graph must lead to a higher state.")
    leaving = by_source(arcs)
    states = sorted({*initial, *final, *leaving})

    # beta[state] is the probability of the paths from the state to a final state.
    beta: dict[int, float] = collections.defaultdict(float)
    for state in reversed(states):
        onward = sum(math.exp(arc.weight) * beta[arc.target] for arc in leaving[state])
        beta[state] = math.exp(final.get(state, -math.inf)) + onward

    # alpha[state][history] is the probability of the paths that reach the state with that history.
    alpha: dict[int, dict[History, float]] = collections.defaultdict(lambda: collections.defaultdict(float))
    for state in states:
        alpha[state][start] += math.exp(initial.get(state, -math.inf))
        for history, probability in alpha.pop(state).items():
            end_count = probability * math.exp(final.get(state, -math.inf))
            if end_count:
                yield history, _END, end_count
            for arc in leaving[state]:
                arrived = probability * math.exp(arc.weight)
                count = arrived * beta[arc.target]
                if count:
                    yield history, arc.label, count
                    alpha[arc.target][_next_history(history, arc.label)] += arrived
