"""The sum over all paths through a graph and a sequence of scores, and its derivatives."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jaxtyping import Array, Float, Int

from jaxprefix.automata import exact, scaled
from jaxprefix.automata.automaton import Automaton
from jaxprefix.automata.checks import check_batch, sanitized_batch
from jaxprefix.automata.exact import Expectations, Options
from jaxprefix.automata.layouts import Dense, Sparse
from jaxprefix.automata.sharding import batch_sharded
from jaxprefix.errors import InputError

__all__ = ["FullSum", "forward_backward"]


class FullSum(NamedTuple):
    """The result of `forward_backward`."""

    log_total: Float[Array, " batch"]
    posteriors: Float[Array, "batch frames columns"]


def forward_backward(
    graph: Automaton,
    scores: Float[Array, "batch frames columns"],
    lengths: Int[Array, " batch"],
    *,
    leak: float = 0.0,
    low_memory: bool = False,
) -> FullSum:
    """Sum each sequence's paths through `graph`, which is shared or a stack, in float32.

    `log_total` has first derivatives with respect to the scores, which need not be normalised, and to the arc,
    initial and final weights. It is `-inf`, with zero gradient, where no path fits. `posteriors` is the probability
    that a path reads each column in each frame; it is zero past a sequence's length and carries no gradient.

    Args:
        leak: The leaky HMM's coefficient, a Python number. Before each frame and after the last, a path may jump from
            any state to state `s` with weight `leak * exp(initial[s])`.
        low_memory: Keep the states of about `2 * sqrt(frames)` frames and not of all, for one more forward pass.

    Raises:
        InputError: A shape, length, label or weight is invalid. If it is traced, that sequence's result is NaN.
    """
    if isinstance(leak, jax.core.Tracer) or not 0 <= leak < math.inf:
        raise InputError(f"leak must be a finite, non-negative Python number (static under jit), got {leak}")
    return _forward_backward(*check_batch(graph, scores, lengths), graph, options=Options(float(leak), low_memory))


@functools.partial(jax.jit, static_argnames="options")
@batch_sharded
def _forward_backward(scores: Array, lengths: Array, graph: Automaton, *, options: Options) -> FullSum:
    frames = scores.shape[1]
    log_total, posteriors = _fused(options, *sanitized_batch(graph, scores, lengths))
    return FullSum(log_total, jax.lax.stop_gradient(posteriors[:, :frames]))


def _expectations(options: Options, graph: Automaton, scores: Array, lengths: Array, valid: Array) -> Expectations:
    if isinstance(graph.layout, Dense | Sparse):
        result = scaled.expectations(graph, scores, lengths, options)
    else:
        one_sequence = functools.partial(exact.expectations, options=options)
        result = jax.vmap(one_sequence, (0 if graph.is_stack else None, 0, 0))(graph, scores, lengths)
    return jax.tree.map(lambda x: jnp.where(_per_sequence(valid, x), x, jnp.nan), result)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _fused(options: Options, graph: Automaton, scores: Array, lengths: Array, valid: Array) -> tuple[Array, Array]:
    return _expectations(options, graph, scores, lengths, valid)[:2]


def _fused_forward(options: Options, graph: Any, *batch: Any) -> tuple[tuple[Array, Array], Any]:
    """Count the arcs only if their weights are being differentiated, since that costs as much as the rest."""
    options = options._replace(count_arcs=graph.weights.perturbed)
    graph, *batch = custom_vjp_primal_tree_values((graph, *batch))
    result = _expectations(options, graph, *batch)
    return result[:2], (graph, result)


def _fused_backward(options: Options, saved: tuple[Automaton, Expectations], cotangents: tuple) -> tuple:
    (graph, result), cotangent = saved, cotangents[0]
    if isinstance(cotangent, SymbolicZero):
        return None, None, None, None
    cotangent = jnp.where(result.log_total == -jnp.inf, 0, cotangent)
    _, scores, *ends = jax.tree.map(lambda x: x * _per_sequence(cotangent, x), result)
    weights, initial, final = ends if graph.is_stack else jax.tree.map(lambda x: x.sum(0), ends)
    return Automaton(None, None, None, None, weights, initial, final, None), scores, None, None


_fused.defvjp(_fused_forward, _fused_backward, symbolic_zeros=True)


def _per_sequence(values: Array, like: Array) -> Array:
    return jnp.expand_dims(values, range(1, like.ndim))
