"""The gated delta rule over packed trees, at a cost that is linear in the tokens, however the tree forks.

Tokens are in depth-first order, as in `tree_attention`, and are cut into chunks with no regard to the forks. A token's
*entry* is its deepest ancestor before its chunk, and the token starts from the state after that entry. Only the
ancestors of a chunk's last token can have descendants in later chunks, and they all have one entry, the chunk's *main*
one. So one state is formed for each chunk, at its main entry, from the state and the writes of the chunk that holds
that entry. Tokens that have another entry read their state with `read_states`.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxprefix.kernels.ancestors import parents_of, rows_at
from jaxprefix.kernels.attention import sees
from jaxprefix.kernels.blocks import block_size
from jaxprefix.kernels.delta_rule import (
    CHUNK,
    DeltaInputs,
    Solved,
    Writes,
    by_chunk,
    for_each_value_head,
    from_chunks,
    path_sums,
)
from jaxprefix.kernels.platform import Platform
from jaxprefix.kernels.state_reads import Chunks, read_states

__all__ = ["Forest", "probes_of", "read_sources", "recur"]


class Forest(NamedTuple):
    """One buffer's tokens, cut into chunks.

    Attributes:
        visible: Whether a token of a chunk is another one or descends from it.
        entries: Each token's entry, or -1 if it has none in this buffer.
    """

    ends: Int[Array, " K"]
    visible: Bool[Array, "N C C"]
    entries: Int[Array, "N C"]

    @classmethod
    def of(cls, ends: Int[Array, " K"]) -> Self:
        slots = jnp.arange(len(ends)).reshape(-1, block_size(len(ends), CHUNK))
        # A slot that holds no token sees itself too, so that every chunk's system can be solved.
        visible = jax.vmap(sees)(slots, slots, jnp.maximum(ends.reshape(slots.shape), slots + 1))
        highest_in_chunk = slots[:, :1] + visible.argmax(axis=-1)
        return cls(ends, visible, parents_of(ends)[highest_in_chunk])

    @property
    def size(self) -> int:
        """The number of tokens in a chunk."""
        return self.entries.shape[1]

    @property
    def main_entries(self) -> Int[Array, " N"]:
        return self.entries[:, -1]


def probes_of(inputs: DeltaInputs) -> Float[Array, "T H 2 k"]:
    """Give the two vectors with which each token reads a state: its key and its query."""
    return for_each_value_head(jnp.stack([inputs.keys, inputs.queries], axis=-2), inputs.values.shape[-2])


def read_sources(
    inputs: DeltaInputs,
    sources: Sequence[Writes],
    forests: Sequence[Forest],
    anchors: Sequence[Int[Array, " T"]],
    platform: Platform,
) -> Float[Array, "T H 2 v"] | None:
    """Read the state that earlier buffers, the root's first, have left for each token. With no sources, give None."""
    probes = probes_of(inputs)
    total = None
    for writes, forest, own_anchors in zip(sources, forests, anchors, strict=True):
        reads, log_decays = _read_source(probes, writes, forest, own_anchors, platform)
        total = reads if total is None else _decayed(total, log_decays) + reads
    return total


def recur(
    inputs: DeltaInputs, forest: Forest, inherited: Float[Array, "T H 2 v"] | None, platform: Platform
) -> tuple[Float[Array, "T H v"], Writes]:
    """Run the rule over one buffer. Give each token's output and its write.

    Args:
        inherited: What each token's `probes_of` read of the state above its root; None if that state is zero.
    """
    chunks = Solved.of(inputs, forest.visible)
    unexplained = chunks.values
    outputs = jnp.zeros_like(unexplained)
    if inherited is not None:
        since_root = _sums_from_root(forest, inputs.log_decays, chunks.sums)
        by_key, by_query = _by_probe(_decayed(inherited, since_root), forest.size)
        unexplained -= by_key
        outputs += by_query
    corrections = chunks.mixing @ unexplained

    if len(forest.entries) > 1:
        is_main = forest.entries == forest.main_entries[:, None]
        since_entry = jnp.where(is_main[:, None], jnp.exp(chunks.sums), 0)[..., None]
        responses = chunks.mixing @ (since_entry * chunks.keys)
        entering, corrections = _carry(_Links.of(forest, chunks.keys, chunks.sums), corrections, responses)
        outputs += since_entry * (chunks.queries @ entering)

        # No later chunk reads the tokens that have another entry, so their corrections can be completed afterwards.
        other_entries = jnp.where(is_main, -1, forest.entries).ravel()
        written = Chunks(chunks.keys, corrections, chunks.sums, entering)
        reads = read_states(probes_of(inputs), other_entries, written, forest.ends, platform)
        by_key, by_query = _by_probe(_decayed(reads, from_chunks(chunks.sums)), forest.size)
        corrections -= chunks.mixing @ by_key
        outputs += by_query

    outputs += chunks.scores @ corrections
    return from_chunks(outputs), Writes.of(inputs, from_chunks(corrections))


def _read_source(
    probes: Array, writes: Writes, forest: Forest, anchors: Int[Array, " T"], platform: Platform
) -> tuple[Float[Array, "T H 2 v"], Float[Array, "T H"]]:
    """Read what one buffer has written up to each anchor. Also give the log-decay of the path through the buffer."""
    log_decays = writes.log_decays[..., 0].T
    keys = by_chunk(for_each_value_head(writes.keys, len(writes.corrections)).swapaxes(0, 1), forest.size)
    corrections = by_chunk(writes.corrections.swapaxes(0, 1), forest.size)
    sums = path_sums(by_chunk(log_decays, forest.size), forest.visible)

    # The end of a prompt may lie anywhere, so its chunk's state may not be the one that it starts from. Its entry's is.
    reads = read_states(probes, anchors, Chunks(keys, corrections, sums, None), forest.ends, platform)
    if len(forest.entries) > 1:
        entering, _ = _carry(_Links.of(forest, keys, sums), corrections, None)
        entries = jnp.where(anchors < 0, -1, forest.entries.ravel()[anchors])
        earlier = read_states(probes, entries, Chunks(keys, corrections, sums, entering), forest.ends, platform)
        reads += _decayed(earlier, rows_at(from_chunks(sums), anchors))
    return reads, rows_at(_sums_from_root(forest, log_decays, sums), anchors)


def _sums_from_root(
    forest: Forest, log_decays: Float[Array, "K H"], sums: Float[Array, "N H C"]
) -> Float[Array, "K H"]:
    """Sum the log-decays of each token and all its ancestors in the buffer, given their `path_sums`."""
    is_above = sees(forest.main_entries, jnp.arange(len(forest.ends)), forest.ends)
    above_chunks = jnp.matmul(is_above.astype(log_decays.dtype), log_decays, precision="highest")
    if_main = from_chunks(sums + above_chunks[..., None])
    return from_chunks(sums) + rows_at(if_main, forest.entries.ravel())


def _decayed(reads: Float[Array, "T H 2 v"], log_decays: Float[Array, "T H"]) -> Float[Array, "T H 2 v"]:
    return reads * jnp.exp(log_decays)[..., None, None]


def _by_probe(reads: Float[Array, "T H 2 v"], size: int) -> tuple[Float[Array, "N H C v"], Float[Array, "N H C v"]]:
    return by_chunk(reads[:, :, 0], size), by_chunk(reads[:, :, 1], size)


class _Links(NamedTuple):
    """How each chunk's state follows from that of its parent, which is the chunk that holds its main entry:

    state = decays * state[parents] + keys.mT @ corrections[parents]
    """

    parents: Int[Array, " N"]
    decays: Float[Array, "N H 1 1"]
    keys: Float[Array, "N H C k"]

    @classmethod
    def of(cls, forest: Forest, keys: Float[Array, "N H C k"], sums: Float[Array, "N H C"]) -> Self:
        """A chunk whose main entry is -1 gets zeros."""
        has_parent = forest.main_entries >= 0
        parents, places = jnp.divmod(jnp.maximum(forest.main_entries, 0), forest.size)
        at_entry = sums[parents, :, places][..., None]
        is_on_path = has_parent[:, None] & forest.visible[parents, places]
        until_entry = jnp.exp(jnp.where(is_on_path[:, None], at_entry - sums[parents], -jnp.inf))
        decays = jnp.where(has_parent[:, None, None], jnp.exp(at_entry), 0)
        return cls(parents, decays[..., None], until_entry[..., None] * keys[parents])


@jax.custom_vjp
def _carry(
    links: _Links, corrections: Float[Array, "N H C v"], responses: Float[Array, "N H C k"] | None
) -> tuple[Float[Array, "N H k v"], Float[Array, "N H C v"]]:
    """Form each chunk's state, and subtract `responses @ state` from its corrections, unless they are final already."""

    def advance(chunk: Array, buffers: tuple[Array, Array]) -> tuple[Array, Array]:
        states, corrections = buffers
        parent = links.parents[chunk]
        state = links.decays[chunk] * states[parent] + links.keys[chunk].mT @ corrections[parent]
        if responses is not None:
            corrections = corrections.at[chunk].subtract(responses[chunk] @ state)
        return states.at[chunk].set(state), corrections

    count, heads, _, key_size = links.keys.shape
    zeros = jnp.zeros((count, heads, key_size, corrections.shape[-1]))
    return lax.fori_loop(1, count, advance, (zeros, corrections))


def _carry_forward(links: _Links, corrections: Array, responses: Array | None) -> tuple[tuple[Array, Array], tuple]:
    results = _carry(links, corrections, responses)
    return results, (links, responses, *results)


def _carry_backward(saved: tuple, cotangents: tuple[Array, Array]) -> tuple:
    """From the last chunk to the first, add each state's cotangent to its parent's, which so gets all its branches'."""
    links, responses, states, corrections = saved

    def retreat(step: Array, buffers: tuple[Array, Array]) -> tuple[Array, Array]:
        d_states, d_corrections = buffers
        chunk = len(states) - step
        parent = links.parents[chunk]
        if responses is not None:
            d_states = d_states.at[chunk].subtract(responses[chunk].mT @ d_corrections[chunk])
        d_state = d_states[chunk]
        d_corrections = d_corrections.at[parent].add(links.keys[chunk] @ d_state)
        return d_states.at[parent].add(links.decays[chunk] * d_state), d_corrections

    d_states, d_corrections = lax.fori_loop(1, len(states), retreat, cotangents)
    d_decays = (states[links.parents] * d_states).sum(axis=(-2, -1), keepdims=True)
    d_keys = corrections[links.parents] @ d_states.mT
    d_responses = None if responses is None else -d_corrections @ states.mT
    return _Links(None, d_decays, d_keys), d_corrections, d_responses  # type: ignore[arg-type]


_carry.defvjp(_carry_forward, _carry_backward)
