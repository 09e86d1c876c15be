"""Forward-backward for a whole batch on one shared graph, in probabilities that are rescaled every frame.

A frame is then one product of the transition matrix with a `[states, batch]` array. Such probabilities can underflow
silently, so a floor is added to each, which makes them upper bounds, and the share of the total that the floors
invented is tracked. A sequence where that share could matter is computed again by the exact kernel.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxprefix.automata import exact
from jaxprefix.automata.automaton import Automaton
from jaxprefix.automata.exact import Expectations, Options
from jaxprefix.automata.indexing import by_slot, segment_sum, take
from jaxprefix.automata.layouts import Dense, Rows, Sparse
from jaxprefix.automata.sweep import Frame, sweep
from jaxprefix.automata.wide import Wide, finite_peak

__all__ = ["expectations"]

_FLOOR = 1e-30
_TOLERATED_SHARE = 1e-6

Batched = Float[Array, "n batch"]
Product = Callable[[Batched], Batched]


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


class _Backward(NamedTuple):
    """The carry of the backward scan. Its sums run over the frames passed so far, each divided by its frame's total."""

    beta: Batched
    exposure: Float[Array, " batch"]  # the sum of ones, which bounds what the floors added
    landings: Batched  # the sum of beta where a leak lands
    counts: Batched | None  # the sum of alpha at each arc's source times beta behind its target


def attempt(
    graph: Automaton, scores: Float[Array, "batch frames columns"], lengths: Int[Array, " batch"], options: Options
) -> tuple[Expectations, Bool[Array, " batch"]]:
    """The scaled pass alone, and for each sequence whether its result can be trusted."""
    assert isinstance(graph.layout, Dense | Sparse)
    (batch, frames, columns), entries = scores.shape, graph.layout.entries
    is_frame = jnp.arange(frames, dtype=jnp.int32)[None] < lengths[:, None]
    emissions, frame_scales = _exp_below_one(scores)
    emissions = jnp.where(is_frame[..., None], emissions, 1).transpose(1, 2, 0)
    weights, weight_scale = _exp_below_one(graph.weights)
    (initial, final), end_scales = _exp_below_one(jnp.stack([graph.initial, graph.final]))
    initial, final, jump = initial[:, None], final[:, None], options.leak * jnp.exp(graph.initial)[:, None]
    into_entries, into_sources = _products(graph, graph.layout, weights)
    # A dense graph's arcs are counted fastest by one product over all frames, which must then be kept.
    count_at_once = options.count_arcs and isinstance(graph.layout, Dense) and not options.low_memory

    def leaked(alpha: Batched) -> Batched:
        return alpha + jump if options.leak else alpha

    def unleaked(beta: Batched) -> Batched:
        return _rescaled(beta + jnp.sum(jump * (beta + _FLOOR), 0, keepdims=True) if options.leak else beta)[0]

    def closing(alpha: Batched) -> Float[Array, " batch"]:
        return jnp.sum(leaked(alpha) * (final + _FLOOR), 0)

    def advance(carry: tuple[Batched, Wide], t: Frame) -> tuple[Any, Any]:
        alpha, total = carry
        entered = into_entries(leaked(alpha)) * take(emissions[t], entries.labels)
        arrived = entered if entries.states is None else segment_sum(entered, entries.states, graph.num_states)
        arrived, scale = _rescaled(arrived)
        total = Wide(total.mantissa * jnp.where(t < lengths, scale, 1), total.exponent).normalized()
        saved = entered, leaked(alpha) if options.count_arcs else None
        return (jnp.where(t < lengths[None], arrived, alpha), total), saved

    def turn(carry: tuple[Batched, Wide]) -> _Backward:
        inverse, beta = 1 / closing(carry[0]), jnp.broadcast_to(final, carry[0].shape)
        counts = jnp.zeros((len(weights), batch), jnp.float32) if options.count_arcs and not count_at_once else None
        return _Backward(unleaked(beta), inverse, beta * inverse[None], counts)

    def retreat(carry: _Backward, t: Frame, saved: Any) -> tuple[_Backward, Any]:
        (beta, exposure, landings, counts), (entered, alpha) = carry, saved
        ahead = beta if entries.states is None else take(beta, entries.states)
        posteriors = segment_sum(entered * ahead, entries.labels, columns)
        inverse = jnp.where(t < lengths, 1 / posteriors.sum(0), 0)[None]
        ahead *= take(emissions[t], entries.labels)
        earlier = into_sources(ahead)
        if options.leak:
            landings += earlier * inverse
        if counts is not None:
            counts += take(alpha, graph.sources) * take(ahead * inverse, entries.of_arc)
        carry = _Backward(
            jnp.where(t < lengths[None], unleaked(earlier), beta), exposure + inverse[0], landings, counts
        )
        return carry, (posteriors * inverse, (ahead * inverse, alpha) if count_at_once else None)

    alpha, scale = _rescaled(jnp.broadcast_to(initial, (graph.num_states, batch)))
    start = alpha, Wide(scale, jnp.zeros_like(scale)).normalized()
    (alpha, total), back, (posteriors, factors) = sweep(advance, turn, retreat, start, frames, options.low_memory)
    counts = None if back.counts is None else back.counts.T
    if count_at_once:
        counts = jnp.einsum("teb,tsb->bes", *factors, precision="highest")[:, entries.of_arc, graph.sources]
    opening = jnp.sum(initial * back.beta, 0)
    scales = end_scales.sum() + jnp.where(is_frame, frame_scales + weight_scale, 0).sum(1)
    result = Expectations(
        log_total=total.log() + jnp.log(closing(alpha)) + scales,
        scores=posteriors.transpose(2, 0, 1),
        weights=None if counts is None else counts * weights[None],
        initial=(initial * back.beta / opening[None] + jump * back.landings).T,
        final=(leaked(alpha) * final / closing(alpha)[None]).T,
    )
    return result, _FLOOR * (1 + jump.sum()) * (back.exposure + 1 / opening) < _TOLERATED_SHARE


def _exp_below_one(x: Float[Array, "*rest n"]) -> tuple[Float[Array, "*rest n"], Float[Array, "*rest"]]:
    peak = finite_peak(x)
    return jnp.exp(x - peak[..., None]), peak


def _rescaled(x: Batched) -> tuple[Batched, Float[Array, " batch"]]:
    """Add the floor and divide by the sum, which is returned too."""
    total = x.sum(0) + len(x) * _FLOOR
    return (x + _FLOOR) * (1 / total)[None], total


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
    slots = list(zip(reads[rows.arcs], by_slot(weights, rows.arcs, 0), strict=True))

    def product(x: Batched) -> Batched:
        # Unrolled terms fuse into one pass; a gather followed by a reduction is several times slower.
        terms = [take(x, read) * weight[:, None] for read, weight in slots]
        return segment_sum(sum(terms[1:], terms[0]), rows.owners, size)

    return product
