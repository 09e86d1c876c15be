"""Graphs built by walking out from their initial states."""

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
    """The paths of `graph`, with their weights and output labels, that spell a token sequence or a path of `allowed`.

    The weights of `allowed` play no part, and a spelling that it has twice counts once. The result's total therefore
    never exceeds that of `graph`, which makes it the numerator to the denominator `graph`.
    """
    arcs, initial, final = token_arcs(allowed)
    choices = by_source(arc for arc in arcs if arc.weight > -math.inf)
    leaving, starts, ends = _indexed(graph)

    def follow(pair: tuple[int, frozenset[int]]) -> tuple[float, list[tuple]]:
        state, places = pair
        onward = collections.defaultdict(set)
        for place in places:
            for arc in choices[place]:
                onward[arc.label].add(arc.target)
        kept = [arc for arc in leaving[state] if arc.label in onward]
        end = -math.inf if places.isdisjoint(final) else ends.get(state, -math.inf)
        return end, [((arc.target, frozenset(onward[arc.label])), *arc[2:]) for arc in kept]

    return explore({(state, frozenset(initial)): weight for state, weight in starts.items()}, follow)


def explore(initial: Mapping[State, float], follow: Callable[[State], tuple[float, Iterable[tuple]]]) -> Automaton:
    """Build the reachable part of a graph; `follow(state)` gives its final weight and its arcs without their source."""
    states = list(initial)
    numbers = {state: number for number, state in enumerate(states)}
    final: dict[int, float] = {}

    def arcs() -> Iterator[tuple]:
        for source, state in enumerate(states):  # The list grows as states are found.
            final[source], leaving = follow(state)
            for target, *rest in leaving:
                if numbers.setdefault(target, len(states)) == len(states):
                    states.append(target)
                yield source, numbers[target], *rest

    # `from_arcs` consumes the arcs, which fills `final`, before it looks at the end states.
    return Automaton.from_arcs(arcs(), dict(enumerate(initial.values())), final)


@functools.lru_cache(maxsize=1)
def _indexed(graph: Automaton) -> tuple[dict[int, list[Arc]], dict[int, float], dict[int, float]]:
    """Cached, because one large graph is restricted to every transcript in turn."""
    arcs, initial, final = graph.to_arcs()
    return by_source(arcs), initial, final
