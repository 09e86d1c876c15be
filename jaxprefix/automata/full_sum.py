"""The sum over all paths through a graph and a sequence of scores, and its derivatives."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxprefix.automata import exact, scaled
from jaxprefix.automata.automaton import Automaton
from jaxprefix.automata.checks import check_batch, sanitized_batch
from jaxprefix.automata.derivatives import is_perturbed
from jaxprefix.automata.dispatch import dispatch
from jaxprefix.automata.exact import Expectations, Options
from jaxprefix.automata.layouts import Dense, Sparse
from jaxprefix.automata.sharding import batch_sharded
from jaxprefix.errors import InputError

__all__ = ["FullSum", "directional_derivative", "expectations", "forward_backward"]


class FullSum(NamedTuple):
    """The result of `forward_backward`.

    Attributes:
        log_total: The logarithm of the summed weight of each sequence's paths, or `-inf` if no path fits.
        posteriors: The probability that a path reads each column in each frame. It is zero past a sequence's length,
            and it carries no gradient. To differentiate a weighted sum of posteriors, use `expected_cost`.

    Example:
        >>> scores = np.log([[[0.9, 0.1], [0.2, 0.8]]])
        >>> log_total, posteriors = automata.forward_backward(automata.ctc_graph([1]), scores, lengths=[2])
        >>> print(np.round(np.asarray(posteriors[0]), 2))
        [[0.88 0.12]
         [0.02 0.98]]
    """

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
    """Sum over all paths through a graph for each sequence, in float32.

    The result's `log_total` has first and second derivatives with respect to the scores and to the graph's arc, initial
    and final weights. If no path fits a sequence, its total is `-inf` and its gradient is zero.

    Args:
        graph: One graph for the whole batch, or a stack with one graph for each sequence.
        scores: The score of each column in each frame, as natural logarithms. They need not be normalised.
        lengths: The number of frames in each sequence. Later frames are padding and are ignored.
        leak: The coefficient of Kaldi's leaky HMM, as a Python number. Before each frame and after the last one, a path
            may jump from any state to state `s` with the weight `leak * exp(initial[s])`.
        low_memory: Store the states of about `2 * sqrt(frames)` frames instead of all frames, at the cost of a second
            forward pass.

    Raises:
        InputError: A shape, length, label or weight is invalid. If the invalid value is traced by `jax.jit`, that
            sequence's result is NaN instead.

    Example:
        >>> scores = np.log([[[0.9, 0.1], [0.2, 0.8]]])  # One sequence of two frames. Column 0 is the blank.
        >>> result = automata.forward_backward(automata.ctc_graph([1]), scores, lengths=[2])
        >>> print(f"{np.exp(result.log_total[0]):.2f}")  # 0.9 * 0.8 + 0.1 * 0.8 + 0.1 * 0.2
        0.82
    """
    if isinstance(leak, jax.core.Tracer) or not 0 <= leak < math.inf:
        raise InputError(f"leak must be a finite, non-negative Python number (static under jit), but it is {leak}.")
    scores, lengths = check_batch(graph, scores, lengths)
    return _forward_backward(scores, lengths, graph, options=Options(float(leak), low_memory))


@functools.partial(jax.jit, static_argnames="options")
@batch_sharded
def _forward_backward(scores: Array, lengths: Array, graph: Automaton, *, options: Options) -> FullSum:
    frames = scores.shape[1]
    log_total, posteriors = _full_sum(options, *sanitized_batch(graph, scores, lengths))
    # `sanitized_batch` adds a frame to a batch that has none.
    return FullSum(log_total, jax.lax.stop_gradient(posteriors[:, :frames]))


def expectations(options: Options, graph: Automaton, scores: Array, lengths: Array, is_valid: Array) -> Expectations:
    """Run the kernel that suits the graph's layout, and turn the results of invalid sequences into NaN."""
    if isinstance(graph.layout, Dense | Sparse):
        result = scaled.expectations(graph, scores, lengths, options)
    else:
        graph_axis = 0 if graph.is_stack else None
        one_sequence = functools.partial(exact.expectations, options=options)
        all_sequences = jax.vmap(one_sequence, in_axes=(graph_axis, 0, 0))
        result = dispatch(lambda graph: all_sequences(graph, scores, lengths), graph)
    # Multiplying by NaN, unlike selecting it, also makes the derivatives NaN.
    factors = jnp.where(is_valid, 1, jnp.float32(jnp.nan))
    return jax.tree.map(lambda x: x * jnp.expand_dims(factors, range(1, x.ndim)), result)


def directional_derivative(
    gradients: Expectations, graph_tangent: Automaton, scores_tangent: Array, lengths: Array
) -> Float[Array, " batch"]:
    """Multiply each sequence's gradients by the tangents, of which any may be a symbolic zero, and add them up."""
    derivative = jnp.zeros_like(gradients.log_total)
    if is_perturbed(scores_tangent):
        is_frame = jnp.arange(scores_tangent.shape[1], dtype=jnp.int32)[None] < lengths[:, None]
        derivative += jnp.sum(gradients.scores * jnp.where(is_frame[..., None], scores_tangent, 0), axis=(1, 2))
    for name in ("weights", "initial", "final"):
        tangent = getattr(graph_tangent, name)
        if is_perturbed(tangent):
            derivative += jnp.sum(getattr(gradients, name) * jnp.atleast_2d(tangent), axis=1)
    return derivative


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _full_sum(options: Options, graph: Automaton, scores: Array, lengths: Array, is_valid: Array) -> tuple:
    result = expectations(options, graph, scores, lengths, is_valid)
    return result.log_total, result.scores


@functools.partial(_full_sum.defjvp, symbolic_zeros=True)
def _full_sum_jvp(options: Options, primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    """The kernels compute the gradients along with the total. A second derivative differentiates the kernels."""
    _, _, lengths, _ = primals
    graph_tangent, scores_tangent, _, _ = tangents
    # Counting the arcs costs as much as everything else, so it is done only if their weights are being differentiated.
    result = expectations(options._replace(count_arcs=is_perturbed(graph_tangent.weights)), *primals)
    derivative = directional_derivative(result, graph_tangent, scores_tangent, lengths)
    derivative = jnp.where(result.log_total == -jnp.inf, 0, derivative)
    return (result.log_total, result.scores), (derivative, jnp.zeros_like(result.scores))
