"""The choice of a kernel at run time, for a stack whose shape must not depend on its graphs."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax

from jaxprefix.automata.automaton import Automaton
from jaxprefix.automata.layouts import Switched

__all__ = ["dispatch"]


def dispatch(run: Callable[[Automaton], Any], graph: Automaton) -> Any:
    """Call `run` on the graph, with a switched layout replaced by the fastest one that suits the whole stack."""
    if not isinstance(graph.layout, Switched):
        return run(graph)
    branches = []
    for layout in graph.layout.alternatives():
        branches.append(functools.partial(run, dataclasses.replace(graph, layout=layout)))
    return jax.lax.switch(graph.layout.choice.max(), branches)
