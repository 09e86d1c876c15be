"""One decoding step's layout: a token for each distinct live row, attending to its prompt and to its own cache."""

import dataclasses
import math
from collections.abc import Callable
from typing import ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Bool, Float, Int, PyTree

from jaxprefix.numerics import reduce_log_sum_exp
from jaxprefix.programs.attention import KeysValues, Reach, attend_with_normaliser
from jaxprefix.programs.blocks import block_size, for_blocks, map_rows
from jaxprefix.sharding import LANES, per_lane

__all__ = ["ROWS", "STEPS", "Cache", "Packing", "StepLayout", "cache_slots", "map_packed"]

ROWS = 32  # Rows in one matrix product.
STEPS = 64  # Cached steps in one attention tile.

Attended = tuple[Float[Array, "R H d"], Float[Array, "R H 1"]]
Cache = tuple[Float[Array, "visits R G N d"], Float[Array, "visits R G N d"]]


class Packing(NamedTuple):
    """An order of each lane's rows that puts `size` chosen ones first: `rows[i]` is at `i`, row `r` at `places[r]`."""

    rows: Int[Array, " R"]
    places: Int[Array, " R"]
    size: Int[Array, " lanes"]

    @classmethod
    def of(cls, chosen: Bool[Array, " R"]) -> Self:
        rows = jnp.argsort(~chosen)
        return cls(rows, jnp.argsort(rows), chosen.sum(keepdims=True))


def map_packed(
    function: Callable[..., PyTree], params: PyTree, rows: tuple[Array, ...], count: Int[Array, "1"]
) -> PyTree:
    """Apply a row-wise function to a lane's packed rows. On a CPU, blocks that hold none of them are skipped."""
    size = block_size(len(rows[0]), ROWS) if jax.default_backend() == "cpu" else len(rows[0])
    return map_rows(function, size, params, rows, (0, count[0]))


def cache_slots(keys_values: dict[str, PyTree]) -> dict[str, Int[np.ndarray, "*visits"]]:
    """Number the visits to layers through all the model's stages, in the order of their names."""
    slots, taken = {}, 0
    for stage, kept in sorted(keys_values.items()):
        if kept:
            visits = kept[0].shape[:-3]
            slots[stage] = taken + np.arange(math.prod(visits), dtype=np.int32).reshape(visits)
            taken += math.prod(visits)
    return slots


@dataclasses.dataclass(frozen=True)
class StepLayout:
    """See `Layout`. Rows that are still identical have one place in `packing`, and `cached` steps are in `cache`."""

    positions: Int[Array, " R"]
    packing: Packing
    prompts: list[dict[str, PyTree]]
    reaches: list[Reach]
    cache: Cache
    cached: Int[Array, ""]
    checkpointing: ClassVar[bool] = True

    def only_outputs(self, wanted: Bool[Array, ""]) -> Self:
        return self

    def memory(self, stage: str) -> tuple[Array, list[KeysValues]] | None:
        """Each visit's slot in the cache, and the prompts' keys and values for it."""
        slots = cache_slots(self.prompts[0]).get(stage)
        return None if slots is None else (jnp.asarray(slots), [prompt[stage] for prompt in self.prompts])

    def map(self, function: Callable[..., PyTree], params: PyTree, *inputs: Array) -> PyTree:
        lane = per_lane(lambda *arrays: map_packed(function, *arrays), (P(), P(LANES), P(LANES)), P(LANES))
        return lane(params, inputs, self.packing.size)

    def attend(
        self, q: Array, k: Array, v: Array, memory: tuple[Array, list[KeysValues]], bf16: bool
    ) -> tuple[Array, PyTree]:
        def lane(
            new: tuple, prompts: list[KeysValues], cache: Cache, tables: tuple, slot: Array, cached: Array
        ) -> tuple:
            (q, k, v), ((rows, places, count), reaches) = new, tables
            size = block_size(cache[0].shape[3], STEPS)
            row_q, row_k, row_v = q[places], k[places, :, None], v[places, :, None]

            def absorb(block: Array, attended: Attended) -> Attended:
                shape = (1, *row_k.shape[:2], size, q.shape[-1])
                keys, values = (lax.dynamic_slice(x, (slot, 0, 0, block * size, 0), shape)[0] for x in cache)
                return _merge(attended, _attend_rows(row_q, keys, values, block * size + jnp.arange(size) < cached))

            own = for_blocks((0, cached), size, absorb, _attend_rows(row_q, row_k, row_v, jnp.ones(1, bool)))
            shared = attend_with_normaliser(q, prompts, reaches, (0, count[0]), bf16)
            return _merge(shared, (own[0][rows], own[1][rows]))[0], (row_k, row_v)

        by_head = P(LANES, "tensor")
        specs = by_head, P("tensor", LANES), P(None, *by_head), P(LANES), P(), P()
        arrays = (q, k, v), memory[1], self.cache, (self.packing, self.reaches), memory[0], self.cached
        return per_lane(lane, specs, by_head, heads=k.shape[1])(*arrays)


def _attend_rows(
    q: Float[Array, "R H d"], k: Float[Array, "R G n d"], v: Float[Array, "R G n d"], filled: Bool[Array, " n"]
) -> Attended:
    scores = jnp.einsum("rghd,rgnd->rghn", q.reshape(*k.shape[:2], -1, q.shape[-1]), k) * q.shape[-1] ** -0.5
    scores = jnp.where(filled[None, None, None], scores, -jnp.inf)
    normaliser = reduce_log_sum_exp(scores, axes=-1, keepdims=True)
    return (jnp.exp(scores - normaliser) @ v).reshape(q.shape), normaliser.reshape(*q.shape[:2], 1)


def _merge(a: Attended, b: Attended) -> Attended:
    """Join attention over two sets of keys by their log normalisers."""
    share = jax.nn.sigmoid(a[1] - b[1])
    return share * a[0] + (1 - share) * b[0], jnp.logaddexp(a[1], b[1])
