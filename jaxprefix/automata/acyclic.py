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
    """The logarithm of the summed weight of all paths of an acyclic graph, or of each graph of a stack.

    Labels play no part: put the scores on the arcs with `graph.replace(weights=...)`. The gradient is the probability
    of each arc, initial state and final state. With no path the total is `-inf` and the gradient zero. The time is
    proportional to the number of arcs times the length of the longest path.

    Raises:
        InputError: The graph has a cycle, or a NaN weight. If that cannot be seen under `jit`, the total is NaN.
    """
    check_weights(graph)
    if readable(graph.sources, graph.targets, graph.labels):
        _check_acyclic(graph)
    return _log_total(graph)


def _check_acyclic(graph: Automaton) -> None:
    stacked = np.atleast_2d(graph.sources, graph.targets, graph.labels)
    for b, (sources, targets, labels) in enumerate(zip(*stacked, strict=True)):
        arcs = np.stack([sources, targets], 1)[np.asarray(labels) != PADDING]
        if (arcs[:, 0] < arcs[:, 1]).all():
            continue
        sorter: graphlib.TopologicalSorter[int] = graphlib.TopologicalSorter()
        for source, target in arcs.tolist():
            sorter.add(target, source)
        try:
            sorter.prepare()
        except graphlib.CycleError as error:
            name, cycle = f"graph {b}" if graph.is_stack else "the graph", " -> ".join(map(str, error.args[1][:20]))
            raise InputError(f"log_total needs an acyclic graph, but {name} has the cycle {cycle}") from None


@jax.jit
def _log_total(graph: Automaton) -> Float[Array, "*batch"]:
    graphs = graph if graph.is_stack else jax.tree.map(lambda x: x[None], graph)
    return _log_totals(graphs.weights, graphs).reshape(graph.sources.shape[:-1])


@batch_sharded
def _log_totals(weights: Float[Array, "batch arcs"], graph: Automaton) -> Float[Array, " batch"]:
    graph, valid = sanitized_weights(graph.replace(weights=weights))
    totals = jax.vmap(_total)(graph.weights, graph.initial, graph.final, graph.sources, graph.targets)
    return totals * jnp.where(valid, 1, jnp.nan)


@jax.custom_vjp
def _total(weights: Array, initial: Array, final: Array, sources: Array, targets: Array) -> Float[Array, ""]:
    return _forward(weights, initial, final, sources, targets)[0]


def _forward(weights: Array, initial: Array, final: Array, sources: Array, targets: Array) -> tuple[Array, tuple]:
    arcs, starts, ends = wide.exp(weights), wide.exp(initial), wide.exp(final)
    alpha, finished = _path_sums(starts, arcs, sources, targets)
    beta, _ = _path_sums(ends, arcs, targets, sources)
    total = alpha.times(ends).sum()
    through = alpha.take(sources).times(arcs).times(beta.take(targets)), starts.times(beta), alpha.times(ends)
    return jnp.where(finished, total.log(), jnp.nan), (total.is_zero(), [x.share_of(total) for x in through])


def _backward(saved: tuple, cotangent: Float[Array, ""]) -> tuple:
    impossible, probabilities = saved
    return *(jnp.where(impossible, 0, cotangent * x) for x in probabilities), None, None


_total.defvjp(_forward, _backward)


def _path_sums(start: Wide, arcs: Wide, sources: Array, targets: Array) -> tuple[Wide, Bool[Array, ""]]:
    """The weight of the paths into each state, added up by their length, and whether the paths came to an end."""
    states = len(start.mantissa)

    def lengthen(carry: tuple[int, Wide, Wide]) -> tuple[int, Wide, Wide]:
        length, front, sums = carry
        front = front.take(sources).times(arcs).segment_sum(targets, states).normalized()
        return length + 1, front, wide.add(sums, front).normalized()

    _, front, sums = jax.lax.while_loop(
        lambda carry: (carry[0] < states) & ~carry[1].is_zero().all(), lengthen, (0, start, start)
    )
    return sums, front.is_zero().all()
