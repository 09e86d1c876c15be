"""A scan over the frames and back again, which every recursion here is an instance of."""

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
    """Scan `advance` from `start`, then scan `retreat` back from `turn` of where it ended.

    `advance(carry, t)` gives the next carry and what to save; `retreat(carry, t, saved)` gives the previous carry and
    the frame's output. Returns the last carry of each scan and the stacked outputs.

    With `low_memory`, only the carry at the start of each of `sqrt(frames)` blocks is kept, and a block is advanced a
    second time on the way back. The last block may run past `frames`, which the steps must treat as padding.
    """

    def retreat_over(carry: Any, times: Array, saved: Any) -> tuple[Any, Any]:
        return jax.lax.scan(lambda carry, step: retreat(carry, *step), carry, (times, saved), reverse=True)

    if not low_memory:
        times = jnp.arange(frames, dtype=jnp.int32)
        end, saved = jax.lax.scan(advance, start, times)
        return end, *retreat_over(varying(turn(end), end), times, saved)

    def advance_block(carry: Any, times: Array) -> tuple[Any, Any]:
        return jax.lax.scan(lambda carry, t: (advance(carry, t)[0], None), carry, times)[0], carry

    def retreat_block(carry: Any, block: tuple[Array, Any]) -> tuple[Any, Any]:
        times, checkpoint = block
        return retreat_over(carry, times, jax.lax.scan(advance, checkpoint, times)[1])

    width = math.isqrt(frames)
    blocks = jnp.arange(math.ceil(frames / width) * width, dtype=jnp.int32).reshape(-1, width)
    end, checkpoints = jax.lax.scan(advance_block, start, blocks)
    beginning, outputs = jax.lax.scan(retreat_block, varying(turn(end), end), (blocks, checkpoints), reverse=True)
    return end, beginning, jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2)[:frames], outputs)
