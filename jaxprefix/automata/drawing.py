"""Graphs as Graphviz text, which a notebook shows as a picture."""

import shutil
import subprocess
from collections.abc import Mapping

from jaxprefix.automata.arcs import Arc
from jaxprefix.automata.automaton import Automaton
from jaxprefix.errors import UnsupportedError
from jaxprefix.text import printable

__all__ = ["Drawing", "draw"]

MAX_DRAWN_ARCS = 2000
# Graphviz reads backslash escapes and HTML entities inside a quoted label.
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;", "\n": "\\n"})


class Drawing(str):
    """A string of Graphviz text. A notebook shows it as a picture if the `dot` program is installed.

    Example:
        >>> drawing = automata.draw(automata.ctc_graph([1]))
        >>> _ = Path("graph.dot").write_text(drawing)
        >>> drawing.splitlines()[0]
        'digraph {'
    """

    def _repr_svg_(self) -> str | None:
        dot = shutil.which("dot")
        if dot is None:
            return None
        return subprocess.run([dot, "-Tsvg"], input=self, capture_output=True, check=True, encoding="utf-8").stdout

    def __repr__(self) -> str:
        return str(self)


def draw(
    graph: Automaton, tokens: Mapping[str, int] | None = None, output_symbols: Mapping[str, int] | None = None
) -> Drawing:
    """Draw a graph as Graphviz text, which a notebook shows as a picture if the `dot` program is installed.

    Arcs are marked `label:output/weight`, leaving out an output label or a weight of 0. Initial states are bold, and
    final states have a double circle.

    Args:
        graph: A single graph with at most 2,000 arcs.
        tokens: A map from names to labels. A label without a name is shown as a number.
        output_symbols: A map from names to output labels, likewise.

    Example:
        >>> graph = automata.Automaton.from_arcs([(0, 1, 0, -0.5)], initial={0: 0.0}, final={1: 0.0})
        >>> automata.draw(graph, tokens={"a": 0})
        digraph {
          rankdir=LR
          node [shape=circle]
          0 [label="0", style=bold]
          1 [label="1", shape=doublecircle]
          0 -> 1 [label="a/-0.5"]
        }
    """
    num_arcs = graph.sources.shape[-1]
    if num_arcs > MAX_DRAWN_ARCS:
        raise UnsupportedError(f"draw takes at most {MAX_DRAWN_ARCS:,} arcs, but the graph has {num_arcs:,}.")
    arcs, initial, final = graph.to_arcs()
    label_names = _names_by_number(tokens)
    output_names = _names_by_number(output_symbols)
    lines = ["digraph {", "  rankdir=LR", "  node [shape=circle]"]
    lines += [_state_line(state, initial, final) for state in sorted({*initial, *final})]
    lines += [_arc_line(arc, label_names, output_names) for arc in arcs]
    lines.append("}")
    return Drawing("\n".join(lines))


def _names_by_number(symbols: Mapping[str, int] | None) -> dict[int, str]:
    return {number: name for name, number in (symbols or {}).items()}


def _state_line(state: int, initial: Mapping[int, float], final: Mapping[int, float]) -> str:
    text = str(state)
    style = ""
    if state in initial:
        style += ", style=bold"
        if initial[state] != 0:
            text = f"{initial[state]:.3g}/{text}"
    if state in final:
        style += ", shape=doublecircle"
        if final[state] != 0:
            text += f"/{final[state]:.3g}"
    return f'  {state} [label="{text}"{style}]'


def _arc_line(arc: Arc, label_names: Mapping[int, str], output_names: Mapping[int, str]) -> str:
    text = str(label_names.get(arc.label, arc.label))
    if arc.output != 0:
        text += f":{output_names.get(arc.output, arc.output)}"
    if arc.weight != 0:
        text += f"/{arc.weight:.3g}"
    escaped = printable(text).translate(_ESCAPES)
    return f'  {arc.source} -> {arc.target} [label="{escaped}"]'
