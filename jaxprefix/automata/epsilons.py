"""Epsilon removal in the log semiring, which keeps the sum over paths. The tropical one would keep only the best."""

import graphlib
from collections.abc import Mapping

import numpy as np

from jaxprefix.automata.arcs import EPSILON, Arc, by_source, check_size
from jaxprefix.errors import InputError, UnsupportedError

__all__ = ["remove_epsilons"]

MAX_EPSILON_PAIRS = 1_000_000

# For each state that epsilons lead to, and the output label met on the way, the log of the summed weight.
Closure = dict[tuple[int, int], float]


def remove_epsilons(arcs: list[Arc], final: Mapping[int, float]) -> tuple[list[Arc], dict[int, float]]:
    """Give each state the labelled arcs and final weights of the states that its epsilons reach.

    An epsilon's output label moves to the next labelled arc, which must have none of its own.
    """
    kept, final = [arc for arc in arcs if arc.label != EPSILON], dict(final)
    leaving, was_final = by_source(kept), {state: weight for state, weight in final.items() if weight > -np.inf}
    closures = _closures([arc for arc in arcs if arc.label == EPSILON])
    check_size(len(kept) + sum(len(leaving[state]) for closure in closures.values() for state, _ in closure))
    for source, closure in closures.items():
        for (state, output), weight in closure.items():
            for arc in leaving[state]:
                kept.append(Arc(source, arc.target, arc.label, weight + arc.weight, _join(source, output, arc.output)))
            if state in was_final:
                if output:
                    raise _stranded(source, output)
                final[source] = np.logaddexp(final.get(source, -np.inf), weight + was_final[state])
    return kept, final


def _closures(epsilons: list[Arc]) -> dict[int, Closure]:
    leaving = by_source(epsilons)
    successors = {state: [arc.target for arc in arcs] for state, arcs in leaving.items()}
    try:
        order = list(graphlib.TopologicalSorter(successors).static_order())
    except graphlib.CycleError as error:
        cycle = " -> ".join(map(str, error.args[1][::-1][:20]))
        raise InputError(f"the epsilon arcs form a cycle through states {cycle}") from None
    closures: dict[int, Closure] = {}
    pairs = 0
    for source in order:
        closure = closures[source] = {}
        for arc in leaving[source]:
            for (state, output), weight in [((arc.target, 0), 0.0), *closures[arc.target].items()]:
                key, weight = (state, _join(source, arc.output, output)), arc.weight + weight
                closure[key] = np.logaddexp(closure[key], weight) if key in closure else weight
        pairs += len(closure)
        if pairs > MAX_EPSILON_PAIRS:
            raise UnsupportedError(f"epsilon paths join more pairs of states than the limit of {MAX_EPSILON_PAIRS:,}")
    return closures


def _join(state: int, first: int, second: int) -> int:
    if first and second:
        raise _stranded(state, first)
    return first or second


def _stranded(state: int, output: int) -> UnsupportedError:
    return UnsupportedError(
        f"output label {output} on an epsilon path from state {state} has no frame of its own to go to; "
        "move it to a labelled arc, or drop the output labels (keep_outputs=False, if you are reading a file)"
    )
