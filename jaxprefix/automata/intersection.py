"""The paths that two graphs have in common."""

import collections
import functools
import math

import jax
import numpy as np

from jaxprefix.automata.arcs import by_source
from jaxprefix.automata.arrays import readable
from jaxprefix.automata.automaton import Automaton, weights_of
from jaxprefix.automata.building import Link, inherit, possible, skeleton
from jaxprefix.automata.reachable import explore
from jaxprefix.automata.topologies import Tokens, token_skeleton
from jaxprefix.errors import InputError

__all__ = ["intersect", "restrict"]


def intersect(first: Automaton, second: Automaton) -> Automaton:
    """Build the graph that has a path for each pair of paths, one from each graph, that read the same labels.

    The weights of the two paths are added, and the output labels are those of `first`. The originals of the result are
    those of `first` and then those of `second`, so `Automaton.reweighted` can train the weights of both.

    Args:
        first, second: Single graphs over the same labels.

    Example:
        >>> first = automata.Automaton.from_arcs([(0, 1, 5, -1.0), (0, 1, 6, -2.0)], {0: 0.0}, {1: 0.0})
        >>> second = automata.Automaton.from_arcs([(0, 0, 6, -0.5), (0, 0, 7)], {0: 0.0}, {0: 0.0})
        >>> both = automata.intersect(first, second)
        >>> both.labels.tolist(), both.weights.tolist(), both.origins.arcs.tolist()
        ([6], [-2.5], [[1], [0]])
    """
    first_leaving, first_initial = _indexed(first)
    second_arcs, second_initial, _ = skeleton(second)
    second_leaving = collections.defaultdict(list)
    for arc in second_arcs:
        second_leaving[arc.source, arc.label].append(arc)
    state_pairs = []
    arc_pairs = []

    def follow(pair: tuple[int, int]) -> tuple[float, list[tuple]]:
        state_pairs.append(pair)
        first_state, second_state = pair
        arcs = []
        for arc in first_leaving[first_state]:
            for match in second_leaving.get((second_state, arc.label), ()):
                arc_pairs.append((arc.number, match.number))
                arcs.append(((arc.target, match.target), arc.label, 0.0, arc.output))
        return 0.0, arcs

    starts = {(one, other): 0.0 for one in first_initial for other in second_initial}
    graph = explore(starts, follow)
    return inherit(graph, [first, second], np.reshape(arc_pairs, (-1, 2)).T, np.reshape(state_pairs, (-1, 2)).T)


def restrict(graph: Automaton, allowed: Tokens) -> Automaton:
    """Keep only those paths of a graph that spell an allowed token sequence.

    The paths keep their weights and their output labels. The weights of `allowed` play no part, and a sequence that it
    spells in two ways counts once. The total of the result therefore never exceeds the total of `graph`, so the result
    is a proper LF-MMI numerator for the denominator `graph`. Its originals are those of `graph`.

    Args:
        graph: A single graph over tokens, such as a language model.
        allowed: One sequence of token ids, or a graph whose paths spell the allowed sequences.

    Example:
        >>> model = automata.estimate_ngram([[0], [1], [1], [1]])
        >>> arcs, initial, final = automata.restrict(model, [1]).to_arcs()
        >>> [(arc.label, round(float(np.exp(arc.weight)), 2)) for arc in arcs]
        [(1, 0.75)]
    """
    allowed_arcs, allowed_initial, allowed_final = token_skeleton(allowed)
    if isinstance(allowed, Automaton):
        _check_readable(allowed)
        usable = set(possible(allowed.weights))
        allowed_arcs = [arc for arc in allowed_arcs if arc.number in usable]
    allowed_leaving = by_source(allowed_arcs)
    allowed_ends = frozenset(allowed_final)
    leaving, initial = _indexed(graph)
    kept_states = []
    kept_arcs = []

    # A state of the result pairs a state of `graph` with the set of all states of `allowed` that the same tokens reach.
    # Using sets determinises `allowed`, which is why no sequence is counted twice.
    def follow(pair: tuple[int, frozenset[int]]) -> tuple[float, list[tuple]]:
        state, allowed_states = pair
        kept_states.append(state)
        targets_by_label = collections.defaultdict(set)
        for allowed_state in allowed_states:
            for arc in allowed_leaving[allowed_state]:
                targets_by_label[arc.label].add(arc.target)
        arcs = []
        for arc in leaving[state]:
            if arc.label in targets_by_label:
                kept_arcs.append(arc.number)
                target = (arc.target, frozenset(targets_by_label[arc.label]))
                arcs.append((target, arc.label, 0.0, arc.output))
        final_weight = -math.inf if allowed_states.isdisjoint(allowed_ends) else 0.0
        return final_weight, arcs

    allowed_starts = frozenset(allowed_initial)
    restricted = explore({(state, allowed_starts): 0.0 for state in initial}, follow)
    return inherit(restricted, [graph], [kept_arcs], [kept_states])


def _check_readable(allowed: Automaton) -> None:
    if not readable(*weights_of(allowed)):
        raise InputError("The weights of allowed are traced, but restrict must see which of them are -inf.")


def _indexed(graph: Automaton) -> tuple[dict[int, list[Link]], list[int]]:
    """Return a graph's arcs by source, and its initial states."""
    # One large graph is restricted to many transcripts, hence the cache. It must not keep a tracer alive.
    index = _cached_index if readable(*jax.tree.leaves(graph)) else _cached_index.__wrapped__
    return index(graph)


@functools.lru_cache(maxsize=1)
def _cached_index(graph: Automaton) -> tuple[dict[int, list[Link]], list[int]]:
    arcs, initial, _ = skeleton(graph)
    return by_source(arcs), initial
