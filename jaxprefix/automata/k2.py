"""k2's text format, in which weights are scores, label `k` reads column `k`, and label -1 enters the final state."""

import numpy as np

from jaxprefix.automata.arcs import MAX_LABEL, MAX_STATE, Arc
from jaxprefix.automata.automaton import Automaton
from jaxprefix.automata.lines import Line, PathLike, naming, read_lines
from jaxprefix.errors import InputError

__all__ = ["read_k2"]


def read_k2(path: PathLike, acceptor: bool = True) -> Automaton:
    """Read what `k2.to_str` writes: arcs `source target label [output] [score]`, then the final state alone.

    The start is state 0. An arc into the final state consumes no frame, so it becomes a final weight of its source.
    An acceptor's output labels are its labels.
    """
    arcs: list[Arc] = []
    closing: list[tuple[Line, Arc]] = []
    lines = read_lines(path)
    for line in lines:
        if len(line.fields) == 1:
            break
        arc = _arc(line, acceptor)
        if arc.label == -1:
            closing.append((line, arc))
        else:
            arcs.append(arc)
    else:
        raise InputError(f"{path}: the last line must hold the final state alone")
    last = line.integer(0, "final state", MAX_STATE)
    if extra := next(lines, None):
        raise extra.error(f"nothing may follow the final state, which line {line.number} gave")
    if beyond := [arc[:3] for arc in arcs if max(arc.source, arc.target) >= last]:
        rule = "the final state must be the highest, entered by label -1 alone"
        raise line.error(f"{rule}, but there is an arc {beyond[0]}")
    final: dict[int, float] = {}
    for line, arc in closing:
        if not arc.source < arc.target == last:
            raise line.error(f"label -1 must lead from a lower state to the final state, {last}")
        final[arc.source] = np.logaddexp(final.get(arc.source, -np.inf), arc.weight)
    with naming(path):
        return Automaton.from_arcs(arcs, {0: 0.0}, final)


def _arc(line: Line, acceptor: bool) -> Arc:
    width = 3 if acceptor else 4
    if len(line.fields) not in (width, width + 1):
        cause = f"with acceptor={acceptor} an arc has {width} or {width + 1} fields, got {len(line.fields)}"
        raise line.error(f"{cause}; for weighted final states, use read_openfst")
    source, target = line.integer(0, "state", MAX_STATE), line.integer(1, "state", MAX_STATE)
    label = line.integer(2, "label", MAX_LABEL, low=-1)
    output = label if acceptor else line.integer(3, "output label", MAX_LABEL, low=-1)
    if label == -1 and output > 0:
        raise line.error(f"output label {output} is on an arc into the final state, which has no frame to carry it")
    return Arc(source, target, label, line.weight(width), max(output, 0))
