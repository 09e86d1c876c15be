"""Forward-backward for one sequence, accurate at any range of scores.

The forward scan carries the forward probabilities, `alpha`, as wide numbers (see `wide`). It saves each arc's share of
the mass that arrived at the arc's target. The backward scan pushes occupancies back through those shares. An occupancy
is the posterior probability of being in a state, so a plain float can hold it. The occupancy that passes through an
arc is called that arc's flow.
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
    """The static options of a forward-backward pass. `count_arcs` asks for the arc weights' derivative as well."""

    leak: float
    low_memory: bool
    count_arcs: bool = False


class Expectations(NamedTuple):
    """A log total, and its derivatives with respect to the scores and to each kind of weight."""

    log_total: Float[Array, "*batch"]
    scores: Float[Array, "*batch frames columns"]
    weights: Float[Array, "*batch arcs"] | None  # This is None unless `count_arcs` is set.
    initial: Float[Array, "*batch states"]
    final: Float[Array, "*batch states"]


class _Backward(NamedTuple):
    """The carry of the backward scan. Its sums run over the frames that the scan has passed."""

    occupancy: Occupancy
    landings: Occupancy  # The occupancy that the leak brought to each state.
    flows: Array | None  # The flow through each arc, if arcs are counted.


class _ArcList:
    """One frame of any graph, computed by gathers and scatters over its arcs."""

    def __init__(self, graph: Automaton):
        self.graph = graph
        self.labels = graph.labels
        self.weights = wide.exp(graph.weights)
        self.zero_flow = jnp.zeros_like(graph.weights)

    def advance(self, alpha: Wide, emissions: Wide) -> tuple[Wide, Any]:
        """Return alpha one frame later, and the shares that `retreat` needs."""
        terms = alpha.take(self.graph.sources).times(self.weights).times(emissions)
        arrived = terms.segment_sum(self.graph.targets, self.graph.num_states)
        # The shares are saved undivided, so that `retreat` divides once for each state instead of once for each arc.
        numerators = terms.in_units(take(arrived.exponent, self.graph.targets))
        return arrived, (numerators, arrived.mantissa)

    def retreat(self, occupancy: Occupancy, shares: Any) -> tuple[Occupancy, Array, Array]:
        """Return the occupancy one frame earlier, the flow through each arc, and the flow that reads each label."""
        numerators, denominators = shares
        flow = take(occupancy / denominators, self.graph.targets) * numerators
        earlier = segment_sum(flow, self.graph.sources, self.graph.num_states)
        return earlier, flow, flow

    def in_arc_order(self, flow: Array) -> Float[Array, " arcs"]:
        return flow


class _Bands:
    """One frame of a banded graph, computed by shifts. The methods are those of `_ArcList`."""

    def __init__(self, graph: Automaton, layout: Banded):
        self.graph = graph
        self.labels = jnp.asarray(layout.labels)
        band_weights = by_slot(graph.weights, layout.arcs, -jnp.inf)
        self.weights = [wide.exp(band) for band in band_weights]
        self.zero_flow = jnp.zeros_like(band_weights)

    def advance(self, alpha: Wide, emissions: Wide) -> tuple[Wide, Any]:
        terms = [alpha.shifted(distance).times(band) for distance, band in enumerate(self.weights)]
        arrived = wide.add(*terms)
        # The arcs into a state share their label, so its emission is applied once, after the sum.
        return arrived.times(emissions), [term.share_of(arrived) for term in terms]

    def retreat(self, occupancy: Occupancy, shares: Any) -> tuple[Occupancy, Array, Array]:
        flows = [occupancy * share for share in shares]
        earlier = flows[0]
        for distance in range(1, len(flows)):
            earlier += shift(flows[distance], -distance)
        return earlier, jnp.stack(flows), occupancy

    def in_arc_order(self, flow: Float[Array, "width states"]) -> Float[Array, " arcs"]:
        distances = self.graph.targets - self.graph.sources
        return flow[distances, self.graph.targets]


class _Leak:
    """The leaky HMM's jump from every state to the initial states, which happens between frames."""

    def __init__(self, initial: Float[Array, " states"], leak: float):
        self.weights = wide.exp(initial + jnp.log(jnp.float32(leak))) if leak else None

    def advance(self, alpha: Wide) -> tuple[Wide, Any]:
        """Return alpha after the jump, and the shares that `retreat` needs."""
        if self.weights is None:
            return alpha, None
        total = alpha.sum()
        jumped = total.times(self.weights)
        arrived = wide.add(alpha, jumped)
        return arrived, (jumped.share_of(arrived), alpha.share_of(total))

    def retreat(self, occupancy: Occupancy, shares: Any) -> tuple[Occupancy, Occupancy]:
        """Return the occupancy before the jump, and the occupancy that the jump brought to each state."""
        if shares is None:
            return occupancy, jnp.zeros_like(occupancy)
        landing_shares, departure_shares = shares
        landed = occupancy * landing_shares
        stayed = occupancy - landed
        return stayed + landed.sum() * departure_shares, landed


def expectations(
    graph: Automaton, scores: Float[Array, "frames columns"], length: Int[Array, ""], options: Options
) -> Expectations:
    """Run one sequence through one graph. If no path fits, the total is `-inf` and the derivatives are zero."""
    arcs = _Bands(graph, graph.layout) if isinstance(graph.layout, Banded) else _ArcList(graph)
    leak = _Leak(graph.initial, options.leak)
    scores, labels, places = used_columns(scores, jnp.asarray(arcs.labels))
    frames, columns = scores.shape

    def advance(alpha: Wide, t: Frame) -> tuple[Wide, Any]:
        leaked, leak_shares = leak.advance(alpha.normalized())
        emissions = wide.exp(take_from_row(scores, t, labels))
        arrived, arc_shares = arcs.advance(leaked, emissions)
        return wide.where(t < length, arrived, alpha), (arc_shares, leak_shares)

    def finish(alpha: Wide) -> tuple[Wide, Occupancy, Any]:
        """Return the total over all paths, the probability of ending in each state, and the last leak's shares."""
        leaked, leak_shares = leak.advance(alpha.normalized())
        ends = leaked.times(wide.exp(graph.final))
        total = ends.sum()
        final_occupancy = jnp.where(total.is_zero(), 0, ends.share_of(total))
        return total, final_occupancy, leak_shares

    def turn(alpha: Wide) -> _Backward:
        _, final_occupancy, leak_shares = finish(alpha)
        occupancy, landed = leak.retreat(final_occupancy, leak_shares)
        return _Backward(occupancy, landed, flows=arcs.zero_flow if options.count_arcs else None)

    def retreat(carry: _Backward, t: Frame, saved: Any) -> tuple[_Backward, Array]:
        occupancy, landings, flows = carry
        arc_shares, leak_shares = saved
        is_frame = t < length
        earlier, flow, label_flow = arcs.retreat(occupancy, arc_shares)
        earlier, landed = leak.retreat(earlier, leak_shares)
        if options.leak:
            landings += jnp.where(is_frame, landed, 0)
        if flows is not None:
            flows += jnp.where(is_frame, flow, 0)
        posteriors = segment_sum(label_flow, labels, columns)
        carry = _Backward(jnp.where(is_frame, earlier, occupancy), landings, flows)
        return carry, jnp.where(is_frame, posteriors, 0)

    start = wide.exp(graph.initial)
    alpha, backward, posteriors = sweep(advance, turn, retreat, start, frames, options.low_memory)
    total, final_occupancy, _ = finish(alpha)
    return Expectations(
        log_total=total.log(),
        scores=all_columns(posteriors, places),
        weights=arcs.in_arc_order(backward.flows) if options.count_arcs else None,
        # An initial weight is used when a path starts, and again whenever the leak jumps to its state.
        initial=backward.occupancy + backward.landings,
        final=final_occupancy,
    )
