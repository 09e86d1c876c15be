"""Graphs as Graphviz text, which a notebook shows as a picture."""

import shutil
import subprocess
from collections.abc import Mapping

from jaxprefix.automata.automaton import Automaton
from jaxprefix.errors import UnsupportedError
from jaxprefix.text import printable

__all__ = ["Drawing", "draw"]

MAX_DRAWN_ARCS = 2000
# Graphviz reads backslash escapes and HTML entities inside a quoted label.
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;", "\n": "\\n"})


class Drawing(str):
    """Graphviz text. A notebook shows it as a picture if the `dot` program is installed, and as text if not."""

    def _repr_svg_(self) -> str | None:
        if (dot := shutil.which("dot")) is None:
            return None
        return subprocess.run([dot, "-Tsvg"], input=self, capture_output=True, check=True, encoding="utf-8").stdout

    def __repr__(self) -> str:
        return str(self)


def draw(
    graph: Automaton, tokens: Mapping[str, int] | None = None, output_symbols: Mapping[str, int] | None = None
) -> Drawing:
    """Draw a single graph, with arcs marked `label:output/weight`, initial states bold and final states doubled.

    `tokens` maps names to columns, and `output_symbols` names to output labels. Zero outputs and weights are left out.
    """
    if graph.sources.shape[-1] > MAX_DRAWN_ARCS:
        raise UnsupportedError(f"draw takes at most {MAX_DRAWN_ARCS:,} arcs, got {graph.sources.shape[-1]:,}")
    arcs, initial, final = graph.to_arcs()
    inputs, outputs = ({number: name for name, number in (names or {}).items()} for names in (tokens, output_symbols))
    lines = ["digraph {", "  rankdir=LR", "  node [shape=circle]"]
    for state in sorted({*initial, *final}):
        label = f"{initial[state]:.3g}/" if initial.get(state) else ""
        label += f"{state}{_weight(final.get(state, 0))}"
        style = ", style=bold" * (state in initial) + ", shape=doublecircle" * (state in final)
        lines.append(f'  {state} [label="{label}"{style}]')
    for arc in arcs:
        output = f":{outputs.get(arc.output, arc.output)}" if arc.output else ""
        label = f"{inputs.get(arc.label, arc.label)}{output}{_weight(arc.weight)}"
        lines.append(f'  {arc.source} -> {arc.target} [label="{printable(label).translate(_ESCAPES)}"]')
    return Drawing("\n".join([*lines, "}"]))


def _weight(weight: float) -> str:
    return f"/{weight:.3g}" if weight else ""
