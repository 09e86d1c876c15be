"""Log-probabilities and entropies from states, a tile of logits at a time."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxprefix.models.products import product, project, transposed
from jaxprefix.programs.blocks import block_size, for_blocks, get_block, set_block

__all__ = ["Readout", "read_out"]

_ROWS = 256
_WORDS = 2048


class Readout(NamedTuple):
    """See `Replay`."""

    logprobs: Float[Array, "..."]
    entropy: Float[Array, "..."]
    accuracy: Float[Array, "..."]
    exit_distribution: Float[Array, "..."] | None = None


class _Tile(NamedTuple):
    """The logits of some rows for a run of words.

    The last run ends with the vocabulary, so it may overlap the one before; `fresh` marks the words not yet counted.
    """

    start: Int[Array, ""]
    head: Float[Array, "words D"]
    logits: Float[Array, "rows words"]
    fresh: Bool[Array, "1 words"]
    is_target: Bool[Array, "rows words"]


def _tile(states: Float[Array, "rows D"], head: Float[Array, "V D"], targets: Array, index: Array, bf16: bool) -> _Tile:
    size = min(_WORDS, len(head))
    start = jnp.minimum(index * size, len(head) - size)
    part, words = lax.dynamic_slice_in_dim(head, start, size), (start + jnp.arange(size))[None]
    fresh = words >= index * size
    return _Tile(start, part, project(states, part, bf16, transpose_b=True), fresh, fresh & (words == targets[:, None]))


@functools.partial(jax.custom_vjp, nondiff_argnums=(4,))
def read_out(
    states: Float[Array, "T D"], head: Float[Array, "V D"], targets: Int[Array, " T"], count: Int[Array, ""], bf16: bool
) -> Readout:
    """Give each of the first `count` rows its target's log-probability, and the entropy of `softmax(head @ state)`."""
    return _read_out_forward(states, head, targets, count, bf16)[0]


def _read_out_forward(states: Array, head: Array, targets: Array, count: Array, bf16: bool) -> tuple[Readout, tuple]:
    size = block_size(len(states), _ROWS)

    def read_block(block: Array, results: tuple) -> tuple:
        rows, row_targets = get_block((states, targets), block, size)

        def absorb(index: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
            # With x = logit - peak, `total` sums exp(x) and `moment` sums x exp(x).
            old_peak, total, moment, picked = state
            tile = _tile(rows, head, row_targets, index, bf16)
            peak = jnp.maximum(old_peak, tile.logits.max(axis=1))
            x, shift = tile.logits - peak[:, None], old_peak - peak
            weights = jnp.where(tile.fresh, jnp.exp(x), 0)
            moment = jnp.exp(shift) * (moment + shift * total) + (weights * x).sum(axis=1)
            total = jnp.exp(shift) * total + weights.sum(axis=1)
            return peak, total, moment, picked + jnp.where(tile.is_target, tile.logits, 0).sum(axis=1)

        zeros = jnp.zeros(size, states.dtype)
        peak, total, moment, picked = for_blocks((0, len(head)), _WORDS, absorb, (zeros - 1e30, zeros, zeros, zeros))
        log_total = jnp.log(total)
        return set_block(results, block, (picked - peak, log_total - moment / total, peak, log_total))

    margin, entropy, peak, log_total = for_blocks((0, count), size, read_block, (jnp.zeros_like(states[:, 0]),) * 4)
    readout = Readout(margin - log_total, entropy, (margin == 0).astype(margin.dtype))
    return readout, (states, head, targets, count, entropy, peak, log_total)


def _read_out_backward(bf16: bool, saved: tuple, cotangent: Readout) -> tuple:
    states, head, targets, count, *statistics = saved
    size = block_size(len(states), _ROWS)

    def pull_block(block: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        rows, row_targets = get_block((states, targets), block, size)
        entropy, peak, log_total, d_logprob, d_entropy = (
            x[:, None] for x in get_block((*statistics, cotangent.logprobs, cotangent.entropy), block, size)
        )

        def pull_tile(index: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            d_rows, d_head = state
            tile = _tile(rows, head, row_targets, index, bf16)
            log_p = tile.logits - peak - log_total
            p = jnp.where(tile.fresh, jnp.exp(log_p), 0)
            d_logits = d_logprob * jnp.where(tile.is_target, 1 - p, -p) - d_entropy * p * (log_p + entropy)
            d_part = lax.dynamic_slice_in_dim(d_head, tile.start, len(tile.head))
            d_part += product(transposed(d_logits, bf16), rows, bf16)
            d_rows += project(d_logits, tile.head, bf16)
            return d_rows, lax.dynamic_update_slice_in_dim(d_head, d_part, tile.start, 0)

        d_rows, d_head = for_blocks((0, len(head)), _WORDS, pull_tile, (jnp.zeros_like(rows), sums[1]))
        return set_block(sums[0], block, d_rows), d_head

    return *for_blocks((0, count), size, pull_block, (jnp.zeros_like(states), jnp.zeros_like(head))), None, None


read_out.defvjp(_read_out_forward, _read_out_backward)
