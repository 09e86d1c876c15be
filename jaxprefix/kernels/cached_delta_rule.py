"""The gated delta rule for new tokens whose ancestors' writes lie anywhere in a pool of slots. It has no gradient.

A *snapshot* is the state after one stored token. New tokens start from a snapshot a little way up their path, and add
the writes of the few *recent* tokens since. So a decoding step reads one state for each row and writes none, whatever
the row's length, and rows that fork share their snapshot. `fold` moves a snapshot down a path.

Snapshots are stored as writes are, with their places on the second to last axis and each matrix flattened.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxprefix.kernels import tree_delta_rule
from jaxprefix.kernels.delta_rule import DeltaInputs, Writes, for_each_value_head
from jaxprefix.kernels.platform import Platform
from jaxprefix.kernels.products import Arithmetic, product, widened
from jaxprefix.kernels.slots import put, take, take_visit
from jaxprefix.kernels.state_reads import Chunks, read_states

__all__ = ["Trails", "fold", "recur"]


class Trails(NamedTuple):
    """For each of `R` paths, what gives the state at its end.

    Attributes:
        snapshots: The place of a snapshot on the path, or -1 for the empty state before its root.
        recent: The slots of the tokens after that snapshot, padded with -1.
    """

    snapshots: Int[Array, " R"]
    recent: Int[Array, "R C"]


def recur(
    inputs: DeltaInputs,
    stored: Writes,
    snapshots: Float[Array, "visits H places kv"],
    visit: Int[Array, ""],
    trails: Trails,
    owners: Int[Array, " T"] | None,
    own_ends: Int[Array, "groups M"],
    platform: Platform,
) -> tuple[Float[Array, "T H v"], Writes]:
    """Run the rule for new tokens in one `visit` to a layer. Give each token's output and its write.

    Args:
        owners: The trail that leads to each token's stored ancestors, or -1. With None, each token directly follows
            the trail of its own number, as in a decoding step.
        own_ends: Those of the new tokens, in one group. They are read only with `owners`.
    """
    chunks = _gathered(stored, snapshots, visit, trails)
    probes = tree_delta_rule.probes_of(inputs)
    if owners is None:
        return _recur_once(inputs, probes, chunks, platform)
    count, size = trails.recent.shape
    trail_ends = size * (1 + jnp.arange(count).repeat(size))
    inherited = read_states(probes, size * (owners + 1) - 1, chunks, trail_ends, platform)
    forest = tree_delta_rule.Forest.of(own_ends[0])
    return tree_delta_rule.recur(inputs, forest, inherited, platform)


def _gathered(stored: Writes, snapshots: Array, visit: Array, trails: Trails) -> Chunks:
    """Make one chunk of each trail. Padding writes nothing, and decays nothing."""

    def of_recent(x: Array) -> Float[Array, "R heads C _"]:
        rows = widened(take_visit(x, visit, jnp.maximum(trails.recent.ravel(), 0)))
        by_trail = rows.reshape(len(rows), *trails.recent.shape, -1).swapaxes(0, 1)
        return jnp.where(trails.recent[:, None, :, None] >= 0, by_trail, 0)

    keys, corrections, log_decays = map(of_recent, stored)
    count, heads, _, value_size = corrections.shape
    states = take_visit(snapshots, visit, jnp.maximum(trails.snapshots, 0))
    states = states.reshape(heads, count, -1, value_size).swapaxes(0, 1)
    entering = jnp.where(trails.snapshots[:, None, None, None] >= 0, states, 0)
    return Chunks(for_each_value_head(keys, heads), corrections, jnp.cumsum(log_decays[..., 0], axis=-1), entering)


def _recur_once(
    inputs: DeltaInputs, probes: Float[Array, "T H 2 k"], chunks: Chunks, platform: Platform
) -> tuple[Float[Array, "T H v"], Writes]:
    assert chunks.entering is not None
    arithmetic = Arithmetic(platform, bf16=False, elementwise=not platform.is_cpu)
    since_snapshot = (chunks.sums[..., -1] + inputs.log_decays)[..., None, None]
    overlaps = product(probes, chunks.keys, arithmetic, transpose_b=True)
    reads = product(overlaps * jnp.exp(since_snapshot - chunks.sums[:, :, None]), chunks.corrections, arithmetic)
    reads += jnp.exp(since_snapshot) * product(probes, chunks.entering, arithmetic)

    by_key, by_query = jnp.unstack(reads, axis=-2)
    corrections = inputs.rates[..., None] * (inputs.values - by_key)
    own_scores = probes.prod(axis=-2).sum(axis=-1, keepdims=True)
    return by_query + own_scores * corrections, Writes.of(inputs, corrections)


def fold(
    snapshots: Float[Array, "*visits H places kv"], stored: Writes, trails: Trails, places: Int[Array, " R"]
) -> Float[Array, "*visits H places kv"]:
    """Write the state at the end of each trail to its place among the snapshots, unless that is -1."""

    def of_recent(x: Array) -> Float[Array, "*visits heads R C _"]:
        rows = widened(take(x, trails.recent.ravel()))
        return rows.reshape(*rows.shape[:-2], *trails.recent.shape, -1)

    keys, corrections, log_decays = map(of_recent, stored)
    keys = keys.repeat(corrections.shape[-4] // keys.shape[-4], axis=-4)
    sums = jnp.cumsum(log_decays, axis=-2)
    total = sums[..., -1:, :]
    written = (keys * jnp.exp(total - sums)).mT @ corrections
    earlier = take(snapshots, trails.snapshots)
    states = jnp.exp(total[..., 0]) * earlier + written.reshape(earlier.shape)
    # If the read were fused with the write, the compiler would copy all snapshots to keep the two apart.
    return put(snapshots, places, lax.optimization_barrier(states))
