"""A pool on the device with its index on the host, for one state of one model. Nothing here checks the model."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Self

import jax
import numpy as np
from jaxtyping import Array, Int, PyTree

from jaxprefix.binding import Model, merge_weights
from jaxprefix.compiling import compiled
from jaxprefix.kernels.blocks import capacity_for
from jaxprefix.kernels.cached_attention import TILE
from jaxprefix.kernels.filters import Filters
from jaxprefix.kernels.products import Arithmetic, narrowed
from jaxprefix.kernels.readout import Targets
from jaxprefix.models import Conditioning, Depths
from jaxprefix.programs.boundary import Boundary, placed, put
from jaxprefix.programs.sizing import BLOCK, Sizing
from jaxprefix.sampling import step as device
from jaxprefix.sampling.batches import Batch, Run, plan_batch, unwritten_runs
from jaxprefix.sampling.index import Path, SlotIndex
from jaxprefix.sampling.pool import Pool, Recording, resized
from jaxprefix.sampling.route_log import RouteLog
from jaxprefix.sampling.sizes import Budgets, Sizes, Workload
from jaxprefix.sampling.snapshots import Resumption, Snapshots
from jaxprefix.sampling.step import Draws, Network, Sampler
from jaxprefix.sampling.weights import decoding_weights
from jaxprefix.sharding import lane_count

__all__ = ["Storage"]

_GROUP = {True: 8, False: 16}  # The rows of a step that read their common ancestors together, on a CPU or not.
_MOST_RESUMED = 32  # The runs in one pass over given tokens, if each must read a recurrent state.


class Storage:
    """Runs tokens that are not stored yet. What it stores is only ever a cache: any of it can be run again.

    Args:
        conditioning: That of all rows, or of each.
        recycled: A storage that is no longer needed. Its memory is taken over if it has the right shape.
    """

    def __init__(
        self,
        model: Model,
        depths: Depths,
        conditioning: Conditioning,
        budgets: Budgets,
        workload: Workload | None = None,
        recycled: Self | None = None,
    ) -> None:
        self.model = model
        self.conditioning = conditioning
        self.budgets = budgets
        self.workload = workload
        self._depths = depths
        self.sizes = Sizes.choose(model, self._shapes, budgets, workload)
        self.network = Network(model.module, depths, self.sizes.recording)
        self.indices = [SlotIndex(self.sizes.capacity) for _ in range(lane_count())]
        self.sizing = Sizing(model.module.arch.platform, budgets.token_budget)
        self.snapshots = Snapshots(lane_count(), self.sizes.snapshots)
        self.group = _GROUP[self.is_cpu]
        arch = model.module.arch
        self.route_log = RouteLog(arch) if arch.router and budgets.differentiated else None
        self._common_prefix: Int[np.ndarray, " _"] | None = None
        self._recycled_common_prefix: Int[np.ndarray, " _"] | None = None
        self._pool: Pool | None = None
        self._decoding_weights: PyTree = None
        if recycled and (recycled.network, recycled.sizes) == (self.network, self.sizes):
            self._pool = recycled._pool
            self._recycled_common_prefix = (
                recycled._common_prefix if recycled.model is model and conditioning.is_empty else None
            )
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
        if self._decoding_weights is None:
            self._decoding_weights = decoding_weights(self.model)
        return self._decoding_weights

    def end_decoding(self) -> None:
        """Let go of what only decoding needs."""
        self._decoding_weights = None
        self.snapshots.forget()

    def forget(self) -> None:
        """Let go of everything that is stored."""
        self._pool = None
        self._common_prefix = None
        self._recycled_common_prefix = None
        self.end_decoding()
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

    def pass_slots(self, tokens: int) -> int:
        """The slots of a pass that takes as many of `tokens` as it can."""
        return self.sizing.size(self._pass_budget, min(tokens, self._pass_budget)).slots

    def begin_with(self, common_prefix: Int[np.ndarray, " _"]) -> None:
        """Hold tokens that all rows begin with, in the first slots. They are not run if the recycled storage had them.

        Nothing else is taken over, because how a pass rounds depends on what it finds stored, and a resumed run must
        round as the first did.
        """
        paths = [index.claim(common_prefix) for index in self.indices]
        if self._recycled_common_prefix is not None and np.array_equal(self._recycled_common_prefix, common_prefix):
            self._mark_written(np.concatenate(paths))
        self.fill([[path] for path in paths])
        self.snapshots.forget()
        self._common_prefix = common_prefix

    def fill(self, paths: Sequence[Sequence[Path]]) -> None:
        """Run and store whatever is unwritten on each lane's `paths`, which the caller holds."""
        lanes = list(zip(self.indices, paths, strict=True))
        if all(index.is_written[path].all() for index, own in lanes for path in own):
            return
        most_runs = min(self.sizes.snapshots, _MOST_RESUMED) or self._pass_budget
        passes = [unwritten_runs(index, own, self._pass_budget, most_runs) for index, own in lanes]
        for runs in itertools.zip_longest(*passes, fillvalue=list[Run]()):
            size = self.pass_slots(max(sum(run.size for run in own) for own in runs))
            batch = self._plan(runs, size, group=size, apart=False)
            if self.sizes.snapshots:
                batch = batch._replace(resumption=self._resume_runs(runs, size, most_runs))
            self._pool, routing = device.fill(self.network, self._weights(), self.pool, batch, self.conditioning)
            if self.route_log:
                self.route_log.write(jax.device_get(routing))
            self._mark_written(batch.slots)

    def step(self, runs: Sequence[Sequence[Run]], draws: Draws, sampler: Sampler) -> dict[str, np.ndarray]:
        """Run and store each lane's `runs` of one token, and then draw. This is where the host waits for the device."""
        batch = self._step_batch(runs, draws)
        weights = self.decoding_weights()
        self._pool, drawn, routing = device.step(
            self.network, weights, self.pool, batch, self.conditioning, draws, sampler
        )
        self._mark_written(batch.slots)
        drawn, routing = jax.device_get((drawn, routing))
        if self.route_log:
            self.route_log.write(routing)
        return drawn

    def compile_step(self, draws: Draws, sampler: Sampler) -> None:
        """Compile the step that has as many places as `draws`, without running it."""
        batch = self._step_batch([[] for _ in self.indices], draws)
        weights = self.decoding_weights()
        device.step.precompile(self.network, weights, self.pool, batch, self.conditioning, draws, sampler)

    def read(
        self,
        slots: Int[np.ndarray, "lanes T"],
        tokens: Int[np.ndarray, "lanes T"],
        temperature: float,
        filters: Filters,
    ) -> dict[str, np.ndarray]:
        """Score `tokens` from the states that are stored in `slots`, which are padded with -1."""
        targets = Targets(tokens.ravel(), np.full(tokens.size, temperature, np.float32))  # type: ignore[arg-type]
        counts = (slots >= 0).sum(axis=1, dtype=np.int32)
        states = self.pool.boundary.states
        return jax.device_get(
            device.read(self.network, filters, self._weights(), states, slots.ravel(), targets, counts)
        )

    def adopt(self, boundary: Boundary, slots: Int[np.ndarray, " T"]) -> None:
        """Store in `slots` the tokens that a program has run."""
        stored = _adopted(self.pool.boundary, slots, boundary, self.model.module.arch.arithmetic)
        self._pool = self.pool._replace(boundary=stored)
        self._mark_written(slots)

    def plan_step(self, runs: Sequence[Sequence[Run]], size: int) -> Batch:
        return self._plan(runs, size, self.group, apart=not self.is_cpu)

    @property
    def _pass_budget(self) -> int:
        budget = self.sizing.budget(BLOCK, longest=0)
        return min(budget, BLOCK) if self.is_cpu else budget

    def _plan(self, runs: Sequence[Sequence[Run]], size: int, group: int, *, apart: bool) -> Batch:
        """On a CPU the tables have one width, the greatest, because only the part of them that is used costs time."""
        widest = min(self.sizes.capacity, group * self.model.module.arch.max_length)
        width = capacity_for(widest, TILE) if self.is_cpu else None
        batch = plan_batch(self.indices, runs, size, group, width, apart=apart, reach=self.model.module.arch.reach)
        if self.route_log is None:
            return batch
        return batch._replace(routes=self.route_log.begin_pass(self.indices, runs, size))

    def _step_batch(self, runs: Sequence[Sequence[Run]], draws: Draws) -> Batch:
        width = len(draws.slots) // len(self.indices)
        batch = self.plan_step(runs, width)
        if self.sizes.snapshots:
            paths = [[run.path[:-1] for run in own] for own in runs]
            batch = batch._replace(resumption=Resumption(*self.snapshots.trails(self.pool, paths, width), owners=None))
        return batch

    def _resume_runs(self, runs: Sequence[Sequence[Run]], size: int, most_runs: int) -> Resumption:
        """Start each run from its last stored ancestor. The tokens after that are in the same pass."""
        paths = []
        owners = np.full((len(runs), size), -1, np.int32)
        for index, own, lane_owners in zip(self.indices, runs, owners, strict=True):
            paths.append([run.path[index.is_written[run.path]] for run in own])
            numbers = np.arange(len(own)).repeat([run.size for run in own])
            lane_owners[: len(numbers)] = numbers
        return Resumption(*self.snapshots.trails(self.pool, paths, most_runs), owners.ravel())  # type: ignore[arg-type]

    def _mark_written(self, slots: Int[np.ndarray | Array, " T"]) -> None:
        by_lane = np.reshape(slots, (len(self.indices), -1))
        for index, own in zip(self.indices, by_lane, strict=True):
            index.is_written[own[own >= 0]] = True
        if self.sizes.snapshots:
            self.snapshots.overwritten(by_lane)

    def _weights(self) -> PyTree:
        return merge_weights(self.model.params, self.model.frozen)

    def _shapes(self, recording: Recording) -> Pool:
        return device.pool_shapes(
            Network(self.model.module, self._depths, recording), self._weights(), self.conditioning
        )


@compiled(static=["arithmetic"], donated=["stored"], gives="prefix cache")
def _adopted(stored: Boundary, slots: Int[Array, " T"], boundary: Boundary, arithmetic: Arithmetic) -> Boundary:
    keys_values = jax.tree.map(lambda x: narrowed(x, arithmetic), boundary.keys_values)
    return placed(put(stored, slots, Boundary(keys_values, boundary.states)))
