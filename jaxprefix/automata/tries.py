"""A set of token sequences as a graph in which they share their common prefixes."""

from collections.abc import Iterable

from jaxprefix.automata.automaton import Automaton
from jaxprefix.automata.topologies import token_ids

__all__ = ["trie"]


def trie(strings: Iterable[Iterable[int]]) -> tuple[Automaton, list[int]]:
    """Build the prefix tree that has one path for each distinct token sequence.

    State 0 is the root, arc `i` leads to state `i + 1`, and every weight is 0. An arc's output label is its token plus
    one.

    Args:
        strings: Sequences of token ids. A sequence may be empty, repeated, or a prefix of another.

    Returns:
        The tree, and the final state of each sequence in the order given.

    Example:
        >>> graph, ends = automata.trie([[5, 6], [5, 7], [5]])
        >>> graph.sources.tolist(), graph.labels.tolist(), ends
        ([0, 1, 1], [5, 6, 7], [2, 3, 1])
    """
    children: dict[tuple[int, int], int] = {}
    ends = []
    for index, string in enumerate(strings):
        state = 0
        for token in token_ids(string, f"String {index}"):
            state = children.setdefault((state, token), len(children) + 1)
        ends.append(state)
    arcs = ((parent, child, token, 0.0, token + 1) for (parent, token), child in children.items())
    graph = Automaton.from_arcs(arcs, initial={0: 0.0}, final=dict.fromkeys(ends, 0.0))
    return graph, ends
