"""OpenFst's text format, in which weights are costs, label 0 is epsilon and input label `k` reads column `k - 1`."""

import math
from collections.abc import Mapping

from jaxprefix.automata.arcs import EPSILON, MAX_LABEL, MAX_STATE, Arc
from jaxprefix.automata.automaton import Automaton
from jaxprefix.automata.lines import Line, PathLike, naming, read_lines
from jaxprefix.errors import InputError, UnsupportedError
from jaxprefix.text import user_path

__all__ = ["read_openfst", "read_symbols", "write_openfst", "write_symbols"]

Symbols = Mapping[str, int]


def read_symbols(path: PathLike) -> dict[str, int]:
    """Read a symbol table, whose lines are `symbol id`."""
    symbols: dict[str, int] = {}
    for line in read_lines(path):
        if len(line.fields) != 2:
            raise line.error(f"expected a symbol and its id, got {len(line.fields)} fields")
        number = line.integer(1, "id", MAX_LABEL)
        if symbols.setdefault(line.fields[0], number) != number:
            raise line.error(f"symbol {line.fields[0]!r} already has the id {symbols[line.fields[0]]}")
    return symbols


def write_symbols(symbols: Symbols, path: PathLike) -> None:
    """Write a symbol table that `read_symbols` and OpenFst read."""
    user_path(path).write_text("".join(f"{_writable(name)}\t{number}\n" for name, number in symbols.items()), "utf-8")


def read_openfst(
    path: PathLike,
    acceptor: bool = False,
    *,
    input_symbols: Symbols | None = None,
    output_symbols: Symbols | None = None,
    keep_outputs: bool = True,
) -> Automaton:
    """Read what `fstprint` writes: arcs `source target input output [cost]` and final states `state [cost]`.

    The first line's state is the start. Epsilons are removed in the log semiring.

    Args:
        acceptor: The arcs have one label, which serves as input and output.
        input_symbols: The table for labels that are written as symbols, and likewise `output_symbols`.
        keep_outputs: False drops the output labels, for a graph that has them on epsilons and is only summed over.
    """
    if acceptor and output_symbols is not None:
        raise UnsupportedError("output_symbols cannot be used with acceptor=True: an acceptor has one label an arc")
    arcs: list[Arc] = []
    initial: dict[int, float] = {}
    final: dict[int, float] = {}
    width = 3 if acceptor else 4
    for line in read_lines(path):
        state = line.integer(0, "state", MAX_STATE)
        initial = initial or {state: 0.0}
        if len(line.fields) <= 2:
            final[state] = line.weight(1, -1)
        elif len(line.fields) in (width, width + 1):
            label = _label(line, 2, "input", input_symbols)
            output = label if acceptor else _label(line, 3, "output", output_symbols)
            target = line.integer(1, "state", MAX_STATE)
            arcs.append(Arc(state, target, label - 1, line.weight(width, -1), output if keep_outputs else 0))
        else:
            hint = f"; if this is right, pass acceptor={not acceptor}" if len(line.fields) <= 5 else ""
            raise line.error(f"an arc has {width} or {width + 1} fields, got {len(line.fields)}{hint}")
    with naming(path):
        return Automaton.from_arcs(arcs, initial, final)


def write_openfst(
    graph: Automaton,
    path: PathLike,
    acceptor: bool = False,
    *,
    input_symbols: Symbols | None = None,
    output_symbols: Symbols | None = None,
) -> None:
    """Write a single graph for `fstcompile` or `read_openfst`, with the options of the latter.

    OpenFst has one start state and no weight on it, so any other initial weights become epsilons from a new state.
    """
    arcs, initial, final = graph.to_arcs()
    if acceptor and (output_symbols is not None or any(arc.output not in (0, arc.label + 1) for arc in arcs)):
        raise UnsupportedError("acceptor=True cannot hold output_symbols, or output labels that differ from the inputs")
    start = next(iter(initial)) if list(initial.values()) == [0] else graph.num_states
    arcs += [Arc(start, state, EPSILON, weight) for state, weight in initial.items() if state != start]
    inputs = _names(input_symbols, {arc.label + 1 for arc in arcs})
    outputs = _names(output_symbols, {arc.output for arc in arcs})
    rows: list[list] = [
        [arc.source, arc.target, inputs[arc.label + 1], *([] if acceptor else [outputs[arc.output]]), _cost(arc.weight)]
        for arc in arcs
    ]
    rows += [[state, _cost(weight)] for state, weight in final.items()]
    # The start is whichever state the first line names.
    first = next((i for i, row in enumerate(rows) if row[0] == start), None)
    rows.insert(0, [start, _cost(-math.inf)] if first is None else rows.pop(first))
    user_path(path).write_text("".join("\t".join(map(str, row)) + "\n" for row in rows), "utf-8")


def _label(line: Line, index: int, side: str, symbols: Symbols | None) -> int:
    if symbols is None:
        hint = ", or acceptor=True if it is a cost" if side == "output" else ""
        return line.integer(index, f"{side} label (pass {side}_symbols if it is a symbol{hint})", MAX_LABEL)
    if line.fields[index] not in symbols:
        raise line.error(f"{line.fields[index]!r} is not in {side}_symbols")
    return symbols[line.fields[index]]


def _names(symbols: Symbols | None, labels: set[int]) -> dict[int, str]:
    if symbols is None:
        return {label: str(label) for label in labels}
    names = {number: _writable(name) for name, number in symbols.items() if number in labels}
    if missing := labels - names.keys():
        raise InputError(f"the symbol table has no symbol for label {min(missing)}")
    return names


def _writable(symbol: str) -> str:
    if not symbol or set(symbol) & set(" \t\r\n"):
        raise InputError(f"symbol {symbol!r} cannot be written: OpenFst splits lines at spaces and tabs")
    return symbol


def _cost(weight: float) -> str:
    return "Infinity" if weight == -math.inf else f"{0.0 - weight:.9g}"
