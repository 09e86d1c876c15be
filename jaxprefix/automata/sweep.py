"""A scan forward over the frames and then back again. Every recursion over frames in this package has this form."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PyTree

from jaxprefix.automata.sharding import varying

__all__ = ["Frame", "sweep"]

Frame = Int[Array, ""]


def sweep(
    advance: Callable[[Any, Frame], tuple[Any, Any]],
    turn: Callable[[Any], Any],
    retreat: Callable[[Any, Frame, Any], tuple[Any, Any]],
    start: PyTree,
    frames: int,
    low_memory: bool,
) -> tuple[PyTree, PyTree, PyTree]:
    """Scan `advance` forward over the frames, and then scan `retreat` back over them.

    Args:
        advance: `advance(carry, t)` returns the next forward carry and the values to save for frame `t`.
        turn: `turn(carry)` makes the first backward carry from the last forward carry.
        retreat: `retreat(carry, t, saved)` returns the next backward carry and the output of frame `t`.
        start: The first forward carry.
        frames: The number of frames.
        low_memory: Store only the carry at the start of each block of `sqrt(frames)` frames, and advance through each
            block again on the way back. The last block may run past `frames`, which both steps must treat as padding.

    Returns:
        The last forward carry, the last backward carry, and the stacked outputs of `retreat`.
    """

    # Only a second derivative in reverse mode passes through these scans. It keeps just their carries.
    recomputed = functools.partial(jax.checkpoint, prevent_cse=False)
    advance = recomputed(advance)

    @recomputed
    def retreat_step(carry: Any, step: tuple[Frame, Any]) -> tuple[Any, Any]:
        t, saved = step
        return retreat(carry, t, saved)

    def turn_around(carry: Any) -> Any:
        return varying(turn(carry), like=carry)

    if not low_memory:
        times = jnp.arange(frames, dtype=jnp.int32)
        forward, saved = jax.lax.scan(advance, start, times)
        backward, outputs = jax.lax.scan(retreat_step, turn_around(forward), (times, saved), reverse=True)
        return forward, backward, outputs

    def advance_without_saving(carry: Any, t: Frame) -> tuple[Any, None]:
        carry, _ = advance(carry, t)
        return carry, None

    @recomputed
    def advance_block(checkpoint: Any, times: Array) -> tuple[Any, Any]:
        carry, _ = jax.lax.scan(advance_without_saving, checkpoint, times)
        return carry, checkpoint

    @recomputed
    def retreat_block(carry: Any, block: tuple[Array, Any]) -> tuple[Any, Any]:
        times, checkpoint = block
        _, saved = jax.lax.scan(advance, checkpoint, times)
        return jax.lax.scan(retreat_step, carry, (times, saved), reverse=True)

    block_size = math.isqrt(frames)
    num_blocks = math.ceil(frames / block_size)
    blocks = jnp.arange(num_blocks * block_size, dtype=jnp.int32).reshape(num_blocks, block_size)
    forward, checkpoints = jax.lax.scan(advance_block, start, blocks)
    backward, by_block = jax.lax.scan(retreat_block, turn_around(forward), (blocks, checkpoints), reverse=True)
    outputs = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2)[:frames], by_block)
    return forward, backward, outputs
