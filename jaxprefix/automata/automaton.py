"""The weighted automaton, alone or stacked into a batch."""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, Int

from jaxprefix.automata.arcs import EPSILON, MAX_STATE, MAX_WEIGHT, Arc, tabulate
from jaxprefix.automata.arrays import AnyArray, namespace
from jaxprefix.automata.buckets import bucket
from jaxprefix.automata.epsilons import remove_epsilons
from jaxprefix.automata.layouts import Layout, plan_shared, plan_stacked, plan_switched
from jaxprefix.automata.origins import NONE, Origins, Weights
from jaxprefix.errors import InputError

__all__ = ["PADDING", "Automaton", "origins_of", "stack", "weights_of"]

# The label of an arc that only pads an array to its size.
PADDING = -1
_ARC_PADDING = {"sources": 0, "targets": 0, "labels": PADDING, "outputs": 0, "weights": -np.inf}
# If every state number is below this, the numbers are kept even where most of them are unused.
_KEPT_STATE_NUMBERS = 2**16


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Automaton:
    """A weighted graph in which every arc consumes one frame.

    Build one with `Automaton.from_arcs`, a builder such as `ctc_graph`, or a reader such as `read_openfst`. A graph is
    a pytree, so it can be passed into `jax.jit`. A stack of graphs has one more leading axis on every array.

    All weights are natural logarithms. The score of a path is the sum of its initial weight, its arcs' weights, its
    final weight, and the score that each arc's label selects in that arc's frame.

    Attributes:
        sources: The state that each arc leaves.
        targets: The state that each arc enters.
        labels: The column of the scores that each arc reads, or -1 for an arc that is only padding.
        outputs: The output label of each arc, or 0 if the arc has none.
        weights: The weight of each arc.
        initial: The weight of starting in each state, or `-inf` if the state is not initial.
        final: The weight of ending in each state, or `-inf` if the state is not final.
        layout: Index tables for the kernels, which are planned when the graph is built.
        origins: The map back to the graphs that this one was built from, which `reweighted` follows, or None.
            `origins.arcs[k]` holds the arc of original `k` whose weight each arc takes, or -1 if it takes none.

    Example:
        >>> graph = automata.Automaton.from_arcs([(0, 0, 1, -0.5), (0, 1, 2)], initial={0: 0.0}, final={1: 0.0})
        >>> graph
        Automaton(states=(2,), arcs=(2,), layout=banded)
        >>> graph.labels.tolist(), graph.weights.tolist(), graph.final.tolist()
        ([1, 2], [-0.5, 0.0], [-inf, 0.0])
    """

    sources: Int[AnyArray, "*batch arcs"]
    targets: Int[AnyArray, "*batch arcs"]
    labels: Int[AnyArray, "*batch arcs"]
    outputs: Int[AnyArray, "*batch arcs"]
    weights: Float[AnyArray, "*batch arcs"]
    initial: Float[AnyArray, "*batch states"]
    final: Float[AnyArray, "*batch states"]
    layout: Layout
    origins: Origins | None = None

    @classmethod
    def from_arcs(cls, arcs: Iterable[tuple], initial: Mapping[int, float], final: Mapping[int, float]) -> "Automaton":
        """Build a graph from a list of arcs and the weights of its initial and final states.

        Epsilon arcs are removed in the log semiring, and the other arcs keep their order. States keep their numbers,
        unless a number is above 65,535; then the states are renumbered in order, without gaps.

        Args:
            arcs: Tuples `(source, target, label[, weight[, output]])`. A label is a column of the scores, or -1 for an
                epsilon. The weight and the output label are 0 by default.
            initial: The weight of each initial state.
            final: The weight of each final state.

        Example:
            >>> arcs = [(0, 1, -1, -0.5), (1, 2, 7, -0.25)]  # An epsilon, and then label 7.
            >>> graph = automata.Automaton.from_arcs(arcs, initial={0: 0.0}, final={2: 0.0})
            >>> graph.sources.tolist(), graph.targets.tolist(), graph.weights.tolist()
            ([1, 0], [2, 2], [-0.25, -0.75])
        """
        table = tabulate(arcs)
        _check_state_weights("Initial", initial)
        _check_state_weights("Final", final)
        table, final = _without_epsilons(table, final)
        given_sources, given_targets, labels, weights, outputs = table.T

        # A state's new number is the index of its given number in this sorted array.
        numbers = np.unique(np.concatenate([given_sources, given_targets, list(initial), list(final)]))
        highest = numbers.max(initial=0)
        if highest < _KEPT_STATE_NUMBERS:
            numbers = np.arange(highest + 1)

        fields = {
            "sources": np.searchsorted(numbers, given_sources).astype(np.int32),
            "targets": np.searchsorted(numbers, given_targets).astype(np.int32),
            "labels": labels.astype(np.int32),
            "outputs": outputs.astype(np.int32),
            "weights": _as_float32(weights),
        }
        # The kernels cannot index an empty array, so a graph without arcs gets one padding arc.
        num_arcs = max(len(table), 1)
        return cls(
            **_padded_arcs(fields, num_arcs),
            initial=_state_vector(initial, numbers),
            final=_state_vector(final, numbers),
            layout=plan_shared(fields["sources"], fields["targets"], fields["labels"], len(numbers)),
        )

    @property
    def is_stack(self) -> bool:
        """Whether this automaton holds one graph for each sequence, as the result of `stack` does."""
        return self.sources.ndim > 1

    @property
    def num_states(self) -> int:
        """The number of states. In a stack, this includes the padding."""
        return self.initial.shape[-1]

    def replace(
        self, *, weights: AnyArray | None = None, initial: AnyArray | None = None, final: AnyArray | None = None
    ) -> "Automaton":
        """Return the same graph with other weights, which may be traced and differentiated.

        The result is an original: a graph that is built from it leads back to it, and no further.

        Args:
            weights: New arc weights, in the shape of the present ones. None keeps the present ones.
            initial, final: New initial and final weights, likewise.

        Example:
            >>> graph = automata.Automaton.from_arcs([(0, 1, 0), (0, 1, 1)], initial={0: 0.0}, final={1: 0.0})
            >>> jax.grad(lambda weights: automata.log_total(graph.replace(weights=weights)))(jnp.zeros(2)).tolist()
            [0.5, 0.5]
        """
        changes: dict[str, Any] = {}
        for name, values in [("weights", weights), ("initial", initial), ("final", final)]:
            if values is None:
                continue
            shape = getattr(self, name).shape
            if np.shape(values) != shape:
                raise InputError(f"{name} must have shape {shape}, but it has shape {np.shape(values)}.")
            changes[name] = values
        if self.origins is not None:
            changes["origins"] = self.origins.outdated()
        return dataclasses.replace(self, **changes)

    def reweighted(self, *originals: "Automaton") -> "Automaton":
        """Return the graph that the builders would have made if its originals had had other weights.

        `ctc_graph`, `hmm_graph`, `restrict`, `intersect` and `stack` keep a map back to the originals, which are the
        graphs that they started from. This method only follows that map, so it works under `jax.jit` and `jax.grad`.
        It cannot bring in a state that was not initial when the graph was built, or that only such a state leads to.

        Args:
            originals: The originals with their new weights, in the order in which the builders took them. For a stack,
                each is one graph that all sequences share, or a stack of each sequence's own.

        Raises:
            InputError: The graphs do not have the number or the sizes of the originals. If `jax.jit` traces this
                graph, a wrong size makes the weights NaN instead.

        Example:
            >>> model = automata.estimate_ngram([[1], [2]])
            >>> graph = automata.ctc_graph(automata.restrict(model, [2]))
            >>> def total(weights):
            ...     reweighted = graph.reweighted(model.replace(weights=weights))
            ...     return automata.forward_backward(reweighted, np.zeros((1, 1, 3)), [1]).log_total[0]
            >>> jax.grad(total)(model.weights).tolist()  # The only path takes the model's second arc.
            [0.0, 1.0]
        """
        if self.origins is None:
            raise InputError("This graph was not built from other graphs. Give it new weights with replace.")
        weights = self.origins.weights_from([weights_of(original) for original in originals])
        return dataclasses.replace(self, **weights._asdict())

    def to_arcs(self) -> tuple[list[Arc], dict[int, float], dict[int, float]]:
        """Return the arcs, the initial weights and the final weights of a single graph, as `from_arcs` takes them.

        Example:
            >>> automata.Automaton.from_arcs([(0, 1, 5)], initial={0: 0.0}, final={1: -1.0}).to_arcs()
            ([Arc(source=0, target=1, label=5, weight=0.0, output=0)], {0: 0.0}, {1: -1.0})
        """
        if self.is_stack:
            raise InputError("A single graph is needed here, but this is a stack. Pass one of the stacked graphs.")
        fields = [self.sources, self.targets, self.labels, self.weights, self.outputs]
        columns = [np.asarray(field).tolist() for field in fields]
        arcs = [arc for arc in map(Arc, *columns) if arc.label != PADDING]
        return arcs, _state_weights(self.initial), _state_weights(self.final)

    def __repr__(self) -> str:
        layout = type(self.layout).__name__.lower() if self.layout else "arc list"
        return f"Automaton(states={np.shape(self.initial)}, arcs={np.shape(self.weights)}, layout={layout})"


def stack(graphs: Sequence[Automaton], *, min_states: int = 0, min_arcs: int = 0) -> Automaton:
    """Stack graphs into a batch that has one graph for each sequence.

    The numbers of states and arcs are rounded up to one of four sizes between two powers of two, so that batches of
    similar graphs share a compiled program.

    Args:
        graphs: One or more single graphs.
        min_states, min_arcs: The least numbers of states and arcs to pad to. Set them to the size of your largest
            graph, and every batch has the same shape. The kernel is then chosen at run time, so the one program takes
            longer to compile.

    Example:
        >>> automata.stack([automata.ctc_graph([1]), automata.ctc_graph([1, 2])])
        Automaton(states=(2, 8), arcs=(2, 16), layout=banded)
    """
    if not graphs or any(graph.is_stack for graph in graphs):
        raise InputError("stack needs one or more single graphs, but it was given none, or a graph that is a stack.")
    num_states = _padded_size(max(min_states, *(graph.num_states for graph in graphs)))
    num_arcs = _padded_size(max(min_arcs, *(len(graph.sources) for graph in graphs)))

    origins = [origins_of(graph) for graph in graphs]
    num_originals = max(len(each.sizes) for each in origins)

    rows = []
    structures = []
    for graph, graph_origins in zip(graphs, origins, strict=True):
        row = _padded_arcs({name: getattr(graph, name) for name in _ARC_PADDING}, num_arcs)
        is_arc = row["labels"] != PADDING
        structures.append((row["sources"][is_arc], row["targets"][is_arc], row["labels"][is_arc]))
        row["initial"] = _padded(graph.initial, [num_states], -np.inf)
        row["final"] = _padded(graph.final, [num_states], -np.inf)
        rows.append(row | {"origins": _padded_origins(graph_origins, num_originals, num_arcs, num_states)})

    fields = jax.tree.map(lambda *values: namespace(*values).stack(values), *rows)
    plan = plan_switched if min_states or min_arcs else plan_stacked
    return Automaton(**fields, layout=plan(structures, num_states))


def weights_of(graph: Automaton) -> Weights:
    """Return a graph's arc, initial and final weights."""
    return Weights(graph.weights, graph.initial, graph.final)


def origins_of(graph: Automaton) -> Origins:
    """Return the map from a single graph back to its originals. An original leads back to itself."""
    if graph.origins is None or (np.asarray(graph.origins.sizes) == NONE).all():
        return Origins.identity(weights_of(graph))
    return graph.origins


def _check_state_weights(kind: str, weights: Mapping[int, float]) -> None:
    for state, weight in weights.items():
        if not 0 <= state <= MAX_STATE or state % 1 != 0:
            raise InputError(f"{kind} state {state} must be an integer from 0 to {MAX_STATE}.")
        if not weight <= MAX_WEIGHT:  # NaN fails the comparison too.
            raise InputError(f"{kind} state {state}: the weight must be finite or -inf, but it is {weight}.")


def _without_epsilons(table: np.ndarray, final: Mapping[int, float]) -> tuple[np.ndarray, Mapping[int, float]]:
    """Remove the epsilons from a table of arcs, and return the new table and the new final weights."""
    _, _, labels, _, _ = table.T
    if not (labels == EPSILON).any():
        return table, final
    arcs = [
        Arc(int(source), int(target), int(label), weight, int(output))
        for source, target, label, weight, output in table.tolist()
    ]
    arcs, final = remove_epsilons(arcs, final)
    return tabulate(arcs), final


def _state_vector(weights: Mapping[int, float], numbers: np.ndarray) -> Float[np.ndarray, " states"]:
    """Lay out the weights of some states as a vector over all states, whose given numbers are `numbers`."""
    vector = np.full(len(numbers), -np.inf)
    vector[np.searchsorted(numbers, list(weights))] = list(weights.values())
    return _as_float32(vector)


def _state_weights(vector: Float[AnyArray, " states"]) -> dict[int, float]:
    """Undo `_state_vector`."""
    weights = np.asarray(vector).tolist()
    return {state: weight for state, weight in enumerate(weights) if weight != -np.inf}


def _as_float32(weights: np.ndarray) -> np.ndarray:
    """Cast to float32. A weight below its range becomes `-inf` without NumPy's overflow warning."""
    return np.where(weights < -MAX_WEIGHT, -np.inf, weights).astype(np.float32)


def _padded_size(size: int) -> int:
    """Round a number of states or arcs up to a bucket that is a multiple of 8."""
    return 8 * bucket(math.ceil(size / 8), per_doubling=4, smallest=1)


def _padded(values: AnyArray, shape: Sequence[int], fill: float) -> AnyArray:
    xp = namespace(values)
    values = xp.asarray(values)
    for axis, size in enumerate(shape):
        missing = (*values.shape[:axis], size - values.shape[axis], *values.shape[axis + 1 :])
        values = xp.concatenate([values, np.full(missing, fill, values.dtype)], axis)
    return values


def _padded_arcs(fields: Mapping[str, AnyArray], size: int) -> dict[str, AnyArray]:
    return {name: _padded(values, [size], _ARC_PADDING[name]) for name, values in fields.items()}


def _padded_origins(origins: Origins, num_originals: int, num_arcs: int, num_states: int) -> Origins:
    own = Weights(
        weights=_padded(origins.own.weights, [num_arcs], -np.inf),
        initial=_padded(origins.own.initial, [num_states], -np.inf),
        final=_padded(origins.own.final, [num_states], -np.inf),
    )
    return Origins(
        arcs=_padded(origins.arcs, [num_originals, num_arcs], NONE),
        states=_padded(origins.states, [num_originals, num_states], NONE),
        sizes=_padded(origins.sizes, [num_originals], 0),
        own=own,
    )
