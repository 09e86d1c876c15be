"""Topologies, which turn a graph over tokens into a graph over frames."""

import collections
import math
import operator
from collections.abc import Iterable, Iterator

from jaxprefix.automata.arcs import Arc, check_size
from jaxprefix.automata.automaton import Automaton
from jaxprefix.automata.building import Link, Skeleton, inherit, skeleton
from jaxprefix.automata.origins import NONE
from jaxprefix.errors import InputError

__all__ = ["Tokens", "ctc_graph", "hmm_graph", "token_arcs", "token_ids", "token_skeleton"]

Tokens = Automaton | Iterable[int]
# A source, a target, a label, the topology's own weight, and the arc over tokens that this arc begins, if any.
_FrameArc = tuple[int, int, int, float, Link | None]


def ctc_graph(tokens: Tokens, blank_id: int = 0) -> Automaton:
    """Build the graph of the CTC alignments of a token sequence, or of every path through a graph over tokens.

    A token lasts one frame or more. Blanks may stand anywhere, and a blank must stand between two equal tokens. The
    first frame of a token carries the output label of the token's arc. For a plain sequence, that output label is the
    token's position, counted from 1.

    Args:
        tokens: A sequence of token ids, or a single graph over tokens. Token `i` reads column `i`.
        blank_id: The column of the blank, which must not be one of the tokens.

    Example:
        >>> graph = automata.ctc_graph([7])
        >>> sorted((arc.source, arc.target, arc.label) for arc in graph.to_arcs()[0])
        [(0, 0, 0), (0, 1, 7), (1, 1, 7), (1, 2, 0), (2, 2, 0)]
    """
    arcs, initial, final = token_skeleton(tokens)
    for index, arc in enumerate(arcs):
        if arc.label == blank_id:
            raise InputError(f"Token {index} is the blank, {blank_id}. Check blank_id.")
    if blank_id < 0:
        raise InputError(f"blank_id must be a column of the scores, but it is {blank_id}.")

    # A state of the result is a state of `tokens` together with the label that was read last.
    entering = _entering_labels(arcs, [*initial, *final])
    last_labels = {state: [*labels, blank_id] for state, labels in entering.items()}
    check_size(sum(len(last_labels[arc.source]) for arc in arcs))
    numbers = _number_pairs(last_labels)

    def frame_arcs() -> Iterator[_FrameArc]:
        # Within a state of `tokens`, a frame repeats the last label or moves on to the blank.
        for (state, label), source in numbers.items():
            yield source, source, label, 0.0, None
            if label != blank_id:
                yield source, numbers[state, blank_id], blank_id, 0.0, None
        # A new token can follow anything but the same token, with which it would merge.
        for arc in arcs:
            target = numbers[arc.target, arc.label]
            for last_label in last_labels[arc.source]:
                if last_label != arc.label:
                    yield numbers[arc.source, last_label], target, arc.label, 0.0, arc

    frame_initial = {numbers[state, blank_id]: 0.0 for state in initial}
    frame_final = dict.fromkeys(numbers.values(), 0.0)
    return _over_frames(tokens, numbers, frame_arcs(), frame_initial, frame_final)


def hmm_graph(tokens: Tokens, states_per_token: int = 1, loop_probability: float = 0.5) -> Automaton:
    """Build the graph of the HMM alignments of a token sequence, or of every path through a graph over tokens.

    Each token becomes a left-to-right HMM, whose states each last one frame or more. Output labels are placed as in
    `ctc_graph`.

    Args:
        tokens: A sequence of token ids, or a single graph over tokens.
        states_per_token: The number of states in each HMM. State `k` of token `i` reads column
            `i * states_per_token + k`.
        loop_probability: The probability of staying in a state for another frame.

    Example:
        >>> graph = automata.hmm_graph([7], states_per_token=2)
        >>> sorted((arc.source, arc.target, arc.label) for arc in graph.to_arcs()[0])
        [(0, 1, 14), (1, 1, 14), (1, 2, 15), (2, 2, 15)]
    """
    if states_per_token < 1:
        raise InputError(f"states_per_token must be at least 1, but it is {states_per_token}.")
    if not 0 < loop_probability < 1:
        raise InputError(f"loop_probability must be between 0 and 1, but it is {loop_probability}.")
    arcs, initial, final = token_skeleton(tokens)
    initial_states = set(initial)
    loop_weight = math.log(loop_probability)
    leave_weight = math.log1p(-loop_probability)

    entering = _entering_labels(arcs, [*initial, *final])
    num_arcs_between_hmms = sum(len(entering[arc.source]) for arc in arcs)
    num_hmms = sum(len(labels) for labels in entering.values())
    check_size(num_arcs_between_hmms + num_hmms * states_per_token)

    def columns_of(token: int) -> range:
        return range(token * states_per_token, (token + 1) * states_per_token)

    # A state of the result is a state of `tokens` together with the column that was read last. Before the first frame,
    # that column is None.
    last_columns: dict[int, list[int | None]] = {}
    for state, labels in entering.items():
        last_columns[state] = [None] if state in initial_states else []
        for label in labels:
            last_columns[state].extend(columns_of(label))
    numbers = _number_pairs(last_columns)

    def exits(state: int) -> Iterator[tuple[int, float]]:
        """Yield each state of the result from which a path can leave `state`, with the weight of leaving."""
        if state in initial_states:
            yield numbers[state, None], 0.0
        for label in entering[state]:
            yield numbers[state, columns_of(label)[-1]], leave_weight

    def frame_arcs() -> Iterator[_FrameArc]:
        # The states of one HMM have consecutive numbers.
        for (_, column), target in numbers.items():
            if column is None:
                continue
            yield target, target, column, loop_weight, None
            if column % states_per_token != 0:
                yield target - 1, target, column, leave_weight, None
        for arc in arcs:
            column = columns_of(arc.label)[0]
            for source, exit_weight in exits(arc.source):
                yield source, numbers[arc.target, column], column, exit_weight, arc

    frame_initial = {numbers[state, None]: 0.0 for state in initial}
    frame_final: dict[int, float] = {}
    for state in entering:
        frame_final.update(exits(state))
    return _over_frames(tokens, numbers, frame_arcs(), frame_initial, frame_final)


def token_skeleton(tokens: Tokens) -> Skeleton:
    """Return the structure of a graph, or of the chain that spells a sequence."""
    if isinstance(tokens, Automaton):
        return skeleton(tokens)
    arcs = [Link(index, index + 1, token, index + 1, index) for index, token in enumerate(token_ids(tokens))]
    return Skeleton(arcs, initial=[0], final=[len(arcs)])


def token_arcs(tokens: Tokens) -> tuple[list[Arc], dict[int, float], dict[int, float]]:
    """Return the arcs, initial weights and final weights of a graph, or of the chain that spells a sequence."""
    if isinstance(tokens, Automaton):
        return tokens.to_arcs()
    arcs = [Arc(index, index + 1, token, output=index + 1) for index, token in enumerate(token_ids(tokens))]
    return arcs, {0: 0.0}, {len(arcs): 0.0}


def token_ids(tokens: Iterable[int], what: str = "tokens") -> list[int]:
    """Check a sequence of tokens and return it as Python integers. An error message calls the sequence `what`."""
    if hasattr(tokens, "tolist"):
        tokens = tokens.tolist()  # Iterating over a JAX array would fetch its elements one at a time.
    try:
        ids = [operator.index(token) for token in tokens]
    except TypeError as error:
        raise InputError(f"{what} must be a sequence of integer ids, but {error}.") from None
    lowest = min(ids, default=0)
    if lowest < 0:
        raise InputError(f"{what}: token {ids.index(lowest)} is {lowest}, which is negative. Remove any padding first.")
    return ids


def _over_frames(
    tokens: Tokens,
    numbers: dict[tuple, int],
    frame_arcs: Iterable[_FrameArc],
    initial: dict[int, float],
    final: dict[int, float],
) -> Automaton:
    """Build a topology's graph from its own weights, and add those of `tokens`. Any state of `tokens` may be final."""
    token_states = [state for state, _ in numbers]
    taken = []

    def arcs() -> Iterator[tuple]:
        for source, target, label, weight, token_arc in frame_arcs:
            taken.append(token_arc.number if token_arc else NONE)
            yield source, target, label, weight, token_arc.output if token_arc else 0

    if isinstance(tokens, Automaton):
        graph = Automaton.from_arcs(arcs(), initial, final)
        return inherit(graph, [tokens], [taken], [token_states])
    # A sequence has no weights, and only its last state is final.
    at_end = {state: weight for state, weight in final.items() if token_states[state] == token_states[-1]}
    return Automaton.from_arcs(arcs(), initial, at_end)


def _entering_labels(arcs: list[Link], other_states: list[int]) -> dict[int, list[int]]:
    """Return the labels on the arcs into each state. The states are in order, so that a chain stays banded."""
    states = set(other_states)
    labels = collections.defaultdict(set)
    for arc in arcs:
        states.update((arc.source, arc.target))
        labels[arc.target].add(arc.label)
    return {state: sorted(labels[state]) for state in sorted(states)}


def _number_pairs(values_by_state: dict[int, list]) -> dict[tuple, int]:
    """Give consecutive numbers to the pairs of a state and one of its values."""
    numbers: dict[tuple, int] = {}
    for state, values in values_by_state.items():
        for value in values:
            numbers[state, value] = len(numbers)
    return numbers
