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

_COST_TO_WEIGHT = -1
_LABEL_HINTS = {
    "input": "If it is a symbol, pass input_symbols.",
    "output": "If it is a symbol, pass output_symbols. If it is a cost, pass acceptor=True.",
}


def read_symbols(path: PathLike) -> dict[str, int]:
    r"""Read an OpenFst symbol table, and return the id of each symbol.

    Args:
        path: A UTF-8 text file with lines `symbol id`.

    Example:
        >>> _ = Path("symbols.txt").write_text("<eps> 0\nyes 1\n")
        >>> automata.read_symbols("symbols.txt")
        {'<eps>': 0, 'yes': 1}
    """
    symbols: dict[str, int] = {}
    for line in read_lines(path):
        if len(line.fields) != 2:
            raise line.error(f"expected a symbol and its id, but the line has {len(line.fields)} fields.")
        symbol = line.fields[0]
        number = line.integer(1, "id", MAX_LABEL)
        if symbol in symbols and symbols[symbol] != number:
            raise line.error(f"symbol {symbol!r} already has the id {symbols[symbol]}.")
        symbols[symbol] = number
    return symbols


def write_symbols(symbols: Symbols, path: PathLike) -> None:
    r"""Write a symbol table that `read_symbols` and OpenFst can read.

    Args:
        symbols: The id of each symbol. A symbol must not be empty, or contain a space, a tab or a line break.
        path: The file to write. An existing file is replaced.

    Example:
        >>> automata.write_symbols({"<eps>": 0, "yes": 1}, "symbols.txt")
        >>> Path("symbols.txt").read_text()
        '<eps>\t0\nyes\t1\n'
    """
    _write_rows([[_writable(symbol), number] for symbol, number in symbols.items()], path)


def read_openfst(
    path: PathLike,
    acceptor: bool = False,
    *,
    input_symbols: Symbols | None = None,
    output_symbols: Symbols | None = None,
    keep_outputs: bool = True,
) -> Automaton:
    r"""Read a graph in the text format that OpenFst's `fstprint` writes.

    A line is an arc `source target input output [cost]` or a final state `state [cost]`. The state that the first line
    begins with is the start. A cost is a negated weight. Input label `k` reads column `k - 1`, and input label 0 is an
    epsilon. Epsilons are removed in the log semiring.

    Args:
        path: The file, as UTF-8 text.
        acceptor: Whether each arc has only one label, which then serves as both its input and its output label.
        input_symbols, output_symbols: The symbol tables, if the file gives its labels as symbols instead of numbers.
        keep_outputs: False drops the output labels. Use it to sum over a graph whose epsilons have output labels that
            cannot be moved to other arcs.

    Example:
        >>> _ = Path("graph.txt").write_text("0 1 3 7 0.5\n1 0.25\n")
        >>> automata.read_openfst("graph.txt").to_arcs()
        ([Arc(source=0, target=1, label=2, weight=-0.5, output=7)], {0: 0.0}, {1: -0.25})
    """
    if acceptor and output_symbols is not None:
        raise UnsupportedError("output_symbols cannot be used with acceptor=True, because each arc has only one label.")
    arcs: list[Arc] = []
    initial: dict[int, float] = {}
    final: dict[int, float] = {}
    required = 3 if acceptor else 4  # The fields of an arc before its cost, which is optional.
    for line in read_lines(path):
        state = line.integer(0, "state", MAX_STATE)
        if not initial:
            initial[state] = 0.0
        num_fields = len(line.fields)
        if num_fields <= 2:
            final[state] = line.weight(1, _COST_TO_WEIGHT)
        elif num_fields in (required, required + 1):
            label = _label(line, 2, "input", input_symbols)
            output = label if acceptor else _label(line, 3, "output", output_symbols)
            target = line.integer(1, "state", MAX_STATE)
            weight = line.weight(required, _COST_TO_WEIGHT)
            arcs.append(Arc(state, target, label - 1, weight, output if keep_outputs else 0))
        else:
            cause = f"an arc has {required} or {required + 1} fields, but this line has {num_fields}."
            if num_fields <= 5:
                cause += f" If the line is right, pass acceptor={not acceptor}."
            raise line.error(cause)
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
    r"""Write a graph in the text format that OpenFst's `fstcompile` and `read_openfst` read.

    OpenFst has one start state, with no weight. If the graph has several initial states or an initial weight other
    than 0, a new start state is added, with an epsilon arc to each initial state.

    Args:
        graph: A single graph.
        path: The file to write. An existing file is replaced.
        acceptor: Write only one label for each arc. Every output label must then be 0 or the arc's label plus one.
        input_symbols, output_symbols: The symbol tables, to write the labels as symbols instead of numbers.

    Example:
        >>> graph = automata.Automaton.from_arcs([(0, 1, 2, -0.5, 7)], initial={0: 0.0}, final={1: -0.25})
        >>> automata.write_openfst(graph, "graph.txt")
        >>> Path("graph.txt").read_text()
        '0\t1\t3\t7\t0.5\n1\t0.25\n'
    """
    arcs, initial, final = graph.to_arcs()
    if acceptor:
        has_own_outputs = any(arc.output not in (0, arc.label + 1) for arc in arcs)
        if has_own_outputs or output_symbols is not None:
            raise UnsupportedError(
                "acceptor=True cannot write output_symbols, or output labels that differ from the input labels. "
                "Pass acceptor=False."
            )

    has_one_unweighted_start = list(initial.values()) == [0]
    if has_one_unweighted_start:
        (start,) = initial
    else:
        start = graph.num_states
        arcs += [Arc(start, state, EPSILON, weight) for state, weight in initial.items()]

    input_names = _label_names(input_symbols, {arc.label + 1 for arc in arcs})
    output_names = _label_names(output_symbols, {arc.output for arc in arcs})
    rows: list[list] = []
    for arc in arcs:
        labels = [input_names[arc.label + 1]]
        if not acceptor:
            labels.append(output_names[arc.output])
        rows.append([arc.source, arc.target, *labels, _cost(arc.weight)])
    rows += [[state, _cost(weight)] for state, weight in final.items()]
    _write_rows(_with_start_first(rows, start), path)


def _with_start_first(rows: list[list], start: int) -> list[list]:
    """Make the first row begin with `start`, which is how the format names its start state."""
    for index, row in enumerate(rows):
        if row[0] == start:
            return [row, *rows[:index], *rows[index + 1 :]]
    # An infinite final cost names the state without making it final.
    return [[start, _cost(-math.inf)], *rows]


def _write_rows(rows: list[list], path: PathLike) -> None:
    lines = ["\t".join(map(str, row)) + "\n" for row in rows]
    user_path(path).write_text("".join(lines), "utf-8")


def _label(line: Line, index: int, side: str, symbols: Symbols | None) -> int:
    """Parse a field as a label. `side` is "input" or "output"."""
    if symbols is None:
        return line.integer(index, f"{side} label", MAX_LABEL, hint=_LABEL_HINTS[side])
    symbol = line.fields[index]
    if symbol not in symbols:
        raise line.error(f"the symbol {symbol!r} is not in {side}_symbols.")
    return symbols[symbol]


def _label_names(symbols: Symbols | None, labels: set[int]) -> dict[int, str]:
    """Return the text to write for each label."""
    if symbols is None:
        return {label: str(label) for label in labels}
    names = {number: _writable(symbol) for symbol, number in symbols.items() if number in labels}
    missing = labels - names.keys()
    if missing:
        raise InputError(f"The symbol table has no symbol for label {min(missing)}.")
    return names


def _writable(symbol: str) -> str:
    if not symbol or set(symbol) & set(" \t\r\n"):
        raise InputError(f"The symbol {symbol!r} cannot be written, because OpenFst splits lines at spaces and tabs.")
    return symbol


def _cost(weight: float) -> str:
    if weight == -math.inf:
        return "Infinity"
    cost = 0.0 - weight  # Negating a weight of 0 would write "-0".
    return f"{cost:.9g}"  # Nine digits identify any float32.
