"""Read the delta rule's state as it stands after any token of a chunk, without ever forming that state.

The state after a token is the one that enters its chunk, decayed, plus the writes of its ancestors in the chunk. The
readers are sorted by the token that they read at, and are then cut into blocks. So whatever the tree, there are fewer
pairs of a block and a chunk than there are blocks and chunks. A CPU loops over the pairs that occur. An accelerator
computes that greatest number at once.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PyTree

from jaxprefix.kernels.attention import sees
from jaxprefix.kernels.blocks import block_size, element
from jaxprefix.kernels.delta_rule import CHUNK, decays_between
from jaxprefix.kernels.platform import Platform

__all__ = ["Chunks", "read_states"]


class Chunks(NamedTuple):
    """Writes by chunk, with the `path_sums` of their log-decays, and the state that enters each chunk if it counts."""

    keys: Float[Array, "N H C k"]
    corrections: Float[Array, "N H C v"]
    sums: Float[Array, "N H C"]
    entering: Float[Array, "N H k v"] | None


class _Pairs(NamedTuple):
    """Blocks of readers, each with one chunk. `anchors` and `ends` count from that chunk's start.

    Attributes:
        anchors: The token at which each reader reads, or -1 if that is not in this chunk.
    """

    readers: Int[Array, "P q"]
    chunk: Int[Array, " P"]
    anchors: Int[Array, "P q"]
    ends: Int[Array, "P C"]


def read_states(
    probes: Float[Array, "T H n k"],
    anchors: Int[Array, " T"],
    chunks: Chunks,
    ends: Int[Array, " K"],
    platform: Platform,
) -> Float[Array, "T H n v"]:
    """Multiply each reader's `probes` by the state after the token `anchors`. The anchor -1 gives zeros."""
    pairs, count = _pairs(anchors, ends.reshape(len(chunks.keys), -1))
    if platform.is_cpu:
        return _read_in_turn(probes, chunks, pairs, count)
    read = jax.vmap(_read_pair)(*_operands(probes, chunks, pairs), pairs)
    return _zero_reads(probes, chunks).at[pairs.readers].add(read)


def _pairs(anchors: Int[Array, " T"], ends: Int[Array, "N C"]) -> tuple[_Pairs, Int[Array, ""]]:
    """List the pairs that occur, followed by empty ones, and count the former."""
    chunk_count, size = ends.shape
    blocks = jnp.argsort(anchors).reshape(-1, block_size(len(anchors), CHUNK))
    occurs = (anchors[blocks][..., None] // size == jnp.arange(chunk_count)[None, None]).any(axis=1)
    most = len(blocks) + chunk_count - 1
    block, chunk = jnp.nonzero(occurs, size=most, fill_value=0)
    count = occurs.sum()

    readers = blocks[block]
    starts = size * chunk[:, None]
    in_chunk = anchors[readers] - starts
    is_used = (in_chunk >= 0) & (in_chunk < size) & (jnp.arange(most) < count)[:, None]
    return _Pairs(readers, chunk, jnp.where(is_used, in_chunk, -1), ends[chunk] - starts), count


def _read_pair(probes: Float[Array, "q H n k"], chunk: Chunks, pair: _Pairs) -> Float[Array, "q H n v"]:
    readers, heads, count, _ = probes.shape
    rows = probes.swapaxes(0, 1).reshape(heads, readers * count, -1)
    anchors = pair.anchors.repeat(count)
    at_anchors = chunk.sums[:, anchors]
    visible = sees(anchors, jnp.arange(len(pair.ends)), pair.ends)
    read = (rows @ chunk.keys.mT * decays_between(at_anchors, chunk.sums, visible)) @ chunk.corrections
    if chunk.entering is not None:
        since_start = jnp.where(anchors[None] >= 0, jnp.exp(at_anchors), 0)
        read += since_start[..., None] * (rows @ chunk.entering)
    return read.reshape(heads, readers, count, -1).swapaxes(0, 1)


def _operands(probes: Array, chunks: Chunks, pairs: _Pairs) -> tuple[Array, Chunks]:
    return probes[pairs.readers], element(chunks, pairs.chunk)


def _zero_reads(probes: Array, chunks: Chunks) -> Float[Array, "T H n v"]:
    return jnp.zeros((*probes.shape[:-1], chunks.corrections.shape[-1]))


@jax.custom_vjp
def _read_in_turn(probes: Array, chunks: Chunks, pairs: _Pairs, count: Array) -> Array:
    def read_one(number: Array, reads: Array) -> Array:
        pair = element(pairs, number)
        return reads.at[pair.readers].add(_read_pair(*_operands(probes, chunks, pair), pair))

    return lax.fori_loop(0, count, read_one, _zero_reads(probes, chunks))


def _read_in_turn_forward(*inputs: PyTree) -> tuple[Array, tuple]:
    return _read_in_turn(*inputs), inputs


def _read_in_turn_backward(inputs: tuple, d_reads: Array) -> tuple:
    probes, chunks, pairs, count = inputs

    def pull_one(number: Array, sums: tuple[Array, Chunks]) -> tuple[Array, Chunks]:
        d_probes, d_chunks = sums
        pair = element(pairs, number)
        _, pullback = jax.vjp(functools.partial(_read_pair, pair=pair), *_operands(probes, chunks, pair))
        d_block, d_chunk = pullback(d_reads[pair.readers])
        d_chunks = jax.tree.map(lambda total, part: total.at[pair.chunk].add(part), d_chunks, d_chunk)
        return d_probes.at[pair.readers].add(d_block), d_chunks

    zeros = jax.tree.map(jnp.zeros_like, (probes, chunks))
    return *lax.fori_loop(0, count, pull_one, zeros), None, None


_read_in_turn.defvjp(_read_in_turn_forward, _read_in_turn_backward)
