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

_START, _END = -1, -2


def estimate_ngram(transcripts: Iterable[Tokens], order: int = 2) -> Automaton:
    """The maximum-likelihood n-gram model of token sequences, with output labels that are the tokens plus one.

    It is not smoothed, which keeps a denominator small: a sequence with an n-gram that was never seen has no path.
    A transcript may be an acyclic graph, such as `pronounce` gives, whose paths then count by their weights.
    """
    if order < 1:
        raise InputError(f"order must be at least 1, got {order}")

    start = (_START,) * (order - 1)
    counts: dict[tuple[int, ...], dict[int, float]] = collections.defaultdict(lambda: collections.defaultdict(float))
    for index, transcript in enumerate(transcripts):
        for history, token, count in _ngram_counts(transcript, start, f"transcript {index}"):
            counts[history][token] += count
    if not counts:
        raise InputError("an n-gram model needs at least one transcript")

    def follow(history: tuple[int, ...]) -> tuple[float, list[tuple]]:
        total = sum(counts[history].values())
        weights = {token: math.log(count / total) for token, count in sorted(counts[history].items())}
        end = weights.pop(_END, -math.inf)
        return end, [((*history, token)[1:], token, weight, token + 1) for token, weight in weights.items()]

    return explore({start: 0.0}, follow)


def _ngram_counts(transcript: Tokens, start: tuple[int, ...], what: str) -> Iterator[tuple[tuple, int, float]]:
    """Each history, token and count, by pushing probability through the states in order."""
    arcs, initial, final = token_arcs(transcript if isinstance(transcript, Automaton) else token_ids(transcript, what))
    if any(arc.target <= arc.source for arc in arcs):
        raise InputError(f"{what}: every arc of a transcript's graph must lead to a higher state")
    leaving = by_source(arcs)
    states = sorted({*initial, *final, *leaving})
    ahead: dict[int, float] = collections.defaultdict(float)
    for state in reversed(states):
        onward = sum(math.exp(arc.weight) * ahead[arc.target] for arc in leaving[state])
        ahead[state] = math.exp(final.get(state, -math.inf)) + onward
    behind: dict[int, dict[tuple, float]] = collections.defaultdict(lambda: collections.defaultdict(float))
    for state in states:
        behind[state][start] += math.exp(initial.get(state, -math.inf))
        for history, mass in behind.pop(state).items():
            if count := mass * math.exp(final.get(state, -math.inf)):
                yield history, _END, count
            for arc in leaving[state]:
                if count := mass * math.exp(arc.weight) * ahead[arc.target]:
                    yield history, arc.label, count
                    behind[arc.target][(*history, arc.label)[1:]] += mass * math.exp(arc.weight)
