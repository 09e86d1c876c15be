"""Log-probabilities and entropies from states, a tile of logits at a time."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxprefix.kernels.blocks import Span, block_size, for_blocks, get_block, set_block
from jaxprefix.kernels.filters import Filters, floor_of
from jaxprefix.kernels.head import logits_of
from jaxprefix.kernels.products import Arithmetic, product, project, transposed

__all__ = ["Readout", "Targets", "find_floors", "read_out"]

_CPU_TILE = 256, 2048  # Rows and words.
_ACCELERATOR_TILE = 2048, 16_384
_FILTERED_ROWS = 256  # A filter needs the logits of the whole vocabulary at once.


class Readout(NamedTuple):
    """See `Replay`."""

    logprobs: Float[Array, "..."]
    entropy: Float[Array, "..."]
    accuracy: Float[Array, "..."]
    exit_distribution: Float[Array, "..."] | None = None


class Targets(NamedTuple):
    """Tokens to score, each with the distribution that it is scored under.

    Attributes:
        floors: A word whose logit is below its row's floor has been filtered out, unless it is the target itself.
            None where there are no filters.
    """

    tokens: Int[Array, " T"]
    temperatures: Float[Array, " T"]
    floors: Float[Array, " T"] | None = None


class _Tile(NamedTuple):
    """The logits of some rows for a run of words.

    The last run ends with the vocabulary, so it may overlap the one before; `fresh` marks the words not yet counted.
    """

    start: Int[Array, ""]
    head: Float[Array, "words D"]
    logits: Float[Array, "rows words"]
    fresh: Bool[Array, "1 words"]
    is_target: Bool[Array, "rows words"]
    kept: Bool[Array, "#rows words"]


class _Sums(NamedTuple):
    """A row's sums over the words so far, of terms in `x = logit - peak`.

    Attributes:
        total, kept_total: The sum of `exp(x)` over all words, and over those that pass the filters.
        moment: The sum of `x exp(x)`.
        picked: The target's logit.
    """

    peak: Float[Array, " rows"]
    total: Float[Array, " rows"]
    kept_total: Float[Array, " rows"]
    moment: Float[Array, " rows"]
    picked: Float[Array, " rows"]

    @property
    def entropy(self) -> Float[Array, " rows"]:
        return jnp.log(self.total) - self.moment / self.total


def find_floors(
    states: Float[Array, "T D"],
    head: Float[Array, "V D"],
    temperature: Float[Array, ""],
    count: Int[Array, ""],
    filters: Filters,
    arithmetic: Arithmetic,
) -> Float[Array, " T"]:
    """The `Targets.floors` that `filters` give the first `count` rows. Which words pass has no gradient."""
    states, head = lax.stop_gradient((states, head))
    size = block_size(len(states), _FILTERED_ROWS)

    def find_block(block: Array, floors: Array) -> Array:
        logits = logits_of(get_block(states, block, size), head, temperature, arithmetic)
        return set_block(floors, block, floor_of(logits, filters.kept(logits)))

    return for_blocks(_rows_to_read(states, count, arithmetic), size, find_block, jnp.full(len(states), -jnp.inf))


@functools.partial(jax.custom_vjp, nondiff_argnums=(4,))
def read_out(
    states: Float[Array, "T D"],
    head: Float[Array, "V D"],
    targets: Targets,
    count: Int[Array, ""],
    arithmetic: Arithmetic,
) -> Readout:
    """Give each of the first `count` rows its target's log-probability, and its entropy before any filter."""
    return _read_out_forward(states, head, targets, count, arithmetic)[0]


def _tile_shape(arithmetic: Arithmetic) -> tuple[int, int]:
    return _CPU_TILE if arithmetic.platform.is_cpu else _ACCELERATOR_TILE


def _rows_to_read(states: Array, count: Array, arithmetic: Arithmetic) -> Span:
    """An accelerator reads the padding too, so that the length of its loop is known."""
    return 0, count if arithmetic.platform.is_cpu else len(states)


def _tile(states: Array, head: Array, targets: Targets, index: Array, arithmetic: Arithmetic) -> _Tile:
    size = min(_tile_shape(arithmetic)[1], len(head))
    start = jnp.minimum(index * size, len(head) - size)
    part = lax.dynamic_slice_in_dim(head, start, size)
    logits = logits_of(states, part, targets.temperatures, arithmetic)
    words = (start + jnp.arange(size))[None]
    fresh = words >= index * size
    is_target = fresh & (words == targets.tokens[:, None])
    kept = fresh if targets.floors is None else is_target | (fresh & (logits >= targets.floors[:, None]))
    return _Tile(start, part, logits, fresh, is_target, kept)


def _read_out_forward(
    states: Array, head: Array, targets: Targets, count: Array, arithmetic: Arithmetic
) -> tuple[Readout, tuple]:
    most_rows, words = _tile_shape(arithmetic)
    size = block_size(len(states), most_rows)

    def read_block(block: Array, results: _Sums) -> _Sums:
        rows, row_targets = get_block((states, targets), block, size)

        def absorb(index: Array, sums: _Sums) -> _Sums:
            tile = _tile(rows, head, row_targets, index, arithmetic)
            peak = jnp.maximum(sums.peak, tile.logits.max(axis=1))
            x = tile.logits - peak[:, None]
            weights = jnp.exp(x)
            shift = sums.peak - peak
            decay = jnp.exp(shift)
            return _Sums(
                peak=peak,
                total=decay * sums.total + jnp.where(tile.fresh, weights, 0).sum(axis=1),
                kept_total=decay * sums.kept_total + jnp.where(tile.kept, weights, 0).sum(axis=1),
                moment=decay * (sums.moment + shift * sums.total) + jnp.where(tile.fresh, weights * x, 0).sum(axis=1),
                picked=sums.picked + jnp.where(tile.is_target, tile.logits, 0).sum(axis=1),
            )

        zeros = jnp.zeros(size, states.dtype)
        empty = _Sums(zeros - 1e30, zeros, zeros, zeros, zeros)
        return set_block(results, block, for_blocks((0, len(head)), words, absorb, empty))

    zeros = jnp.zeros_like(states[:, 0])
    unread = _Sums(zeros, zeros + 1, zeros + 1, zeros, zeros)
    sums = for_blocks(_rows_to_read(states, count, arithmetic), size, read_block, unread)
    margin = sums.picked - sums.peak
    readout = Readout(margin - jnp.log(sums.kept_total), sums.entropy, (margin == 0).astype(margin.dtype))
    return readout, (states, head, targets, count, sums)


def _read_out_backward(arithmetic: Arithmetic, saved: tuple, cotangent: Readout) -> tuple:
    states, head, targets, count, all_sums = saved
    most_rows, words = _tile_shape(arithmetic)
    size = block_size(len(states), most_rows)

    def pull_block(block: Array, totals: tuple[Array, Array]) -> tuple[Array, Array]:
        rows, row_targets = get_block((states, targets), block, size)
        sums, d_readout = jax.tree.map(lambda x: x[:, None], get_block((all_sums, cotangent), block, size))

        def pull_tile(index: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            d_rows, d_head = state
            tile = _tile(rows, head, row_targets, index, arithmetic)
            log_p = tile.logits - sums.peak - jnp.log(sums.total)
            p = jnp.where(tile.fresh, jnp.exp(log_p), 0)
            kept_p = jnp.where(tile.kept, p * (sums.total / sums.kept_total), 0)
            d_logits = d_readout.logprobs * jnp.where(tile.is_target, 1 - kept_p, -kept_p)
            d_logits -= d_readout.entropy * p * (log_p + sums.entropy)
            d_logits /= row_targets.temperatures[:, None]
            d_rows += project(d_logits, tile.head, arithmetic)
            d_part = lax.dynamic_slice_in_dim(d_head, tile.start, len(tile.head))
            d_part += product(transposed(d_logits, arithmetic), rows, arithmetic)
            return d_rows, lax.dynamic_update_slice_in_dim(d_head, d_part, tile.start, 0)

        d_rows, d_head = for_blocks((0, len(head)), words, pull_tile, (jnp.zeros_like(rows), totals[1]))
        return set_block(totals[0], block, d_rows), d_head

    zeros = jnp.zeros_like(states), jnp.zeros(head.shape, states.dtype)
    d_states, d_head = for_blocks(_rows_to_read(states, count, arithmetic), size, pull_block, zeros)
    return d_states, d_head.astype(head.dtype), None, None


read_out.defvjp(_read_out_forward, _read_out_backward)
