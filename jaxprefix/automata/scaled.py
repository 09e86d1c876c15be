"""Forward-backward for a whole batch on one shared graph, in probabilities that are rescaled in every frame.

A frame is then one product of the transition matrix with a `[states, batch]` array. Rescaled probabilities can
underflow silently, so a small floor is added to each of them, which makes them upper bounds. The pass also bounds the
share of the total that is due to the floors. If that share could matter, the exact kernel computes the sequence again.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxprefix.automata import exact
from jaxprefix.automata.automaton import Automaton
from jaxprefix.automata.derivatives import sparse_jvp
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


@functools.partial(jax.custom_jvp, nondiff_argnums=(3,))
def expectations(
    graph: Automaton, scores: Float[Array, "batch frames columns"], lengths: Int[Array, " batch"], options: Options
) -> Expectations:
    """Run a batch through a graph with a dense or a sparse layout."""

    def any_untrusted(carry: tuple[Expectations, Array]) -> Bool[Array, ""]:
        _, is_trusted = carry
        return ~is_trusted.all()

    def recompute_one(carry: tuple[Expectations, Array]) -> tuple[Expectations, Array]:
        result, is_trusted = carry
        sequence = jnp.argmin(is_trusted)
        recomputed = exact.expectations(graph, scores[sequence], lengths[sequence], options)
        result = jax.tree.map(lambda rows, row: rows.at[sequence].set(row), result, recomputed)
        return result, is_trusted.at[sequence].set(True)

    result, _ = jax.lax.while_loop(any_untrusted, recompute_one, attempt(graph, scores, lengths, options))
    return result


@functools.partial(expectations.defjvp, symbolic_zeros=True)
def _expectations_jvp(options: Options, primals: tuple, tangents: tuple) -> tuple[Expectations, Expectations]:
    """Differentiate a loop over all sequences, since reverse mode cannot pass through a loop of unknown length.

    That loop does not serve `expectations` itself, because under `vmap` it would recompute every sequence.
    """

    def run(graph: Automaton, scores: Array, lengths: Array) -> Expectations:
        @jax.checkpoint
        def keep_or_recompute(sequence: tuple) -> Expectations:
            attempted, is_trusted, scores, length = sequence
            recompute = functools.partial(exact.expectations, graph, scores, length, options)
            return jax.lax.cond(is_trusted, lambda: attempted, recompute)

        attempted, is_trusted = attempt(graph, scores, lengths, options)
        return jax.lax.map(keep_or_recompute, (attempted, is_trusted, scores, lengths))

    return sparse_jvp(run, primals, tangents)


class _Forward(NamedTuple):
    """The carry of the forward scan."""

    alpha: Batched  # The forward probabilities, rescaled to sum to one.
    scale: Wide  # The product of the factors that rescaling has taken out of alpha.


class _Backward(NamedTuple):
    """The carry of the backward scan.

    The last three fields are sums over the frames that the scan has passed. Each term is divided by its frame's total,
    which is the sum over states of alpha times beta.
    """

    beta: Batched  # The backward probabilities, rescaled to sum to one.
    inverse_totals: Float[Array, " batch"]  # The terms are 1. Times the floor, this bounds the floors' share.
    landings: Batched  # The terms are beta just after a leak.
    counts: Batched | None  # The terms are alpha at each arc's source, times the emission and beta at its target.


def attempt(
    graph: Automaton, scores: Float[Array, "batch frames columns"], lengths: Int[Array, " batch"], options: Options
) -> tuple[Expectations, Bool[Array, " batch"]]:
    """Run the scaled pass alone, and say for each sequence whether its result can be trusted."""
    assert isinstance(graph.layout, Dense | Sparse)
    batch, frames, columns = scores.shape
    entries = graph.layout.entries

    # Every factor is scaled to at most one. The logarithms of the scales are added back to the total at the end.
    is_frame = jnp.arange(frames, dtype=jnp.int32)[None] < lengths[:, None]
    emissions, frame_scales = _scaled_exp(jnp.where(is_frame[..., None], scores, 0))
    emissions = emissions.transpose(1, 2, 0)  # [frames, columns, batch]
    weights, weight_scale = _scaled_exp(graph.weights)
    (initial, final), end_scales = _scaled_exp(jnp.stack([graph.initial, graph.final]))
    initial = initial[:, None]
    final = final[:, None]
    jump = options.leak * jnp.exp(graph.initial)[:, None]
    into_entries, into_sources = _products(graph, graph.layout, weights)

    # A dense graph's arcs are counted fastest by one product over all frames, but every frame must then be stored.
    count_after_scan = options.count_arcs and isinstance(graph.layout, Dense) and not options.low_memory
    count_in_scan = options.count_arcs and not count_after_scan

    def alpha_after_leak(alpha: Batched) -> Batched:
        # alpha sums to one, so the mass that jumps is `jump` itself.
        return alpha + jump if options.leak else alpha

    def beta_before_leak(beta: Batched) -> Batched:
        if options.leak:
            beta += jnp.sum(jump * (beta + _FLOOR), axis=0, keepdims=True)
        beta, _ = _rescaled(beta)
        return beta

    def total_at_end(alpha: Batched) -> Float[Array, " batch"]:
        return jnp.sum(alpha_after_leak(alpha) * (final + _FLOOR), axis=0)

    def advance(carry: _Forward, t: Frame) -> tuple[_Forward, Any]:
        leaked = alpha_after_leak(carry.alpha)
        entered = into_entries(leaked) * take(emissions[t], entries.labels)
        arrived = entered if entries.states is None else segment_sum(entered, entries.states, graph.num_states)
        arrived, frame_scale = _rescaled(arrived)
        mantissa = carry.scale.mantissa * jnp.where(t < lengths, frame_scale, 1)
        scale = Wide(mantissa, carry.scale.exponent).normalized()
        alpha = jnp.where(t < lengths[None], arrived, carry.alpha)
        return _Forward(alpha, scale), (entered, leaked if options.count_arcs else None)

    def turn(carry: _Forward) -> _Backward:
        inverse_total = _inverse(total_at_end(carry.alpha))
        beta = jnp.broadcast_to(final, carry.alpha.shape)
        counts = jnp.zeros((len(weights), batch), jnp.float32) if count_in_scan else None
        return _Backward(beta_before_leak(beta), inverse_total, beta * inverse_total[None], counts)

    def retreat(carry: _Backward, t: Frame, saved: Any) -> tuple[_Backward, Any]:
        beta, inverse_totals, landings, counts = carry
        entered, alpha = saved

        # Each frame is normalised by its own total, so the scales of alpha and beta cancel. Padding gets zero.
        entry_beta = beta if entries.states is None else take(beta, entries.states)
        column_mass = segment_sum(entered * entry_beta, entries.labels, columns)
        inverse_total = jnp.where(t < lengths, _inverse(column_mass.sum(0)), 0)[None]
        posteriors = column_mass * inverse_total

        onward = entry_beta * take(emissions[t], entries.labels)
        earlier = into_sources(onward)
        if options.leak:
            landings += earlier * inverse_total
        if counts is not None:
            counts += take(alpha, graph.sources) * take(onward * inverse_total, entries.of_arc)
        count_factors = (onward * inverse_total, alpha) if count_after_scan else None

        beta = jnp.where(t < lengths[None], beta_before_leak(earlier), beta)
        return _Backward(beta, inverse_totals + inverse_total[0], landings, counts), (posteriors, count_factors)

    alpha, scale = _rescaled(jnp.broadcast_to(initial, (graph.num_states, batch)))
    start = _Forward(alpha, Wide(scale, jnp.zeros_like(scale)).normalized())
    forward, backward, (posteriors, count_factors) = sweep(advance, turn, retreat, start, frames, options.low_memory)

    # An arc's own weight is the same in every frame, so it was left out of the sums.
    arc_counts = None
    if count_in_scan:
        arc_counts = backward.counts.T * weights[None]
    elif count_after_scan:
        by_entry_and_source = jnp.einsum("teb,tsb->bes", *count_factors, precision="highest")
        arc_counts = by_entry_and_source[:, entries.of_arc, graph.sources] * weights[None]

    inverse_start_total = _inverse(jnp.sum(initial * backward.beta, axis=0))
    end_total = total_at_end(forward.alpha)
    log_scales = end_scales.sum() + jnp.where(is_frame, frame_scales + weight_scale, 0).sum(1)
    result = Expectations(
        log_total=forward.scale.log() + jnp.log(end_total) + log_scales,
        scores=posteriors.transpose(2, 0, 1),
        weights=arc_counts,
        initial=(initial * backward.beta * inverse_start_total[None] + jump * backward.landings).T,
        final=(alpha_after_leak(forward.alpha) * final * _inverse(end_total)[None]).T,
    )
    # A floor adds about `_FLOOR` to its frame's total, so a frame with a tiny total may owe much of it to the floors.
    floor_share = _FLOOR * (1 + jump.sum()) * (backward.inverse_totals + inverse_start_total)
    return result, floor_share < _TOLERATED_SHARE


def _scaled_exp(x: Float[Array, "*rest n"]) -> tuple[Float[Array, "*rest n"], Float[Array, "*rest"]]:
    """Return `exp(x - peak)` and the peak, which is the maximum over the last axis."""
    peak = finite_peak(x)
    return jnp.exp(x - peak[..., None]), peak


def _rescaled(x: Batched) -> tuple[Batched, Float[Array, " batch"]]:
    """Add the floor to `x` and divide by the sum. Return the result and that sum."""
    total = x.sum(0) + len(x) * _FLOOR
    return (x + _FLOOR) * _inverse(total)[None], total


def _inverse(total: Float[Array, " batch"]) -> Float[Array, " batch"]:
    """Compute `1 / total` such that it and its derivatives are finite. A total below the floor is never trusted."""
    total = jnp.where(total < _FLOOR, _FLOOR, total)
    # JAX's derivative of a quotient squares the divisor, which would underflow, so the divisor is brought to one first.
    scale = 1 / jax.lax.stop_gradient(total)
    return scale / (total * scale)


def _products(graph: Automaton, layout: Dense | Sparse, weights: Float[Array, " arcs"]) -> tuple[Product, Product]:
    """Return functions that multiply by the transition matrix, which maps states to entries, and by its transpose."""
    num_entries = len(layout.entries.labels)
    arc_entries = layout.entries.of_arc
    if isinstance(layout, Sparse):
        into_entries = _sparse_product(layout.by_entry, weights, graph.sources, num_entries)
        into_sources = _sparse_product(layout.by_source, weights, arc_entries, graph.num_states)
        return into_entries, into_sources
    matrix = jnp.zeros((num_entries, graph.num_states), jnp.float32).at[arc_entries, graph.sources].add(weights)
    return _dense_product(matrix), _dense_product(matrix.T)


def _dense_product(matrix: Float[Array, "m n"]) -> Product:
    return lambda x: jnp.matmul(matrix, x, precision="highest")


def _sparse_product(rows: Rows, weights: Float[Array, " arcs"], inputs: Int[Any, " arcs"], size: int) -> Product:
    """Return a product with `size` output rows, in which arc `i` adds `weights[i] * x[inputs[i]]` to its owner."""
    slots = list(zip(inputs[rows.arcs], by_slot(weights, rows.arcs, 0), strict=True))

    def product(x: Batched) -> Batched:
        # Unrolled terms fuse into one pass, whereas a gather followed by a reduction is several times slower.
        terms = [take(x, slot_inputs) * slot_weights[:, None] for slot_inputs, slot_weights in slots]
        row_sums = sum(terms[1:], start=terms[0])
        return segment_sum(row_sums, rows.owners, size)

    return product
