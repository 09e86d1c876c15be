"""The weighted automaton, alone or stacked into a batch."""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, Int

from jaxprefix.automata.arcs import EPSILON, MAX_STATE, MAX_WEIGHT, Arc, tabulate
from jaxprefix.automata.buckets import bucket
from jaxprefix.automata.epsilons import remove_epsilons
from jaxprefix.automata.layouts import Layout, plan_shared, plan_stacked
from jaxprefix.errors import InputError

__all__ = ["PADDING", "Automaton", "stack"]

# The label of an arc that only fills an array up to its size.
PADDING = -1
_ARC_PADDING = {"sources": 0, "targets": 0, "labels": PADDING, "outputs": 0, "weights": -np.inf}
# State numbers below this are kept even if most are unused.
_KEPT_STATE_NUMBERS = 2**16

# NumPy on the host, where graphs are built, and JAX arrays once a graph is inside a transformation.
AnyArray = Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Automaton:
    """A weighted graph whose every arc consumes one frame. Build one with `from_arcs`, a builder or a reader.

    A path's score is the sum of its initial, arc and final weights, all natural logarithms, and of the score that
    each arc's label selects in its frame. A state with weight `-inf` is not initial, or not final. An output label of
    0 is none. A stack has one more leading axis on every array.
    """

    sources: Int[AnyArray, "*batch arcs"]
    targets: Int[AnyArray, "*batch arcs"]
    labels: Int[AnyArray, "*batch arcs"]
    outputs: Int[AnyArray, "*batch arcs"]
    weights: Float[AnyArray, "*batch arcs"]
    initial: Float[AnyArray, "*batch states"]
    final: Float[AnyArray, "*batch states"]
    layout: Layout

    @classmethod
    def from_arcs(cls, arcs: Iterable[tuple], initial: Mapping[int, float], final: Mapping[int, float]) -> "Automaton":
        """Build a graph from arcs `(source, target, label[, weight[, output]])` and the weights of its end states.

        A label is a column of the scores, or -1 for an epsilon. Epsilons are removed in the log semiring; the other
        arcs keep their order. States keep their numbers, unless these pass 65,535 and leave gaps, which are closed.
        """
        table = tabulate(arcs)
        _check_ends("initial", initial)
        _check_ends("final", final)
        if (table[:, 2] == EPSILON).any():
            listed = [Arc(int(s), int(t), int(label), w, int(output)) for s, t, label, w, output in table.tolist()]
            listed, final = remove_epsilons(listed, final)
            table = tabulate(listed)
        numbers = np.unique(np.concatenate([table[:, 0], table[:, 1], list(initial), list(final)]))
        if numbers.max(initial=0) < _KEPT_STATE_NUMBERS:
            numbers = np.arange(numbers.max(initial=0) + 1)
        sources, targets = np.searchsorted(numbers, table[:, :2].T).astype(np.int32)
        labels, outputs = table[:, 2].astype(np.int32), table[:, 4].astype(np.int32)
        layout = plan_shared(sources, targets, labels, len(numbers))
        fields = _padded_arcs((sources, targets, labels, outputs, _float32(table[:, 3])), max(len(table), 1))
        return cls(**fields, initial=_spread(initial, numbers), final=_spread(final, numbers), layout=layout)

    @property
    def is_stack(self) -> bool:
        """Whether this holds a graph for each sequence, as `stack` gives."""
        return self.sources.ndim > 1

    @property
    def num_states(self) -> int:
        """The number of states; in a stack, padding included."""
        return self.initial.shape[-1]

    def replace(
        self, *, weights: AnyArray | None = None, initial: AnyArray | None = None, final: AnyArray | None = None
    ) -> "Automaton":
        """The same structure with other weights, which may be traced and differentiated."""
        offered = {"weights": weights, "initial": initial, "final": final}
        given: dict[str, Any] = {name: values for name, values in offered.items() if values is not None}
        for name, values in given.items():
            if np.shape(values) != getattr(self, name).shape:
                raise InputError(f"{name} must have shape {getattr(self, name).shape}, got {np.shape(values)}")
        return dataclasses.replace(self, **given)

    def to_arcs(self) -> tuple[list[Arc], dict[int, float], dict[int, float]]:
        """The arcs and the initial and final weights of a single graph, as `from_arcs` takes them."""
        if self.is_stack:
            raise InputError("expected a single graph, got a stack")
        fields = (np.asarray(x).tolist() for x in (self.sources, self.targets, self.labels, self.weights, self.outputs))
        initial, final = (
            {state: weight for state, weight in enumerate(np.asarray(weights).tolist()) if weight != -np.inf}
            for weights in (self.initial, self.final)
        )
        return [arc for arc in map(Arc, *fields) if arc.label != PADDING], initial, final

    def __repr__(self) -> str:
        layout = type(self.layout).__name__.lower() if self.layout else "arc list"
        return f"Automaton(states={np.shape(self.initial)}, arcs={np.shape(self.weights)}, layout={layout})"


def stack(graphs: Sequence[Automaton], *, min_states: int = 0, min_arcs: int = 0) -> Automaton:
    """Batch one graph per sequence.

    States and arcs are padded to buckets, four to each doubling, so that batches of similar graphs share a compiled
    program. `min_states` and `min_arcs` put all smaller batches into one bucket.
    """
    if not graphs or any(graph.is_stack for graph in graphs):
        raise InputError("stack needs one or more single graphs")
    sizes = max(min_states, *(g.num_states for g in graphs)), max(min_arcs, *(len(g.sources) for g in graphs))
    states, arcs = (8 * bucket(math.ceil(size / 8), per_doubling=4, smallest=1) for size in sizes)
    rows = [
        _padded_arcs([getattr(graph, name) for name in _ARC_PADDING], arcs)
        | {name: _padded(getattr(graph, name), states, -np.inf) for name in ("initial", "final")}
        for graph in graphs
    ]
    structures = [[row[name][row["labels"] != PADDING] for name in ("sources", "targets", "labels")] for row in rows]
    fields = {name: np.stack([row[name] for row in rows]) for name in rows[0]}
    return Automaton(**fields, layout=plan_stacked(structures, states))


def _check_ends(name: str, weights: Mapping[int, float]) -> None:
    for state, weight in weights.items():
        if not 0 <= state <= MAX_STATE or state % 1:
            raise InputError(f"{name} state {state} must be a whole number from 0 to {MAX_STATE}")
        if not weight <= MAX_WEIGHT:
            raise InputError(f"{name} state {state}: the weight must be finite or -inf, got {weight}")


def _spread(weights: Mapping[int, float], numbers: np.ndarray) -> Float[np.ndarray, " states"]:
    vector = np.full(len(numbers), -np.inf)
    vector[np.searchsorted(numbers, list(weights))] = list(weights.values())
    return _float32(vector)


def _float32(weights: np.ndarray) -> np.ndarray:
    return np.where(weights < -MAX_WEIGHT, -np.inf, weights).astype(np.float32)


def _padded(values: AnyArray, size: int, fill: float) -> np.ndarray:
    values = np.asarray(values)
    return np.concatenate([values, np.full(size - len(values), fill, values.dtype)])


def _padded_arcs(fields: Sequence[AnyArray], size: int) -> dict[str, np.ndarray]:
    return {name: _padded(x, size, fill) for (name, fill), x in zip(_ARC_PADDING.items(), fields, strict=True)}
