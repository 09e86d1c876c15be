"""A pool on the device with its index on the host, for one state of one model. Nothing here checks the model."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Self

import jax
import numpy as np
from jaxtyping import Array, Int, PyTree

from jaxprefix.binding import Model, merge_weights
from jaxprefix.kernels.blocks import capacity_for
from jaxprefix.kernels.cached_attention import TILE
from jaxprefix.kernels.products import Arithmetic, narrowed
from jaxprefix.models import Depths, Latent
from jaxprefix.programs.boundary import Boundary, placed, put
from jaxprefix.programs.plan import BLOCK
from jaxprefix.sampling import step as device
from jaxprefix.sampling.batches import GROUP, Batch, Run, plan_batch, unwritten_runs
from jaxprefix.sampling.index import Path, SlotIndex
from jaxprefix.sampling.pool import Pool, Recording, resized
from jaxprefix.sampling.sizes import Budgets, Sizes, Workload, power_of_two
from jaxprefix.sampling.step import Draws, Network, Sampler
from jaxprefix.sharding import lane_count

__all__ = ["Storage"]

_LEAST_PASS = 32  # Tokens.
_ACCELERATOR_PASS = 2048  # Tokens, unless a token budget is given.


class Storage:
    """Runs tokens that are not stored yet. What it stores is only ever a cache: any of it can be run again.

    Args:
        latent: One key for all rows, or one for each kind of row.
        recycled: A storage that is no longer needed. Its memory is taken over if it has the right shape.
    """

    def __init__(
        self,
        model: Model,
        depths: Depths,
        latent: Latent,
        budgets: Budgets,
        workload: Workload | None = None,
        recycled: Self | None = None,
    ) -> None:
        self.model = model
        self.latent = latent
        self.budgets = budgets
        self.workload = workload
        self._depths = depths
        self.sizes = Sizes.choose(model, self._shapes, budgets, workload)
        self.network = Network(model.module, depths, self.sizes.recording)
        self.indices = [SlotIndex(self.sizes.capacity) for _ in range(lane_count())]
        self._pool: Pool | None = None
        self._decoding_weights: PyTree = None
        if recycled and (recycled.network, recycled.sizes) == (self.network, self.sizes):
            self._pool = recycled._pool
        if recycled:
            recycled.forget()

    @property
    def pool(self) -> Pool:
        if self._pool is None:
            self._pool = resized(None, self._shapes(self.sizes.recording), self.sizes.capacity, self.sizes.recorded)
        return self._pool

    @property
    def is_cpu(self) -> bool:
        return self.model.module.arch.platform.is_cpu

    def decoding_weights(self) -> PyTree:
        """The weights as `step` takes them. An accelerator multiplies by float32 ones where they lie."""
        if self._decoding_weights is None:
            weights = self._weights()
            is_worth_a_copy = self.is_cpu or self.model.module.arch.bf16
            self._decoding_weights = self.model.module.for_decoding(weights) if is_worth_a_copy else weights
        return self._decoding_weights

    def drop_decoding_weights(self) -> None:
        self._decoding_weights = None

    def forget(self) -> None:
        """Let go of everything that is stored."""
        self._pool = None
        self._decoding_weights = None
        self.indices = [SlotIndex(self.sizes.capacity) for _ in self.indices]

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Work that is interrupted may leave slots held, or the pool donated. Forgetting them loses only time."""
        try:
            yield
        except BaseException:
            self.forget()
            raise

    def reserve(self, tokens: int, longest: int) -> None:
        """Make room for `tokens` in each lane, as far as the limit allows, and in any case for a row of `longest`."""
        sizes = self.sizes.grown(longest if self.workload else tokens, longest)
        if sizes == self.sizes:
            return
        if self._pool is not None:
            self._pool = resized(self._pool, self._shapes(sizes.recording), sizes.capacity, sizes.recorded)
        for index in self.indices:
            index.grow(sizes.capacity)
        self.sizes = sizes

    def pass_size(self, tokens: int) -> tuple[int, int]:
        """The most tokens that a pass over `tokens` in all may take at once, and its number of slots."""
        budget = self.budgets.token_budget or _ACCELERATOR_PASS
        budget = min(budget, BLOCK if self.is_cpu else max(power_of_two(tokens), BLOCK))
        return budget, max(capacity_for(budget, BLOCK), _LEAST_PASS)

    def fill(self, paths: Sequence[Sequence[Path]]) -> None:
        """Run and store whatever is unwritten on each lane's `paths`, which the caller holds."""
        lanes = list(zip(self.indices, paths, strict=True))
        due = max(sum(np.count_nonzero(~index.is_written[path]) for path in own) for index, own in lanes)
        if not due:
            return
        budget, size = self.pass_size(int(due))
        passes = [unwritten_runs(index, own, budget) for index, own in lanes]
        for runs in itertools.zip_longest(*passes, fillvalue=list[Run]()):
            batch = self.plan(runs, size, group=size)
            self._pool = device.fill(self.network, self._weights(), self.pool, batch, self.latent)
            self._mark_written(batch.slots)

    def step(self, runs: Sequence[Sequence[Run]], draws: Draws, sampler: Sampler) -> dict[str, np.ndarray]:
        """Run and store each lane's `runs` of one token, and then draw. This is where the host waits for the device."""
        arguments = self._step_arguments(runs, draws, sampler)
        self._pool, drawn = device.step(*arguments)
        self._mark_written(arguments[3].slots)
        return jax.device_get(drawn)

    def compile_step(self, draws: Draws, sampler: Sampler) -> None:
        device.step.lower(*self._step_arguments([[] for _ in self.indices], draws, sampler)).compile()

    def adopt(self, boundary: Boundary, slots: Int[np.ndarray, " T"]) -> None:
        """Store in `slots` the tokens that a program has run."""
        stored = _adopted(self.pool.boundary, slots, boundary, self.model.module.arch.arithmetic)
        self._pool = self.pool._replace(boundary=stored)
        self._mark_written(slots)

    def plan(self, runs: Sequence[Sequence[Run]], size: int, group: int) -> Batch:
        """On a CPU the tables have one width, the greatest, because only the part of them that is used costs time."""
        widest = min(self.sizes.capacity, group * self.model.module.arch.max_length)
        return plan_batch(self.indices, runs, size, group, capacity_for(widest, TILE) if self.is_cpu else None)

    def _step_arguments(self, runs: Sequence[Sequence[Run]], draws: Draws, sampler: Sampler) -> tuple:
        batch = self.plan(runs, len(draws.slots) // len(self.indices), GROUP)
        return self.network, self.decoding_weights(), self.pool, batch, self.latent, draws, sampler

    def _mark_written(self, slots: Int[np.ndarray | Array, " T"]) -> None:
        for index, own in zip(self.indices, np.reshape(slots, (len(self.indices), -1)), strict=True):
            index.is_written[own[own >= 0]] = True

    def _weights(self) -> PyTree:
        return merge_weights(self.model.params, self.model.frozen)

    def _shapes(self, recording: Recording) -> Pool:
        return device.pool_shapes(Network(self.model.module, self._depths, recording), self._weights(), self.latent)


@functools.partial(jax.jit, static_argnums=3, donate_argnums=0)
def _adopted(stored: Boundary, slots: Int[Array, " T"], boundary: Boundary, arithmetic: Arithmetic) -> Boundary:
    keys_values = jax.tree.map(lambda x: narrowed(x, arithmetic), boundary.keys_values)
    return placed(put(stored, slots, Boundary(keys_values, boundary.states)))
