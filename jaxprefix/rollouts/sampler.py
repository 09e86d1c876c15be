"""Sample a run's free completions: each step's on a prefix cache, and an evaluation's in one stream."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from jaxprefix.binding import Model
from jaxprefix.data.order import WORTH_SHARING, shared_length
from jaxprefix.kernels.filters import Filters
from jaxprefix.language.completer import Completer, Completion
from jaxprefix.models import Conditioning
from jaxprefix.rollouts.config import SamplingConfig
from jaxprefix.sampling import PrefixCache
from jaxprefix.sampling.cache import open_cache, with_given_turn
from jaxprefix.sampling.completions import complete, starts_of_prompts
from jaxprefix.sampling.sizes import Budgets, Workload
from jaxprefix.sampling.step import Sampler
from jaxprefix.sampling.storage import Storage
from jaxprefix.sharding import lane_count

__all__ = ["RolloutSampler"]


class RolloutSampler:
    """Sizes its caches for the largest step that `prompts` can make, so that all steps share one set of shapes.

    Each step's cache takes over the memory of the one before, but nothing that was stored in it.
    """

    def __init__(
        self, config: SamplingConfig, completer: Completer, prompts: Sequence[np.ndarray], all_depths: bool
    ) -> None:
        self.completer = completer
        self._longest_prompt = max(map(len, prompts))
        self._config = config
        self._all_depths = all_depths
        self._common_prefix = min(shared_length(prompts[0], prompt) for prompt in prompts)
        self._last_storage: Storage | None = None
        self._frozen_storage: Storage | None = None

    def roll_out(
        self, key: PRNGKeyArray, model: Model, prompts: Sequence[np.ndarray], group: int, conditioning: Conditioning
    ) -> tuple[PrefixCache, list[Completion]]:
        """Sample `group` completions for each prompt, and give the cache that holds them."""
        config = self._config
        cache = self._open(model, prompts, group, conditioning)
        options: dict[str, Any] = config.filters | {"stop_tokens": self.completer.stops}
        cache, turn = cache.generate(key, model, max_new_tokens=config.max_completion_length, **options)
        return cache, self.completer.read(turn)

    def follow(
        self,
        model: Model,
        prompts: Sequence[np.ndarray],
        group: int,
        conditioning: Conditioning,
        completions: Sequence[list[int]],
    ) -> PrefixCache:
        """The cache that `roll_out` would have given, had `model` drawn these `completions`."""
        open_for_role = self._open if model.role == "actor" else self.open_for_frozen
        filters: dict[str, Any] = self._config.filters
        return with_given_turn(open_for_role(model, prompts, group, conditioning), completions, Filters.of(**filters))

    def complete_greedily(
        self, model: Model, prompts: Sequence[np.ndarray], progress: Callable[[int, int], None]
    ) -> list[Completion]:
        """Complete any number of prompts. As one ends, another takes its room."""
        config = self._config
        self._last_storage = None
        drawn = complete(
            model,
            starts_of_prompts(model, prompts, 1, None),
            Sampler.of(jax.random.key(0), 0, Filters(), len(prompts)),
            config.max_completion_length,
            self.completer.stops,
            Budgets(config.kv_budget, config.token_budget, differentiated=False),
            most_rows=config.per_device_eval_batch_size,
            progress=lambda ended: progress(ended, len(prompts)),
        )
        return self.completer.read(drawn)

    def _open(self, model: Model, prompts: Sequence[np.ndarray], group: int, conditioning: Conditioning) -> PrefixCache:
        config = self._config
        cache, self._last_storage = open_cache(
            model,
            prompts,
            config.temperature,
            Budgets(config.kv_budget, config.token_budget, config.activation_checkpointing),
            conditioning,
            self._workload(group, conditioning),
            self._last_storage,
            backprop_depth=config.backprop_depth,
            all_depths=self._all_depths,
        )
        return cache.select(np.arange(len(prompts)).repeat(group))

    def open_for_frozen(
        self, model: Model, prompts: Sequence[np.ndarray], group: int, conditioning: Conditioning
    ) -> PrefixCache:
        """Open a cache for a reference or a teacher. It is small, and runs the common prefix once in a whole run."""
        config = self._config
        workload = self._workload(group, conditioning)
        cache, self._frozen_storage = open_cache(
            model,
            prompts,
            config.temperature,
            Budgets(config.kv_budget, config.token_budget, differentiated=False),
            conditioning,
            workload._replace(tokens=min(workload.tokens, workload.longest + config.token_budget)),
            self._frozen_storage,
        )
        if conditioning.is_empty and self._common_prefix >= WORTH_SHARING:
            self._frozen_storage.begin_with(prompts[0][: self._common_prefix])
        return cache.select(np.arange(len(prompts)).repeat(group))

    def _workload(self, group: int, conditioning: Conditioning) -> Workload:
        config = self._config
        # `Rows.balanced` lets a lane have up to half as many rows again as its share.
        rows = min(config.rows_per_step, math.floor(1.5 * math.ceil(config.rows_per_step / lane_count())))
        prompts = min(config.rows_per_step // group, math.ceil(rows / group) + 1)
        shared = self._common_prefix if conditioning.is_shared else 0
        tokens = shared + prompts * (self._longest_prompt - shared) + rows * config.max_completion_length
        return Workload(rows, tokens, self._longest_prompt + config.max_completion_length)
