"""Graphs that are built by a breadth-first search from their initial states."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import TypeVar

from jaxprefix.automata.automaton import Automaton

__all__ = ["explore"]

State = TypeVar("State", bound=Hashable)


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
