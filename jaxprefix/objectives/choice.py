"""A language model's distribution over a set of answers, and the automaton loss on it."""

import chex
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxprefix.automata import Automaton, log_total
from jaxprefix.numerics import reduce_log_sum_exp

__all__ = ["choice_loss", "constrained_logprobs"]


def choice_loss(
    scores: Float[Array, "B arcs"], graphs: Automaton, accepted: Bool[Array, "B states"], normalized: Bool[Array, " B"]
) -> Float[Array, " B"]:
    """`-log P(accepted) + log P(all candidates)`: MMI's numerator and denominator, on one graph for each row.

    Args:
        scores: The log-probability of each arc's token, after the prompt and the arcs before it.
        graphs: A stack of tries, with a final state for each candidate.
        accepted: The final states that count as right.
        normalized: False for a row with no denominator, whose loss is the accepted set's marginal likelihood.
    """
    chex.assert_equal_shape([scores, graphs.weights])
    scored = graphs.replace(weights=graphs.weights + scores)
    numerator = log_total(scored.replace(final=jnp.where(accepted, graphs.final, -jnp.inf)))
    return jnp.where(normalized, log_total(scored), 0) - numerator


def constrained_logprobs(totals: Float[Array, "B C"], agrees: Bool[Array, "B C R"]) -> Float[Array, "B R"]:
    """Each token's log-probability, given the tokens before it and that the answer is one of the candidates.

    Args:
        totals: Each candidate's log-probability; `-inf` for padding.
        agrees: Whether a candidate has the answer's tokens up to and including each place.
    """
    left = reduce_log_sum_exp(jnp.where(agrees, totals[..., None], -jnp.inf), axes=1)
    return jnp.diff(left, axis=1, prepend=reduce_log_sum_exp(totals, axes=1, keepdims=True))
