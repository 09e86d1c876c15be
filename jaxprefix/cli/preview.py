"""Print a preview: with the learned tokens marked in a terminal, and as JSON lines in a pipe."""

import json
import sys
from typing import TYPE_CHECKING

from jaxprefix.text import printable

if TYPE_CHECKING:
    from jaxprefix.training.preview import Preview, Stretch

__all__ = ["print_preview"]


def print_preview(preview: "Preview") -> None:
    is_terminal = sys.stdout.isatty()
    for number, stretches in enumerate(preview.sequences, start=1):
        if is_terminal:
            _print_marked(number, stretches)
        else:
            text = "".join(stretch.text for stretch in stretches)
            learned = "".join(stretch.text for stretch in stretches if stretch.is_learned)
            print(json.dumps({"text": text, "learned": learned}))
    sys.stdout.flush()
    for line in preview.counts:
        print(printable(line), file=sys.stderr)


def _print_marked(number: int, stretches: "list[Stretch]") -> None:
    from rich.console import Console
    from rich.text import Text

    text = Text()
    for stretch in stretches:
        # A newline gets a sign, since a terminal could not show whether it is learned.
        visible = "↵\n".join(printable(line) for line in stretch.text.split("\n"))
        text.append(visible, "reverse green" if stretch.is_learned else None)
    console = Console(soft_wrap=True)
    console.rule(f"Sequence {number}", align="left")
    console.print(text)
