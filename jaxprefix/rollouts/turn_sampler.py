"""Open the caches on which a run's episodes are sampled and scored."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from jaxprefix.binding import Model
from jaxprefix.data.order import shared_length
from jaxprefix.kernels.blocks import power_of_two
from jaxprefix.kernels.filters import Filters
from jaxprefix.models import Conditioning
from jaxprefix.rollouts.agent_config import AgentConfig
from jaxprefix.sampling.cache import open_cache
from jaxprefix.sampling.sizes import Budgets, Workload
from jaxprefix.sampling.step import Sampler
from jaxprefix.sampling.storage import Storage
from jaxprefix.sampling.turns import TurnCache, TurnStart
from jaxprefix.sharding import lane_count

__all__ = ["Sampling", "TurnSampler"]


class Sampling(NamedTuple):
    """An empty cache, and how its tokens are to be drawn."""

    cache: TurnCache
    sampler: Sampler


class TurnSampler:
    """Gives the steps of a run caches of few shapes. Each takes over the memory of the one before, and nothing in it.

    Args:
        known_prompts: The first prompts of all episodes, or none if an environment makes them.
    """

    def __init__(self, config: AgentConfig, known_prompts: Sequence[Sequence[int]], all_depths: bool) -> None:
        self._config = config
        self._all_depths = all_depths
        filters: dict[str, Any] = config.filters
        self._filters = Filters.of(**filters)
        arrays = [np.array(prompt) for prompt in known_prompts]
        self._longest_prompt = max(map(len, arrays), default=0)
        self._common_prefix = min((shared_length(arrays[0], prompt) for prompt in arrays), default=0)
        self._storages: dict[bool, Storage] = {}

    def open(
        self, key: PRNGKeyArray | None, model: Model, prompts: Sequence[Sequence[int]], conditioning: Conditioning
    ) -> Sampling:
        """Open a cache with a row for each first prompt. Without a `key` it is greedy, and has no gradient."""
        if key is None:
            self._storages.pop(True, None)
            cache = self._open(model, prompts, conditioning, group=1, differentiated=False)
            self._storages.pop(False)
            return Sampling(cache, Sampler.of(jax.random.key(0), 0, Filters(), len(prompts)))
        cache = self._open(model, prompts, conditioning, self._config.num_generations, differentiated=True)
        return Sampling(cache, Sampler.of(key, self._config.temperature, self._filters, len(prompts)))

    def follow(
        self, model: Model, starts: Sequence[TurnStart], outputs: Sequence[Sequence[int]], conditioning: Conditioning
    ) -> TurnCache:
        """The cache that a step would have left, had `model` drawn these `outputs`."""
        config = self._config
        first_prompts = {start.row: start.prompt for start in starts if start.parent is None}
        prompts = [starts[0].prompt]
        for row in range(config.rows_per_step):
            prompts.append(first_prompts.get(row, prompts[-1]))
        cache = self._open(model, prompts[1:], conditioning, config.num_generations, model.role == "actor")
        cache.follow(starts, outputs, config.temperature, self._filters)
        return cache

    def _open(
        self,
        model: Model,
        prompts: Sequence[Sequence[int]],
        conditioning: Conditioning,
        group: int,
        differentiated: bool,
    ) -> TurnCache:
        config = self._config
        budgets = Budgets(config.kv_budget, config.token_budget, config.activation_checkpointing, differentiated)
        workload = self._workload(prompts, group, conditioning)
        depths: dict[str, Any] = {"backprop_depth": config.backprop_depth, "all_depths": self._all_depths}
        if not differentiated:
            depths = {}
        if model.role != "actor":  # A reference reads its rows one after another, so it needs room for few.
            workload = workload._replace(tokens=min(workload.tokens, workload.longest + config.token_budget))
        recycled = self._storages.get(differentiated)
        cache, storage = open_cache(
            model, prompts, config.temperature, budgets, conditioning, workload, recycled, **depths
        )
        self._storages[differentiated] = storage
        return TurnCache(cache, storage)

    def _workload(self, prompts: Sequence[Sequence[int]], group: int, conditioning: Conditioning) -> Workload:
        """Prompts that are not known beforehand are measured in each step, and are rounded up to keep shapes few."""
        config = self._config
        rows = math.ceil(len(prompts) / lane_count())
        if self._longest_prompt:
            longest_prompt = self._longest_prompt
            distinct = len(prompts) // group
        else:
            longest_prompt = power_of_two(max(map(len, prompts)))
            distinct = max(power_of_two(len({tuple(prompt) for prompt in prompts})), len(prompts) // group)
        if config.share_latent == "none" and not conditioning.is_shared:
            distinct = len(prompts)
        distinct = min(distinct, math.ceil(distinct / lane_count()) + 1)
        shared = self._common_prefix if conditioning.is_shared else 0
        tokens = shared + distinct * (longest_prompt - shared) + rows * config.max_completion_length
        return Workload(rows, tokens, longest_prompt + config.max_completion_length)
