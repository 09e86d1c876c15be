"""Forward-backward for one sequence, exact at any range of scores.

The forward scan carries wide numbers and saves each arc's share of the mass that arrived at its target. The backward
scan pushes occupancies back through those shares. Occupancies are probabilities, so plain floats hold them.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxprefix.automata import wide
from jaxprefix.automata.automaton import Automaton
from jaxprefix.automata.indexing import all_columns, by_slot, segment_sum, shift, take, take_from_row, used_columns
from jaxprefix.automata.layouts import Banded
from jaxprefix.automata.sweep import Frame, sweep
from jaxprefix.automata.wide import Wide

__all__ = ["Expectations", "Options", "expectations"]

Occupancy = Float[Array, " states"]


class Options(NamedTuple):
    """The static choices of a forward-backward pass."""

    leak: float
    low_memory: bool
    count_arcs: bool = False


class Expectations(NamedTuple):
    """A log total, and its derivative with respect to the scores and to each kind of weight."""

    log_total: Float[Array, "*batch"]
    scores: Float[Array, "*batch frames columns"]
    weights: Float[Array, "*batch arcs"] | None  # None unless `count_arcs`
    initial: Float[Array, "*batch states"]
    final: Float[Array, "*batch states"]


class _ArcList:
    """One frame of any graph, by gathers and scatters over its arcs."""

    def __init__(self, graph: Automaton):
        self.graph, self.labels, self.weights = graph, graph.labels, wide.exp(graph.weights)
        self.no_flow = jnp.zeros_like(graph.weights)

    def advance(self, alpha: Wide, emissions: Wide) -> tuple[Wide, Any]:
        terms = alpha.take(self.graph.sources).times(self.weights).times(emissions)
        arrived = terms.segment_sum(self.graph.targets, self.graph.num_states)
        # The shares are left undivided: on the way back that costs one division a state, not one an arc.
        return arrived, (
            terms.in_units(take(arrived.exponent, self.graph.targets)),
            jnp.maximum(arrived.mantissa, 1e-30),
        )

    def retreat(self, occupancy: Occupancy, shares: Any) -> tuple[Occupancy, Array, Array]:
        """The occupancy a frame earlier, the flow through each arc, and the flow through each of `self.labels`."""
        flow = take(occupancy / shares[1], self.graph.targets) * shares[0]
        return segment_sum(flow, self.graph.sources, self.graph.num_states), flow, flow

    def per_arc(self, flow: Array) -> Float[Array, " arcs"]:
        return flow


class _Bands:
    """One frame of a banded graph, by shifts."""

    def __init__(self, graph: Automaton, layout: Banded):
        self.graph, self.labels = graph, jnp.asarray(layout.labels)
        weights = by_slot(graph.weights, layout.arcs, -jnp.inf)
        self.weights, self.no_flow = [wide.exp(band) for band in weights], jnp.zeros_like(weights)

    def advance(self, alpha: Wide, emissions: Wide) -> tuple[Wide, Any]:
        terms = [alpha.shifted(k).times(band) for k, band in enumerate(self.weights)]
        arrived = wide.add(*terms)
        return arrived.times(emissions), [term.share_of(arrived) for term in terms]

    def retreat(self, occupancy: Occupancy, shares: Any) -> tuple[Occupancy, Array, Array]:
        flows = [occupancy * share for share in shares]
        return sum((shift(flow, -k) for k, flow in enumerate(flows[1:], 1)), flows[0]), jnp.stack(flows), occupancy

    def per_arc(self, flow: Array) -> Float[Array, " arcs"]:
        return flow[self.graph.targets - self.graph.sources, self.graph.targets]


class _Leak:
    """The leaky HMM's jump from every state to the initial ones, between frames."""

    def __init__(self, initial: Float[Array, " states"], leak: float):
        self.weights = wide.exp(initial + jnp.log(jnp.float32(leak))) if leak else None

    def advance(self, alpha: Wide) -> tuple[Wide, Any]:
        if self.weights is None:
            return alpha, None
        total = alpha.sum()
        jumped = total.times(self.weights)
        arrived = wide.add(alpha, jumped)
        return arrived, (jumped.share_of(arrived), alpha.share_of(total))

    def retreat(self, occupancy: Occupancy, shares: Any) -> tuple[Occupancy, Occupancy]:
        """The occupancy before the jump, and the mass that landed on each state."""
        if shares is None:
            return occupancy, jnp.zeros_like(occupancy)
        landed = occupancy * shares[0]
        return occupancy - landed + landed.sum() * shares[1], landed


def expectations(
    graph: Automaton, scores: Float[Array, "frames columns"], length: Int[Array, ""], options: Options
) -> Expectations:
    """Run one sequence through one graph. Where no path fits, the total is `-inf` and the derivatives are zero."""
    arcs = _Bands(graph, graph.layout) if isinstance(graph.layout, Banded) else _ArcList(graph)
    leak = _Leak(graph.initial, options.leak)
    scores, labels, places = used_columns(scores, jnp.asarray(arcs.labels))

    def advance(alpha: Wide, t: Frame) -> tuple[Wide, Any]:
        leaked, leak_shares = leak.advance(alpha.normalized())
        arrived, shares = arcs.advance(leaked, wide.exp(take_from_row(scores, t, labels)))
        return wide.where(t < length, arrived, alpha), (shares, leak_shares)

    def finish(alpha: Wide) -> tuple[Wide, Occupancy, Any]:
        leaked, leak_shares = leak.advance(alpha.normalized())
        ends = leaked.times(wide.exp(graph.final))
        total = ends.sum()
        return total, jnp.where(total.is_zero(), 0, ends.share_of(total)), leak_shares

    def turn(alpha: Wide) -> Any:
        return *leak.retreat(*finish(alpha)[1:]), arcs.no_flow if options.count_arcs else None

    def retreat(carry: Any, t: Frame, saved: Any) -> tuple[Any, Array]:
        occupancy, landings, counts = carry
        earlier, flow, label_flow = arcs.retreat(occupancy, saved[0])
        earlier, landed = leak.retreat(earlier, saved[1])
        if options.leak:
            landings += jnp.where(t < length, landed, 0)
        if options.count_arcs:
            counts += jnp.where(t < length, flow, 0)
        posteriors = segment_sum(label_flow, labels, scores.shape[1])
        return (jnp.where(t < length, earlier, occupancy), landings, counts), jnp.where(t < length, posteriors, 0)

    start = wide.exp(graph.initial)
    alpha, (starts, landings, counts), posteriors = sweep(
        advance, turn, retreat, start, len(scores), options.low_memory
    )
    total, ends, _ = finish(alpha)
    counts = arcs.per_arc(counts) if options.count_arcs else None
    return Expectations(total.log(), all_columns(posteriors, places), counts, starts + landings, ends)
