"""The sum over the paths of an acyclic graph, with no frames to score."""

import graphlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxprefix.automata import wide
from jaxprefix.automata.arrays import readable
from jaxprefix.automata.automaton import PADDING, Automaton
from jaxprefix.automata.checks import check_weights, sanitized_weights
from jaxprefix.automata.indexing import segment_sum, take
from jaxprefix.automata.sharding import batch_sharded
from jaxprefix.automata.wide import Wide
from jaxprefix.errors import InputError

__all__ = ["log_total"]


def log_total(graph: Automaton) -> Float[Array, "*batch"]:
    """Compute the logarithm of the summed weight of all paths through an acyclic graph.

    Labels play no part, so put any scores on the arcs with `graph.replace(weights=...)`. The gradient is the posterior
    probability of each arc, initial state and final state. If the graph has no path, the total is `-inf` and the
    gradient is zero. The time is proportional to the number of arcs times the length of the longest path.

    Args:
        graph: An acyclic graph, or a stack of them. A stack gives one total for each graph.

    Raises:
        InputError: The graph has a cycle or a NaN weight. If the graph is traced by `jax.jit`, the total is NaN
            instead.

    Example:
        >>> arcs = [(0, 1, 0, np.log(0.5)), (0, 1, 1, np.log(0.25))]
        >>> graph = automata.Automaton.from_arcs(arcs, initial={0: 0.0}, final={1: 0.0})
        >>> print(f"{np.exp(automata.log_total(graph)):.2f}")
        0.75
    """
    check_weights(graph)
    if readable(graph.sources, graph.targets, graph.labels):
        _check_acyclic(graph)
    return _log_total(graph)


def _check_acyclic(graph: Automaton) -> None:
    stacked = np.atleast_2d(graph.sources, graph.targets, graph.labels)
    for index, (sources, targets, labels) in enumerate(zip(*stacked, strict=True)):
        is_arc = np.asarray(labels) != PADDING
        cycle = _find_cycle(np.asarray(sources)[is_arc], np.asarray(targets)[is_arc])
        if cycle:
            name = f"graph {index}" if graph.is_stack else "the graph"
            states = " -> ".join(map(str, cycle[:20]))
            raise InputError(f"log_total needs an acyclic graph, but {name} has the cycle {states}.")


def _find_cycle(sources: np.ndarray, targets: np.ndarray) -> list[int]:
    """Return the states along one cycle, or an empty list if there is no cycle."""
    if (sources < targets).all():
        return []
    sorter: graphlib.TopologicalSorter[int] = graphlib.TopologicalSorter()
    for source, target in zip(sources.tolist(), targets.tolist(), strict=True):
        sorter.add(target, source)
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return []


@jax.jit
def _log_total(graph: Automaton) -> Float[Array, "*batch"]:
    graphs = graph if graph.is_stack else jax.tree.map(lambda x: x[None], graph)
    return _log_totals(graphs.weights, graphs).reshape(graph.sources.shape[:-1])


@batch_sharded
def _log_totals(weights: Float[Array, "batch arcs"], graph: Automaton) -> Float[Array, " batch"]:
    """The weights are passed separately because `batch_sharded` reads the sharding of the first argument."""
    graph, is_valid = sanitized_weights(graph.replace(weights=weights))
    totals = jax.vmap(_total)(graph.weights, graph.initial, graph.final, graph.sources, graph.targets)
    return totals * jnp.where(is_valid, 1, jnp.nan)


@jax.custom_jvp
def _total(weights: Array, initial: Array, final: Array, sources: Array, targets: Array) -> Float[Array, ""]:
    total, _ = _total_and_posteriors(weights, initial, final, sources, targets)
    return total


@_total.defjvp
def _total_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    total, posteriors = _total_and_posteriors(*primals)
    derivative = sum(jnp.sum(share * tangent) for share, tangent in zip(posteriors, tangents[:3], strict=True))
    return total, jnp.where(total == -jnp.inf, 0, derivative)


def _total_and_posteriors(
    weights: Array, initial: Array, final: Array, sources: Array, targets: Array
) -> tuple[Array, list[Array]]:
    # alpha sums the paths from an initial state to each state, and beta the paths from each state to a final one.
    alpha, depth = _path_sums(initial, weights, sources, targets)
    beta, _ = _path_sums(final, weights, targets, sources)
    through_arcs = alpha.take(sources).times(wide.exp(weights)).times(beta.take(targets))
    through_starts = wide.exp(initial).times(beta)
    through_ends = alpha.times(wide.exp(final))
    total = through_ends.sum()

    # The derivative with respect to a weight is the share of the total that passes through that weight.
    posteriors = [_share(mass, total) for mass in (through_arcs, through_starts, through_ends)]
    is_acyclic = depth <= len(initial)
    return jnp.where(is_acyclic, total.log(), jnp.nan), posteriors


@jax.custom_jvp
def _path_sums(start: Array, weights: Array, sources: Array, targets: Array) -> tuple[Wide, Int[Array, ""]]:
    """Sum the weights of the paths into each state, and count the states on the longest path.

    The frontier holds the paths of exactly `length` arcs. A path with more states than the graph has shows a cycle, so
    the count stops there.
    """
    num_states = len(start)
    arcs = wide.exp(weights)

    def has_longer_paths(carry: tuple[Array, Wide, Wide]) -> Bool[Array, ""]:
        length, frontier, _ = carry
        return (length <= num_states) & ~frontier.is_zero().all()

    def lengthen(carry: tuple[Array, Wide, Wide]) -> tuple[Array, Wide, Wide]:
        length, frontier, sums = carry
        along_arcs = frontier.take(sources).times(arcs)
        frontier = along_arcs.segment_sum(targets, num_states).normalized()
        return length + 1, frontier, wide.add(sums, frontier).normalized()

    starts = wide.exp(start)
    depth, _, sums = jax.lax.while_loop(has_longer_paths, lengthen, (jnp.int32(0), starts, starts))
    return sums, depth


@_path_sums.defjvp
def _path_sums_jvp(primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    """Differentiate by a linear solve, since reverse mode cannot pass through a loop of unknown length.

    The relative change of a state's sum is the mean, by their shares, of the relative changes of the terms that enter
    it. Substituting once for each state on the longest path solves these equations exactly.
    """
    start, weights, sources, targets = primals
    start_tangent, weights_tangent, _, _ = tangents
    sums, depth = _path_sums(*primals)
    arc_shares = _share(sums.take(sources).times(wide.exp(weights)), sums.take(targets))

    def mean_over_entering(values: Float[Array, " arcs"]) -> Float[Array, " states"]:
        return segment_sum(arc_shares * values, targets, len(start))

    def without_inherited(changes: Array) -> Array:
        return changes - mean_over_entering(take(changes, sources))

    def substitute(product: Callable[[Array], Array], right_side: Array) -> Any:
        return jax.lax.fori_loop(0, depth, lambda _, x: x + (right_side - product(x)), right_side)

    own_changes = _share(wide.exp(start), sums) * start_tangent + mean_over_entering(weights_tangent)
    changes = jax.lax.custom_linear_solve(without_inherited, own_changes, substitute, substitute)
    sums_tangent = Wide(sums.mantissa * changes, jnp.zeros_like(changes))
    return (sums, depth), (sums_tangent, np.zeros((), jax.dtypes.float0))


def _share(part: Wide, total: Wide) -> Array:
    """Divide `part` by `total`, or return 0 where the total is zero."""
    # The exponents of two zeros can differ by any amount, so their quotient is not even computed.
    is_zero = total.is_zero()
    return jnp.where(is_zero, 0, wide.where(is_zero, total, part).share_of(total))
