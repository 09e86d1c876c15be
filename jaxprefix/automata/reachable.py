"""Graphs that are built by a breadth-first search from their initial states."""

import collections
import functools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import TypeVar

from jaxprefix.automata.arcs import Arc, by_source
from jaxprefix.automata.automaton import Automaton
from jaxprefix.automata.topologies import Tokens, token_arcs

__all__ = ["explore", "restrict"]

State = TypeVar("State", bound=Hashable)


def restrict(graph: Automaton, allowed: Tokens) -> Automaton:
    """Keep only those paths of a graph that spell an allowed token sequence.

    The paths keep their weights and their output labels. The weights of `allowed` play no part, and a sequence that it
    spells in two ways counts once. The total of the result therefore never exceeds the total of `graph`, so the result
    is a proper LF-MMI numerator for the denominator `graph`.

    Args:
        graph: A single graph over tokens, such as a language model.
        allowed: One sequence of token ids, or a graph whose paths spell the allowed sequences.

    Example:
        >>> model = automata.estimate_ngram([[0], [1], [1], [1]])
        >>> arcs, initial, final = automata.restrict(model, [1]).to_arcs()
        >>> [(arc.label, round(float(np.exp(arc.weight)), 2)) for arc in arcs]
        [(1, 0.75)]
    """
    allowed_arcs, allowed_initial, allowed_final = token_arcs(allowed)
    allowed_leaving = by_source(arc for arc in allowed_arcs if arc.weight > -math.inf)
    leaving, initial, final = _indexed(graph)

    # A state of the result pairs a state of `graph` with the set of all states of `allowed` that the same tokens reach.
    # Using sets determinises `allowed`, which is why no sequence is counted twice.
    def follow(pair: tuple[int, frozenset[int]]) -> tuple[float, list[tuple]]:
        state, allowed_states = pair
        targets_by_label = collections.defaultdict(set)
        for allowed_state in allowed_states:
            for arc in allowed_leaving[allowed_state]:
                targets_by_label[arc.label].add(arc.target)
        arcs = []
        for arc in leaving[state]:
            if arc.label in targets_by_label:
                target = (arc.target, frozenset(targets_by_label[arc.label]))
                arcs.append((target, arc.label, arc.weight, arc.output))
        if allowed_states.isdisjoint(allowed_final):
            return -math.inf, arcs
        return final.get(state, -math.inf), arcs

    allowed_starts = frozenset(allowed_initial)
    return explore({(state, allowed_starts): weight for state, weight in initial.items()}, follow)


def explore(initial: Mapping[State, float], follow: Callable[[State], tuple[float, Iterable[tuple]]]) -> Automaton:
    """Build the reachable part of a graph whose states are any hashable values, numbered as they are found.

    Args:
        initial: The weight of each initial state.
        follow: A function from a state to its final weight and its arcs `(target, label, weight, output)`.
    """
    states = list(initial)
    numbers = {state: number for number, state in enumerate(states)}
    final: dict[int, float] = {}

    def arcs() -> Iterator[tuple]:
        for source, state in enumerate(states):  # The list grows as new states are found.
            final_weight, leaving = follow(state)
            final[source] = final_weight
            for target, label, weight, output in leaving:
                if target not in numbers:
                    numbers[target] = len(states)
                    states.append(target)
                yield source, numbers[target], label, weight, output

    # A generator lets `from_arcs` stop at the limit on arcs. It consumes the arcs, which fills `final`, before it reads
    # the final weights.
    return Automaton.from_arcs(arcs(), dict(enumerate(initial.values())), final)


@functools.lru_cache(maxsize=1)
def _indexed(graph: Automaton) -> tuple[dict[int, list[Arc]], dict[int, float], dict[int, float]]:
    """Group a graph's arcs by source. This is cached because one large graph is restricted to many transcripts."""
    arcs, initial, final = graph.to_arcs()
    return by_source(arcs), initial, final
