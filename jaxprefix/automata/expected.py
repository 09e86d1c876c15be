"""Expectations under the distribution over a graph's paths: of a cost, and of the paths' own surprise.

The expectation of a value that adds along a path is the derivative of the log total in the direction of that value.
Second derivatives are symmetric, so the expectation's gradient is the derivative of the posteriors in that same
direction. One pass in forward mode gives it, in about twice the memory of `forward_backward`.
"""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxprefix.automata.arrays import as_array
from jaxprefix.automata.automaton import Automaton
from jaxprefix.automata.checks import check_batch, sanitized_batch
from jaxprefix.automata.derivatives import is_perturbed
from jaxprefix.automata.exact import Expectations, Options
from jaxprefix.automata.full_sum import directional_derivative, expectations
from jaxprefix.automata.sharding import batch_sharded
from jaxprefix.errors import InputError

__all__ = ["entropy", "expected_cost"]


def expected_cost(
    graph: Automaton,
    scores: Float[Array, "batch frames columns"],
    lengths: Int[Array, " batch"],
    costs: Float[Array, "batch frames columns"],
    *,
    low_memory: bool = False,
) -> Float[Array, " batch"]:
    """Compute the mean cost of each sequence's paths, weighted by their posterior probabilities, in float32.

    This is the risk that sMBR training minimises. It can be differentiated with respect to the scores, the costs and
    the graph's weights. If no path fits a sequence, its result and its gradient are zero.

    Args:
        graph: One graph for the whole batch, or a stack with one graph for each sequence.
        scores: The score of each column in each frame, as natural logarithms. They need not be normalised.
        lengths: The number of frames in each sequence. Later frames are padding and are ignored.
        costs: The cost of reading each column in each frame. A path's cost is the sum over its frames. A cost that is
            not finite makes its sequence's result NaN, unless it is in a padding frame or its score is `-inf`.
        low_memory: Store fewer frames at the cost of a second forward pass, as in `forward_backward`.

    Raises:
        InputError: A shape, length, label or weight is invalid, as in `forward_backward`.

    Example:
        >>> graph = automata.Automaton.from_arcs([(0, 0, 0), (0, 0, 1)], initial={0: 0.0}, final={0: 0.0})
        >>> scores = np.log([[[0.9, 0.1], [0.2, 0.8]]])
        >>> errors = 1 - np.eye(2)[[[0, 1]]]  # The right columns are 0 and then 1.
        >>> print(f"{automata.expected_cost(graph, scores, [2], errors)[0]:.2f}")  # 0.1 + 0.2
        0.30
    """
    scores, lengths = check_batch(graph, scores, lengths)
    costs = as_array(costs)
    if costs.shape != scores.shape:
        raise InputError(f"costs must have the shape of scores, {scores.shape}, but it has shape {costs.shape}.")
    return _expected_cost(scores, lengths, graph, costs, options=Options(0.0, low_memory))


def entropy(
    graph: Automaton,
    scores: Float[Array, "batch frames columns"],
    lengths: Int[Array, " batch"],
    *,
    low_memory: bool = False,
) -> Float[Array, " batch"]:
    """Compute the entropy of the posterior distribution over each sequence's paths, in nats and in float32.

    It can be differentiated with respect to the scores and the graph's weights. If no path fits a sequence, its
    entropy and its gradient are zero.

    Args:
        graph: One graph for the whole batch, or a stack with one graph for each sequence.
        scores: The score of each column in each frame, as natural logarithms. They need not be normalised.
        lengths: The number of frames in each sequence. Later frames are padding and are ignored.
        low_memory: Store fewer frames at the cost of a second forward pass, as in `forward_backward`.

    Raises:
        InputError: A shape, length, label or weight is invalid, as in `forward_backward`.

    Example:
        >>> nats = automata.entropy(automata.ctc_graph([1]), np.zeros((1, 2, 2)), lengths=[2])
        >>> print(f"{np.exp(nats[0]):.2f}")  # There are three alignments, which are equally probable.
        3.00
    """
    scores, lengths = check_batch(graph, scores, lengths)
    return _entropy(scores, lengths, graph, options=Options(0.0, low_memory))


@functools.partial(jax.jit, static_argnames="options")
@batch_sharded
def _expected_cost(scores: Array, lengths: Array, graph: Automaton, costs: Array, *, options: Options) -> Array:
    graph, scores, lengths, is_valid = sanitized_batch(graph, scores, lengths)
    # `sanitized_batch` adds a frame to a batch that has none.
    costs = jnp.pad(costs.astype(jnp.float32), [(0, 0), (0, scores.shape[1] - costs.shape[1]), (0, 0)])
    return _mean_cost(options, graph, scores, lengths, is_valid, _where_readable(costs, scores, lengths))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _mean_cost(
    options: Options, graph: Automaton, scores: Array, lengths: Array, is_valid: Array, costs: Array
) -> Float[Array, " batch"]:
    posteriors = expectations(options, graph, scores, lengths, is_valid).scores
    return jnp.sum(posteriors * costs, axis=(1, 2))


@functools.partial(_mean_cost.defjvp, symbolic_zeros=True)
def _mean_cost_jvp(options: Options, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    graph, scores, lengths, is_valid, costs = primals
    graph_tangent, scores_tangent, _, _, costs_tangent = tangents
    posteriors = expectations(options, graph, scores, lengths, is_valid).scores

    def run(scores: Array) -> Expectations:
        counting = options._replace(count_arcs=is_perturbed(graph_tangent.weights))
        return _renormalised(expectations(counting, graph, scores, lengths, is_valid))

    _, gradients = jax.jvp(run, (scores,), (_centred(costs, posteriors),))
    derivative = directional_derivative(gradients, graph_tangent, scores_tangent, lengths)
    if is_perturbed(costs_tangent):
        derivative += jnp.sum(posteriors * costs_tangent, axis=(1, 2))
    return jnp.sum(posteriors * costs, axis=(1, 2)), derivative


@functools.partial(jax.jit, static_argnames="options")
@batch_sharded
def _entropy(scores: Array, lengths: Array, graph: Automaton, *, options: Options) -> Array:
    graph, scores, lengths, is_valid = sanitized_batch(graph, scores, lengths)
    posteriors = expectations(options, *jax.lax.stop_gradient((graph, scores)), lengths, is_valid).scores
    centred = _centred(_where_readable(scores, scores, lengths), posteriors)
    centred = jnp.where(scores == -jnp.inf, -jnp.inf, centred)
    return _path_entropy(options._replace(count_arcs=True), graph, centred, lengths, is_valid)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _path_entropy(options: Options, graph: Automaton, scores: Array, lengths: Array, is_valid: Array) -> Array:
    return _entropy_of(expectations(options, graph, scores, lengths, is_valid), graph, scores, lengths)


@functools.partial(_path_entropy.defjvp, symbolic_zeros=True)
def _path_entropy_jvp(options: Options, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """The changes of the log total and of the paths' scores cancel, which leaves the change of the distribution."""
    graph, scores, lengths, is_valid = primals
    graph_tangent, scores_tangent, _, _ = tangents

    def run(scores: Array, weights: Array, initial: Array, final: Array) -> Expectations:
        weighted = graph.replace(weights=weights, initial=initial, final=final)
        return _renormalised(expectations(options, weighted, scores, lengths, is_valid))

    terms = (scores, graph.weights, graph.initial, graph.final)
    result, gradients = jax.jvp(run, terms, jax.tree.map(_finite, terms))
    derivative = -directional_derivative(gradients, graph_tangent, scores_tangent, lengths)
    return _entropy_of(result, graph, scores, lengths), derivative


def _entropy_of(result: Expectations, graph: Automaton, scores: Array, lengths: Array) -> Float[Array, " batch"]:
    """A path's surprise is the log total minus its score, so the entropy is the log total minus the mean score."""
    finite_graph = graph.replace(
        weights=_finite(graph.weights), initial=_finite(graph.initial), final=_finite(graph.final)
    )
    nats = _finite(result.log_total) - directional_derivative(result, finite_graph, _finite(scores), lengths)
    # Rounding can take the entropy of a certain path below zero.
    return nats - jax.lax.stop_gradient(jnp.minimum(nats, 0))


def _centred(values: Float[Array, "batch frames columns"], posteriors: Array) -> Float[Array, "batch frames columns"]:
    """Subtract each frame's mean, which every path gets alike, so that sums along a path stay small and accurate."""
    return values - jax.lax.stop_gradient(jnp.sum(posteriors * values, axis=-1, keepdims=True))


def _renormalised(result: Expectations) -> Expectations:
    """Make each frame's posteriors sum to one again. Rounding lets that sum drift, and its derivatives far more."""
    sums = result.scores.sum(axis=-1, keepdims=True)
    return result._replace(scores=result.scores / jnp.where(sums == 0, 1, sums))


def _where_readable(values: Array, scores: Array, lengths: Array) -> Float[Array, "batch frames columns"]:
    """Put zero where no path can read a value, which is in padding frames and where the score is `-inf`."""
    is_frame = jnp.arange(scores.shape[1], dtype=jnp.int32)[None] < lengths[:, None]
    return jnp.where(is_frame[..., None] & (scores != -jnp.inf), values, 0)


def _finite(x: Array) -> Array:
    """Replace `-inf`, whose probability is zero, by zero."""
    return jnp.where(x == -jnp.inf, 0, x)
