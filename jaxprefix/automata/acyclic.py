"""The sum over the paths of an acyclic graph, with no frames to score."""

import graphlib

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxprefix.automata import wide
from jaxprefix.automata.automaton import PADDING, Automaton
from jaxprefix.automata.checks import check_weights, readable, sanitized_weights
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


@jax.custom_vjp
def _total(weights: Array, initial: Array, final: Array, sources: Array, targets: Array) -> Float[Array, ""]:
    total, _ = _forward(weights, initial, final, sources, targets)
    return total


def _forward(weights: Array, initial: Array, final: Array, sources: Array, targets: Array) -> tuple[Array, tuple]:
    arcs = wide.exp(weights)
    starts = wide.exp(initial)
    ends = wide.exp(final)

    # alpha sums the paths from an initial state to each state, and beta the paths from each state to a final one.
    alpha, is_acyclic = _path_sums(starts, arcs, sources, targets)
    beta, _ = _path_sums(ends, arcs, targets, sources)
    total = alpha.times(ends).sum()

    # The derivative with respect to a weight is the share of the total that passes through that weight.
    through_arcs = alpha.take(sources).times(arcs).times(beta.take(targets))
    through_starts = starts.times(beta)
    through_ends = alpha.times(ends)
    result = jnp.where(is_acyclic, total.log(), jnp.nan)
    is_impossible = total.is_zero()
    posteriors = [mass.share_of(total) for mass in (through_arcs, through_starts, through_ends)]
    return result, (is_impossible, posteriors)


def _backward(saved: tuple, cotangent: Float[Array, ""]) -> tuple:
    is_impossible, posteriors = saved
    gradients = [jnp.where(is_impossible, 0, cotangent * posterior) for posterior in posteriors]
    return *gradients, None, None


_total.defvjp(_forward, _backward)


def _path_sums(start: Wide, arcs: Wide, sources: Array, targets: Array) -> tuple[Wide, Bool[Array, ""]]:
    """Sum the weights of the paths into each state, and say whether every path came to an end.

    The frontier holds the paths of exactly `length` arcs. In an acyclic graph a path has fewer arcs than the graph has
    states, so a frontier that is still not zero by then shows a cycle.
    """
    num_states = len(start.mantissa)

    def has_longer_paths(carry: tuple[int, Wide, Wide]) -> Bool[Array, ""]:
        length, frontier, _ = carry
        return (length < num_states) & ~frontier.is_zero().all()

    def lengthen(carry: tuple[int, Wide, Wide]) -> tuple[int, Wide, Wide]:
        length, frontier, sums = carry
        along_arcs = frontier.take(sources).times(arcs)
        frontier = along_arcs.segment_sum(targets, num_states).normalized()
        return length + 1, frontier, wide.add(sums, frontier).normalized()

    _, frontier, sums = jax.lax.while_loop(has_longer_paths, lengthen, (0, start, start))
    return sums, frontier.is_zero().all()
