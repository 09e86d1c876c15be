"""Forward-backward for a whole batch on one shared graph, in probabilities that are rescaled every frame.

A frame is then one product of the transition matrix with a `[states, batch]` array. Such probabilities can underflow
silently, so a floor is added to each, which makes them upper bounds, and the share of the total that the floors
invented is tracked. A sequence where that share could matter is computed again by the exact kernel.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxprefix.automata import exact
from jaxprefix.automata.automaton import Automaton
from jaxprefix.automata.exact import Expectations, Options
from jaxprefix.automata.indexing import segment_sum, take
from jaxprefix.automata.layouts import Dense, Rows, Sparse
from jaxprefix.automata.sweep import Frame, sweep
from jaxprefix.automata.wide import Wide

_FLOOR = 1e-30
_TOLERATED_SHARE = 1e-6

Product = Callable[[Float[Array, "n batch"]], Float[Array, "m batch"]]


def expectations(
    graph: Automaton, scores: Float[Array, "batch frames columns"], lengths: Int[Array, " batch"], options: Options
) -> Expectations:
    """Run a batch through a graph with a dense or sparse layout."""

    def redo_one(state: tuple[Expectations, Array]) -> tuple[Expectations, Array]:
        result, trusted = state
        b = jnp.argmin(trusted)
        redone = exact.expectations(graph, scores[b], lengths[b], options)
        return jax.tree.map(lambda x, row: x.at[b].set(row), (result, trusted), (redone, True))

    return jax.lax.while_loop(lambda state: ~state[1].all(), redo_one, attempt(graph, scores, lengths, options))[0]


def attempt(
    graph: Automaton, scores: Float[Array, "batch frames columns"], lengths: Int[Array, " batch"], options: Options
) -> tuple[Expectations, Bool[Array, " batch"]]:
    """The scaled pass alone, and for each sequence whether its result can be trusted."""
    assert isinstance(graph.layout, Dense | Sparse)
    batch, frames, columns = scores.shape
    entries = graph.layout.entries
    (weights, weight_scale), (initial, initial_scale), (final, final_scale), (emissions, frame_scales) = map(
        _exp_below_one, (graph.weights, graph.initial, graph.final, scores)
    )
    emissions, initial, final = emissions.transpose(1, 2, 0), initial[:, None], final[:, None]
    into_entries, into_sources = _products(graph, graph.layout, weights)
    jump = options.leak * jnp.exp(graph.initial)[:, None]

    def leaked(alpha: Array) -> Array:
        return alpha + jump if options.leak else alpha

    def unleaked(beta: Array) -> Array:
        return _rescaled(beta + jnp.sum(jump * beta, 0, keepdims=True) if options.leak else beta)[0]

    def advance(carry: tuple[Array, Wide], t: Frame) -> tuple[Any, Any]:
        alpha, total = carry
        entered = into_entries(leaked(alpha)) * take(emissions[t], entries.labels)
        arrived = entered if entries.states is None else segment_sum(entered, entries.states, graph.num_states)
        arrived, scale = _rescaled(arrived + _FLOOR)
        total = Wide(total.mantissa * jnp.where(t < lengths, scale, 1), total.exponent).normalized()
        saved = entered, leaked(alpha) if options.count_arcs else None
        return (jnp.where(t < lengths[None], arrived, alpha), total), saved

    def closing(alpha: Array) -> Array:
        return jnp.sum(leaked(alpha) * (final + _FLOOR), 0)

    def turn(carry: tuple[Array, Wide]) -> Any:
        inverse, beta = 1 / closing(carry[0]), jnp.broadcast_to(final + _FLOOR, carry[0].shape)
        counts = jnp.zeros((len(weights), batch), jnp.float32) if options.count_arcs else None
        return unleaked(beta), inverse, beta * inverse[None], counts

    def retreat(carry: Any, t: Frame, saved: Any) -> tuple[Any, Array]:
        (beta, exposure, landings, counts), (entered, alpha) = carry, saved
        ahead = beta if entries.states is None else take(beta, entries.states)
        posteriors = segment_sum(entered * ahead, entries.labels, columns)
        inverse = jnp.where(t < lengths, 1 / posteriors.sum(0), 0)[None]
        ahead *= take(emissions[t], entries.labels)
        earlier = into_sources(ahead) + _FLOOR
        if options.leak:
            landings += earlier * inverse
        if options.count_arcs:
            counts += take(alpha, graph.sources) * take(ahead * inverse, entries.of_arc)
        beta = jnp.where(t < lengths[None], unleaked(earlier), beta)
        return (beta, exposure + inverse[0], landings, counts), posteriors * inverse

    alpha, scale = _rescaled(jnp.broadcast_to(initial + _FLOOR, (graph.num_states, batch)))
    start = alpha, Wide(scale, jnp.zeros_like(scale)).normalized()
    (alpha, total), (beta, exposure, landings, counts), posteriors = sweep(
        advance, turn, retreat, start, frames, options.low_memory
    )
    opening = jnp.sum(initial * beta, 0)
    scales = jnp.sum(jnp.where(jnp.arange(frames)[None] < lengths[:, None], frame_scales + weight_scale, 0), 1)
    result = Expectations(
        log_total=total.log() + jnp.log(closing(alpha)) + initial_scale + final_scale + scales,
        scores=posteriors.transpose(2, 0, 1),
        weights=(counts * weights[:, None]).T if options.count_arcs else None,
        initial=(initial * beta / opening[None] + jump * landings).T,
        final=(leaked(alpha) * final / closing(alpha)[None]).T,
    )
    # Each floor adds `_FLOOR` times a rescaled vector's sum to a frame's total, whose inverse `exposure` has summed.
    return result, _FLOOR * (1 + jump.sum()) * (exposure + 1 / opening) < _TOLERATED_SHARE


def _exp_below_one(x: Float[Array, "*rest n"]) -> tuple[Float[Array, "*rest n"], Float[Array, "*rest"]]:
    peak = jnp.max(x, -1)
    peak = jnp.where(jnp.isfinite(peak), peak, 0)
    return jnp.exp(x - peak[..., None]), peak


def _rescaled(x: Float[Array, "n batch"]) -> tuple[Float[Array, "n batch"], Float[Array, " batch"]]:
    total = x.sum(0)
    return x * (1 / total)[None], total


def _products(graph: Automaton, layout: Dense | Sparse, weights: Float[Array, " arcs"]) -> tuple[Product, Product]:
    """Multiplication by the matrix from states to entries, and by its transpose."""
    shape, of_arc = (len(layout.entries.labels), graph.num_states), layout.entries.of_arc
    if isinstance(layout, Sparse):
        return (
            _sparse_product(layout.by_entry, weights, graph.sources, shape[0]),
            _sparse_product(layout.by_source, weights, of_arc, shape[1]),
        )
    matrix = jnp.zeros(shape, jnp.float32).at[of_arc, graph.sources].add(weights)
    return _dense_product(matrix), _dense_product(matrix.T)


def _dense_product(matrix: Float[Array, "m n"]) -> Product:
    return lambda x: jnp.matmul(matrix, x, precision="highest")


def _sparse_product(rows: Rows, weights: Float[Array, " arcs"], reads: Any, size: int) -> Product:
    slots = list(zip(reads[rows.arcs], jnp.where(rows.arcs >= 0, weights[rows.arcs], 0), strict=True))
    # Unrolled terms fuse into one pass; a gather followed by a reduction is several times slower.
    return lambda x: segment_sum(sum(take(x, read) * weight[:, None] for read, weight in slots), rows.owners, size)
