"""Epsilon removal in the log semiring, which keeps the sum over paths.

Removal in the tropical semiring would keep only the best of several epsilon paths between two states.
"""

import graphlib
from collections.abc import Mapping

import numpy as np

from jaxprefix.automata.arcs import EPSILON, Arc, by_source, check_size
from jaxprefix.errors import InputError, UnsupportedError

__all__ = ["remove_epsilons"]

MAX_EPSILON_PAIRS = 1_000_000

# The epsilon closure of a state. A key is a state that epsilon paths reach, with the output label that they meet on
# the way, or 0. Its value is the logarithm of the summed weight of those paths.
Closure = dict[tuple[int, int], float]


def remove_epsilons(arcs: list[Arc], final: Mapping[int, float]) -> tuple[list[Arc], dict[int, float]]:
    """Give each state the labelled arcs and the final weights of the states that its epsilons reach.

    The output label of an epsilon moves to the next labelled arc, which must have no output label of its own.
    """
    labelled = [arc for arc in arcs if arc.label != EPSILON]
    epsilons = [arc for arc in arcs if arc.label == EPSILON]
    leaving = by_source(labelled)
    closures = _closures(epsilons)

    num_arcs = len(labelled)
    for closure in closures.values():
        num_arcs += sum(len(leaving[state]) for state, _ in closure)
    check_size(num_arcs)

    new_arcs = list(labelled)
    new_final = dict(final)
    for source, closure in closures.items():
        for (state, output), weight in closure.items():
            for arc in leaving[state]:
                merged_output = _merged_output(source, output, arc.output)
                new_arcs.append(Arc(source, arc.target, arc.label, weight + arc.weight, merged_output))
            if final.get(state, -np.inf) > -np.inf:
                if output:
                    raise _unplaceable_output(source, output)
                new_final[source] = np.logaddexp(new_final.get(source, -np.inf), weight + final[state])
    return new_arcs, new_final


def _closures(epsilons: list[Arc]) -> dict[int, Closure]:
    """Build each state's closure from the closures of its successors."""
    leaving = by_source(epsilons)
    closures: dict[int, Closure] = {}
    num_pairs = 0
    for source in _successors_first(leaving):
        closure: Closure = {}
        for arc in leaving[source]:
            # A path either stops at the arc's target or continues through the target's closure.
            continuations = {(arc.target, 0): 0.0, **closures[arc.target]}
            for (state, output), weight in continuations.items():
                key = (state, _merged_output(source, arc.output, output))
                path_weight = arc.weight + weight
                closure[key] = np.logaddexp(closure[key], path_weight) if key in closure else path_weight
        closures[source] = closure
        num_pairs += len(closure)
        if num_pairs > MAX_EPSILON_PAIRS:
            raise UnsupportedError(f"Epsilon paths join more pairs of states than the limit of {MAX_EPSILON_PAIRS:,}.")
    return closures


def _successors_first(leaving: Mapping[int, list[Arc]]) -> list[int]:
    """Order the states so that each comes after every state that its epsilons enter."""
    successors = {}
    for state, arcs in leaving.items():
        successors[state] = [arc.target for arc in arcs]
    try:
        return list(graphlib.TopologicalSorter(successors).static_order())
    except graphlib.CycleError as error:
        cycle = error.args[1][::-1]  # graphlib lists the cycle against the direction of the arcs.
        states = " -> ".join(map(str, cycle[:20]))
        raise InputError(f"The epsilon arcs form a cycle through states {states}.") from None


def _merged_output(state: int, first: int, second: int) -> int:
    """Return the output label of two arcs that are merged into one, which can carry only one label."""
    if first and second:
        raise _unplaceable_output(state, first)
    return first or second


def _unplaceable_output(state: int, output: int) -> UnsupportedError:
    return UnsupportedError(
        f"The output label {output} on an epsilon path from state {state} has no free labelled arc to move to. "
        "Put it on a labelled arc, or drop the output labels (with keep_outputs=False, if you are reading a file)."
    )
