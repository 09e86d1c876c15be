"""k2's text format, in which weights are scores, label `k` reads column `k`, and label -1 enters the final state."""

import numpy as np

from jaxprefix.automata.arcs import MAX_LABEL, MAX_STATE, Arc
from jaxprefix.automata.automaton import Automaton
from jaxprefix.automata.lines import Line, PathLike, naming, read_lines
from jaxprefix.errors import InputError

__all__ = ["read_k2"]

_FINAL_LABEL = -1


def read_k2(path: PathLike, acceptor: bool = True) -> Automaton:
    r"""Read a graph in the text format that `k2.to_str` writes.

    Each line is an arc `source target label [output] [score]`, and the last line holds the final state alone. State 0
    is the start, and label `k` reads column `k`. An arc with label -1 enters the final state and consumes no frame, so
    it becomes a final weight of its source.

    Args:
        path: The file, as UTF-8 text.
        acceptor: Whether each arc has only one label, which then serves as its output label too.

    Example:
        >>> _ = Path("graph.txt").write_text("0 1 7 -0.5\n1 2 -1 -0.25\n2\n")
        >>> automata.read_k2("graph.txt").to_arcs()
        ([Arc(source=0, target=1, label=7, weight=-0.5, output=7)], {0: 0.0}, {1: -0.25})
    """
    arcs: list[Arc] = []
    final_arcs: list[tuple[Line, Arc]] = []
    last_line = None
    lines = read_lines(path)
    for line in lines:
        if len(line.fields) == 1:
            last_line = line
            break
        arc = _arc(line, acceptor)
        if arc.label == _FINAL_LABEL:
            final_arcs.append((line, arc))
        else:
            arcs.append(arc)

    if last_line is None:
        raise InputError(f"{path}: the last line must hold the final state alone.")
    final_state = last_line.integer(0, "final state", MAX_STATE)
    extra_line = next(lines, None)
    if extra_line is not None:
        raise extra_line.error(f"nothing may follow the final state, which line {last_line.number} gave.")
    for arc in arcs:
        if max(arc.source, arc.target) >= final_state:
            raise last_line.error(
                "the final state must be the highest state, and only label -1 may enter it, "
                f"but there is an arc {(arc.source, arc.target, arc.label)}."
            )

    final = _final_weights(final_arcs, final_state)
    with naming(path):
        return Automaton.from_arcs(arcs, {0: 0.0}, final)


def _arc(line: Line, acceptor: bool) -> Arc:
    required = 3 if acceptor else 4  # The fields before the score, which is optional.
    if len(line.fields) not in (required, required + 1):
        raise line.error(
            f"with acceptor={acceptor} an arc has {required} or {required + 1} fields, but this line has "
            f"{len(line.fields)}. If the file has weighted final states, use read_openfst."
        )
    source = line.integer(0, "state", MAX_STATE)
    target = line.integer(1, "state", MAX_STATE)
    label = line.integer(2, "label", MAX_LABEL, low=_FINAL_LABEL)
    output = label if acceptor else line.integer(3, "output label", MAX_LABEL, low=_FINAL_LABEL)
    if label == _FINAL_LABEL and output > 0:
        raise line.error(f"output label {output} is on an arc into the final state, which has no frame to carry it.")
    return Arc(source, target, label, line.weight(required), max(output, 0))


def _final_weights(final_arcs: list[tuple[Line, Arc]], final_state: int) -> dict[int, float]:
    """Turn the arcs into the final state into final weights of their sources."""
    final: dict[int, float] = {}
    for line, arc in final_arcs:
        if arc.target != final_state or arc.source >= final_state:
            raise line.error(f"label -1 must lead from a lower state to the final state, {final_state}.")
        final[arc.source] = np.logaddexp(final.get(arc.source, -np.inf), arc.weight)
    return final
