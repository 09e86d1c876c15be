"""Compute log-probabilities and entropies from states, one tile of logits at a time.

The logits of all rows over the entire vocabulary never exist at once. The backward pass computes each tile again.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxprefix.kernels.blocks import Span, block_size, for_blocks, get_block, set_block
from jaxprefix.kernels.caps import soft_cap_slope
from jaxprefix.kernels.filters import Filters, floor_of
from jaxprefix.kernels.head import Head, logits_of
from jaxprefix.kernels.products import Arithmetic, product, project, transposed

__all__ = ["Readout", "Targets", "find_floors", "read_out"]

# The largest numbers of rows and of vocabulary entries in a tile.
_CPU_TILE = (256, 2048)
_ACCELERATOR_TILE = (2048, 16_384)
_FILTERED_ROWS = 256  # A filter needs the logits of the whole vocabulary at once.


class Readout(NamedTuple):
    """The results for each scored token, which `Replay` describes."""

    logprobs: Float[Array, "..."]
    entropy: Float[Array, "..."]
    accuracy: Float[Array, "..."]
    exit_distribution: Float[Array, "..."] | None = None


class Targets(NamedTuple):
    """Tokens to score, each with the distribution that it is scored under.

    Attributes:
        floors: A token whose logit is below its row's floor has been filtered out, unless it is the target itself.
            None where there are no filters.
    """

    tokens: Int[Array, " T"]
    temperatures: Float[Array, " T"]
    floors: Float[Array, " T"] | None = None


class _Tile(NamedTuple):
    """The logits of some rows for a range of vocabulary entries.

    Attributes:
        start: The first entry of the range.
        head: The head's rows for the range.
        fresh: Marks the entries that no earlier tile had. The last range ends where the vocabulary does, so it may
            overlap the one before.
        kept: Marks the fresh entries that pass the filters.
    """

    start: Int[Array, ""]
    head: Float[Array, "entries D"]
    logits: Float[Array, "rows entries"]
    fresh: Bool[Array, "1 entries"]
    is_target: Bool[Array, "rows entries"]
    kept: Bool[Array, "#rows entries"]


class _Sums(NamedTuple):
    """A row's sums over the vocabulary entries so far, of terms in `x = logit - peak`.

    Attributes:
        peak: The greatest logit so far.
        total, kept_total: The sum of `exp(x)` over all entries, and over those that pass the filters.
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
    head: Head,
    temperature: Float[Array, ""],
    count: Int[Array, ""],
    filters: Filters,
    arithmetic: Arithmetic,
) -> Float[Array, " T"]:
    """Find the `Targets.floors` that `filters` give the first `count` rows. The floors have no gradient."""
    states, head = lax.stop_gradient((states, head))
    size = block_size(len(states), _FILTERED_ROWS)

    def find_block(block: Array, floors: Array) -> Array:
        logits = logits_of(get_block(states, block, size), head, temperature, arithmetic)
        return set_block(floors, block, floor_of(logits, filters.kept(logits)))

    return for_blocks(_rows_to_read(states, count, arithmetic), size, find_block, jnp.full(len(states), -jnp.inf))


def read_out(
    states: Float[Array, "T D"],
    head: Head,
    targets: Targets,
    count: Int[Array, ""],
    arithmetic: Arithmetic,
) -> Readout:
    """Give each of the first `count` rows its target's log-probability, and its entropy before any filter."""
    with jax.named_scope("readout"):
        return _read_out(states, head, targets, count, arithmetic)


@functools.partial(jax.custom_vjp, nondiff_argnums=(4,))
def _read_out(states: Array, head: Head, targets: Targets, count: Array, arithmetic: Arithmetic) -> Readout:
    readout, _ = _read_out_forward(states, head, targets, count, arithmetic)
    return readout


def _tile_shape(arithmetic: Arithmetic) -> tuple[int, int]:
    return _CPU_TILE if arithmetic.platform.is_cpu else _ACCELERATOR_TILE


def _rows_to_read(states: Array, count: Array, arithmetic: Arithmetic) -> Span:
    """An accelerator reads the padding too, so that the length of its loop is known at compile time."""
    stop = count if arithmetic.platform.is_cpu else len(states)
    return 0, stop


def _tile(states: Array, head: Head, targets: Targets, index: Array, arithmetic: Arithmetic) -> _Tile:
    _, most_entries = _tile_shape(arithmetic)
    size = min(most_entries, len(head.matrix))
    start = jnp.minimum(index * size, len(head.matrix) - size)
    part = lax.dynamic_slice_in_dim(head.matrix, start, size)
    logits = logits_of(states, head.replace(matrix=part), targets.temperatures, arithmetic)
    ids = (start + jnp.arange(size))[None]
    fresh = ids >= index * size
    is_target = fresh & (ids == targets.tokens[:, None])
    if targets.floors is None:
        kept = fresh
    else:
        passes = logits >= targets.floors[:, None]
        kept = is_target | (fresh & passes)
    return _Tile(start, part, logits, fresh, is_target, kept)


def _read_out_forward(
    states: Array, head: Head, targets: Targets, count: Array, arithmetic: Arithmetic
) -> tuple[Readout, tuple]:
    most_rows, most_entries = _tile_shape(arithmetic)
    size = block_size(len(states), most_rows)

    def read_block(block: Array, results: _Sums) -> _Sums:
        rows, row_targets = get_block((states, targets), block, size)

        def absorb(index: Array, sums: _Sums) -> _Sums:
            tile = _tile(rows, head, row_targets, index, arithmetic)
            peak = jnp.maximum(sums.peak, tile.logits.max(axis=1))
            x = tile.logits - peak[:, None]
            weights = jnp.exp(x)
            # A new peak adds `shift` to every earlier `x`, and so multiplies every earlier `exp(x)` by `decay`.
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
        empty = _Sums(peak=zeros - 1e30, total=zeros, kept_total=zeros, moment=zeros, picked=zeros)
        sums = for_blocks((0, len(head.matrix)), most_entries, absorb, empty)
        return set_block(results, block, sums)

    # Rows that are not read keep totals of 1, so that their results are finite.
    zeros = jnp.zeros_like(states[:, 0])
    unread = _Sums(peak=zeros, total=zeros + 1, kept_total=zeros + 1, moment=zeros, picked=zeros)
    sums = for_blocks(_rows_to_read(states, count, arithmetic), size, read_block, unread)
    margin = sums.picked - sums.peak
    readout = Readout(
        logprobs=margin - jnp.log(sums.kept_total),
        entropy=sums.entropy,
        accuracy=(margin == 0).astype(margin.dtype),
    )
    return readout, (states, head, targets, count, sums)


def _read_out_backward(arithmetic: Arithmetic, saved: tuple, cotangent: Readout) -> tuple:
    states, head, targets, count, all_sums = saved
    most_rows, most_entries = _tile_shape(arithmetic)
    size = block_size(len(states), most_rows)

    def pull_block(block: Array, totals: tuple[Array, Array]) -> tuple[Array, Array]:
        d_states, d_head = totals
        rows, row_targets = get_block((states, targets), block, size)
        per_row = get_block((all_sums, cotangent), block, size)
        sums, d_readout = jax.tree.map(lambda x: x[:, None], per_row)

        def pull_tile(index: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            d_rows, d_head = state
            tile = _tile(rows, head, row_targets, index, arithmetic)
            log_p = tile.logits - sums.peak - jnp.log(sums.total)
            p = jnp.where(tile.fresh, jnp.exp(log_p), 0)
            kept_p = jnp.where(tile.kept, p * (sums.total / sums.kept_total), 0)
            # With respect to the logits, the log-probability has the derivative `one_hot(target) - kept_p`, and the
            # entropy has `-p * (log_p + entropy)`.
            d_logits = d_readout.logprobs * jnp.where(tile.is_target, 1 - kept_p, -kept_p)
            d_logits -= d_readout.entropy * p * (log_p + sums.entropy)
            temperatures = row_targets.temperatures[:, None]
            d_logits *= head.scale * soft_cap_slope(tile.logits * temperatures, head.soft_cap)
            d_logits /= temperatures
            d_rows += project(d_logits, tile.head, arithmetic)
            d_part = lax.dynamic_slice_in_dim(d_head, tile.start, len(tile.head))
            d_part += product(transposed(d_logits, arithmetic), rows, arithmetic)
            return d_rows, lax.dynamic_update_slice_in_dim(d_head, d_part, tile.start, 0)

        vocabulary = (0, len(head.matrix))
        d_rows, d_head = for_blocks(vocabulary, most_entries, pull_tile, (jnp.zeros_like(rows), d_head))
        return set_block(d_states, block, d_rows), d_head

    zeros = (jnp.zeros_like(states), jnp.zeros(head.matrix.shape, states.dtype))
    d_states, d_head = for_blocks(_rows_to_read(states, count, arithmetic), size, pull_block, zeros)
    return d_states, head.replace(matrix=d_head.astype(head.matrix.dtype)), None, None


_read_out.defvjp(_read_out_forward, _read_out_backward)
