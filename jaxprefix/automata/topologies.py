"""Topologies, which turn a graph over tokens into a graph over frames."""

import collections
import math
import operator
from collections.abc import Iterable, Iterator

from jaxprefix.automata.arcs import Arc, check_size
from jaxprefix.automata.automaton import Automaton
from jaxprefix.errors import InputError

__all__ = ["Tokens", "ctc_graph", "hmm_graph", "token_arcs", "token_ids"]

Tokens = Automaton | Iterable[int]


def ctc_graph(tokens: Tokens, blank_id: int = 0) -> Automaton:
    """Spell a token sequence, or every path of a graph over tokens, in frames as CTC does.

    A token lasts one frame or more, blanks may stand anywhere, and one must stand between equal tokens. The first
    frame of a token carries its arc's output label, which for a sequence is its position, counted from 1.
    """
    arcs, initial, final = token_arcs(tokens)
    for index, arc in enumerate(arcs):
        if arc.label == blank_id:
            raise InputError(f"token {index} is the blank, {blank_id}; check blank_id")
    if blank_id < 0:
        raise InputError(f"blank_id must be a column, got {blank_id}")
    # A state of the result is a state of `tokens` with the label that was read last.
    last_labels = {state: [*labels, blank_id] for state, labels in _entering_labels(arcs, [*initial, *final]).items()}
    check_size(sum(len(last_labels[arc.source]) for arc in arcs))
    number = _numbered((state, label) for state, labels in last_labels.items() for label in labels)

    def frame_arcs() -> Iterator[tuple]:
        for (state, label), source in number.items():
            yield source, source, label
            if label != blank_id:
                yield source, number[state, blank_id], blank_id
        for arc in arcs:
            for last in last_labels[arc.source]:
                if last != arc.label:
                    yield number[arc.source, last], number[arc.target, arc.label], arc.label, arc.weight, arc.output

    return Automaton.from_arcs(
        frame_arcs(),
        initial={number[state, blank_id]: weight for state, weight in initial.items()},
        final={number[state, label]: weight for state, weight in final.items() for label in last_labels[state]},
    )


def hmm_graph(tokens: Tokens, states_per_token: int = 1, loop_probability: float = 0.5) -> Automaton:
    """Spell a token sequence, or every path of a graph over tokens, in frames as left-to-right HMMs.

    State `k` of token `i` reads column `i * states_per_token + k`. It is repeated with `loop_probability` and left
    otherwise. Output labels are placed as in `ctc_graph`.
    """
    if states_per_token < 1 or not 0 < loop_probability < 1:
        given = f"{states_per_token} and {loop_probability}"
        raise InputError(f"states_per_token must be at least 1 and loop_probability between 0 and 1, got {given}")
    arcs, initial, final = token_arcs(tokens)
    loop, leave = math.log(loop_probability), math.log1p(-loop_probability)
    entering = _entering_labels(arcs, [*initial, *final])
    check_size(sum(len(entering[arc.source]) for arc in arcs) + sum(map(len, entering.values())) * states_per_token)
    # A state of the result is a state of `tokens` with the column that was read last, or None before the first frame.
    columns = {
        state: [None] * (state in initial) + [i * states_per_token + k for i in labels for k in range(states_per_token)]
        for state, labels in entering.items()
    }
    number = _numbered((state, column) for state in columns for column in columns[state])

    def exits(state: int) -> list[tuple[int, float]]:
        ends = [(number[state, (label + 1) * states_per_token - 1], leave) for label in entering[state]]
        return [(number[state, None], 0.0), *ends] if state in initial else ends

    def frame_arcs() -> Iterator[tuple]:
        for (_, column), target in number.items():
            if column is not None:
                yield target, target, column, loop
                if column % states_per_token:
                    yield target - 1, target, column, leave
        for arc in arcs:
            column = arc.label * states_per_token
            for source, weight in exits(arc.source):
                yield source, number[arc.target, column], column, weight + arc.weight, arc.output

    return Automaton.from_arcs(
        frame_arcs(),
        initial={number[state, None]: weight for state, weight in initial.items()},
        final={source: weight + final[state] for state in final for source, weight in exits(state)},
    )


def token_arcs(tokens: Tokens) -> tuple[list[Arc], dict[int, float], dict[int, float]]:
    """The arcs and end weights of a graph, or of the chain that spells a sequence."""
    if isinstance(tokens, Automaton):
        return tokens.to_arcs()
    arcs = [Arc(i, i + 1, token, output=i + 1) for i, token in enumerate(token_ids(tokens))]
    return arcs, {0: 0.0}, {len(arcs): 0.0}


def token_ids(tokens: Iterable[int], what: str = "tokens") -> list[int]:
    """A sequence of tokens as checked Python integers."""
    try:
        ids = [operator.index(token) for token in (tokens.tolist() if hasattr(tokens, "tolist") else tokens)]
    except TypeError as error:
        raise InputError(f"{what} must be a sequence of integer ids: {error}") from None
    if min(ids, default=0) < 0:
        raise InputError(f"{what}: token {ids.index(min(ids))} is {min(ids)}; remove any padding first")
    return ids


def _entering_labels(arcs: list[Arc], ends: list[int]) -> dict[int, list[int]]:
    """The labels on the arcs into each state, with the states in order so that a chain stays banded."""
    labels = collections.defaultdict(set)
    for arc in arcs:
        labels[arc.target].add(arc.label)
    return {state: sorted(labels[state]) for state in sorted({*labels, *ends, *(arc.source for arc in arcs)})}


def _numbered(keys: Iterable[tuple]) -> dict[tuple, int]:
    return {key: number for number, key in enumerate(keys)}
