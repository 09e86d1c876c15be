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
    """The result of `forward_backward`.

    Attributes:
        log_total: The logarithm of the summed weight of each sequence's paths, or `-inf` if no path fits.
        posteriors: The probability that a path reads each column in each frame. It is zero past a sequence's length,
            and it carries no gradient.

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

    The result's `log_total` has first derivatives with respect to the scores and to the graph's arc, initial and final
    weights. If no path fits a sequence, its total is `-inf` and its gradient is zero.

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


def _expectations(options: Options, graph: Automaton, scores: Array, lengths: Array, is_valid: Array) -> Expectations:
    """Run the kernel that suits the graph's layout, and turn the results of invalid sequences into NaN."""
    if isinstance(graph.layout, Dense | Sparse):
        result = scaled.expectations(graph, scores, lengths, options)
    else:
        graph_axis = 0 if graph.is_stack else None
        one_sequence = functools.partial(exact.expectations, options=options)
        result = jax.vmap(one_sequence, in_axes=(graph_axis, 0, 0))(graph, scores, lengths)
    return jax.tree.map(lambda x: jnp.where(_per_sequence(is_valid, x), x, jnp.nan), result)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _full_sum(options: Options, graph: Automaton, scores: Array, lengths: Array, is_valid: Array) -> tuple:
    """The kernels compute the derivatives along with the total, so the backward rule only has to scale them."""
    result = _expectations(options, graph, scores, lengths, is_valid)
    return result.log_total, result.scores


def _forward(options: Options, graph: Any, *batch: Any) -> tuple[tuple[Array, Array], Any]:
    # Counting the arcs costs as much as everything else, so it is done only if their weights are being differentiated.
    options = options._replace(count_arcs=graph.weights.perturbed)
    graph, *batch = custom_vjp_primal_tree_values((graph, *batch))
    result = _expectations(options, graph, *batch)
    return (result.log_total, result.scores), (graph, result)


def _backward(options: Options, saved: tuple[Automaton, Expectations], cotangents: tuple) -> tuple:
    graph, result = saved
    cotangent, _ = cotangents  # The posteriors carry no gradient.
    if isinstance(cotangent, SymbolicZero):
        return None, None, None, None
    cotangent = jnp.where(result.log_total == -jnp.inf, 0, cotangent)
    gradients = jax.tree.map(lambda x: x * _per_sequence(cotangent, x), result)
    graph_gradient = Automaton(
        sources=None,
        targets=None,
        labels=None,
        outputs=None,
        weights=gradients.weights,
        initial=gradients.initial,
        final=gradients.final,
        layout=None,
    )
    if not graph.is_stack:
        graph_gradient = jax.tree.map(lambda x: x.sum(0), graph_gradient)
    return graph_gradient, gradients.scores, None, None


_full_sum.defvjp(_forward, _backward, symbolic_zeros=True)


def _per_sequence(values: Array, like: Array) -> Array:
    """Add trailing axes to one value for each sequence, so that the values broadcast against `like`."""
    return jnp.expand_dims(values, range(1, like.ndim))
