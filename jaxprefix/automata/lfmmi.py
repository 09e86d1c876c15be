"""The lattice-free maximum mutual information (LF-MMI) loss."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxprefix.automata.automaton import Automaton
from jaxprefix.automata.full_sum import forward_backward

__all__ = ["lfmmi_loss"]

# Two float32 totals of the same paths can differ by this relative error.
_ROUNDING = 1e-5


def lfmmi_loss(
    scores: Float[Array, "batch frames columns"],
    lengths: Int[Array, " batch"],
    numerators: Automaton,
    denominator: Automaton,
    zero_infinity: bool = False,
    *,
    leak: float = 0.0,
    low_memory: bool = False,
) -> Float[Array, " batch"]:
    """Compute each sequence's LF-MMI loss: its log total over the denominator minus its log total over its numerator.

    The loss is never negative if each numerator holds a subset of the denominator's paths with the same weights, which
    `restrict` ensures. If either graph has no path that fits a sequence, the loss is `+inf` and its gradient is zero.

    Args:
        scores: The score of each column in each frame, as natural logarithms. They need not be normalised.
        lengths: The number of frames in each sequence. Later frames are padding and are ignored.
        numerators: The paths that spell each sequence's transcript, usually as a stack.
        denominator: The paths of all transcripts, usually as one graph for the whole batch.
        zero_infinity: Return 0 instead of `+inf` for a sequence that no path fits.
        leak: The coefficient of the leaky HMM, as in `forward_backward`. It applies only to the denominator.
        low_memory: Store fewer frames at the cost of a second forward pass, as in `forward_backward`.

    Example:
        >>> model = automata.estimate_ngram([[0], [1]])  # There are two transcripts, which are equally probable.
        >>> numerator = automata.hmm_graph(automata.restrict(model, [1]))
        >>> scores = np.log([[[0.5, 0.5], [0.2, 0.8]]])
        >>> loss = automata.lfmmi_loss(scores, [2], numerator, denominator=automata.hmm_graph(model))
        >>> print(f"{np.exp(-loss[0]):.2f}")  # The posterior probability of the transcript [1].
        0.80
    """
    numerator_total = forward_backward(numerators, scores, lengths, low_memory=low_memory).log_total
    denominator_total = forward_backward(denominator, scores, lengths, leak=leak, low_memory=low_memory).log_total
    loss = denominator_total - numerator_total

    # Only a rounding error is lifted to zero. A loss well below zero shows that the graphs do not match.
    is_rounding_error = (loss < 0) & (-loss < _ROUNDING * (1 + jnp.abs(numerator_total)))
    loss -= jax.lax.stop_gradient(jnp.where(is_rounding_error, loss, 0))

    is_impossible = jnp.minimum(numerator_total, denominator_total) == -jnp.inf
    impossible_loss = jnp.where(zero_infinity, 0, jnp.inf)
    return jnp.where(is_impossible, impossible_loss, loss)
