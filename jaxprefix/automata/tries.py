"""A set of strings as a graph in which they share their prefixes."""

from collections.abc import Iterable

from jaxprefix.automata.automaton import Automaton
from jaxprefix.automata.topologies import token_ids

__all__ = ["trie"]


def trie(strings: Iterable[Iterable[int]]) -> tuple[Automaton, list[int]]:
    """The tree with one path for each distinct token sequence, and the final state of each string as given.

    State 0 is the root, arc `i` leads to state `i + 1`, and every weight is 0. A string may be empty, or a prefix
    of another. An arc's output label is its token plus one.
    """
    children: dict[tuple[int, int], int] = {}
    ends = []
    for index, string in enumerate(strings):
        state = 0
        for token in token_ids(string, f"string {index}"):
            state = children.setdefault((state, token), len(children) + 1)
        ends.append(state)
    arcs = ((parent, child, token, 0.0, token + 1) for (parent, token), child in children.items())
    return Automaton.from_arcs(arcs, {0: 0.0}, dict.fromkeys(ends, 0.0)), ends
