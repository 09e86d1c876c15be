"""Look for settings under which a run fits. Each is tried in a rehearsal of its own."""

import logging
from collections.abc import Iterator
from typing import Any

from jaxprefix.errors import InputError
from jaxprefix.estimating.cards import Card
from jaxprefix.estimating.walk import Walk, walk
from jaxprefix.run_config import RunConfig

__all__ = ["find_remedy"]

logger = logging.getLogger(__name__)

_MOST_TRIES = 6
_LEAST_TOKEN_BUDGET = 128
_MOST_FOR_WEIGHTS = 0.8  # Of the memory. Past this, smaller batches cannot make up for them.
_WEIGHTS = ("weights", "frozen weights", "gradient", "optimizer state")

Keys = dict[str, Any]


def find_remedy(config: RunConfig, first: Walk, card: Card, devices: int) -> tuple[Keys, Walk] | None:
    """Change one thing after another, each time what holds the most, until the run fits."""
    limit = card.platform.memory
    changes: Keys = {}
    refused: set[str] = set()
    latest = first
    for _ in range(_MOST_TRIES):
        candidates = _candidates(dict(config) | changes, latest, card)
        change = next((keys for keys in candidates if refused.isdisjoint(keys)), None)
        if change is None:
            return None
        logger.info("The run takes %.1f GB. Trying %s.", latest.peak.total / 1e9, changes | change)
        try:
            latest = walk(config.model_copy(update=changes | change), card, devices)
        except InputError:
            refused.update(change)
            continue
        changes |= change
        if latest.peak.total <= limit:
            return changes, latest
    return None


def _candidates(keys: Keys, latest: Walk, card: Card) -> Iterator[Keys]:
    """Changes to `keys`, the likeliest first. Those that alter what is learned come only when nothing else can do."""
    holders = latest.peak.holders
    limit = card.platform.memory
    is_language = "token_budget" in keys
    has_room = sum(holders.get(name, 0) for name in _WEIGHTS) < _MOST_FOR_WEIGHTS * limit
    if has_room and not is_language and keys["per_device_train_batch_size"] > 1:
        yield {"per_device_train_batch_size": keys["per_device_train_batch_size"] // 2}
    if has_room and is_language:
        yield from _smaller_batches(keys, latest, excess=latest.peak.total - limit)
    if keys.get("bf16") is False and card.platform.has_bf16:
        yield {"bf16": True}
    if is_language and not keys["use_peft"]:
        yield {"use_peft": True}


def _smaller_batches(keys: Keys, latest: Walk, excess: int) -> Iterator[Keys]:
    holders = latest.peak.holders
    cache = holders.get("prefix cache", 0)
    in_passes = holders.get("activations", 0) + holders.get("scratch", 0)
    smaller_cache = []
    if cache and latest.counts.cache_capacity:
        share = max(0.9 - excess / cache, 0.25)
        smaller_cache = [{"kv_budget": int(share * latest.counts.cache_capacity)}]
    if cache > in_passes:
        yield from smaller_cache
    if latest.peak_is_in_evaluation and keys["per_device_eval_batch_size"] > 1:
        yield {"per_device_eval_batch_size": max(keys["per_device_eval_batch_size"] // 8, 1)}
    if keys["activation_checkpointing"] is not True:
        yield {"activation_checkpointing": True}
    if keys["token_budget"] > _LEAST_TOKEN_BUDGET:
        yield {"token_budget": max(min(keys["token_budget"], 2048) // 4, _LEAST_TOKEN_BUDGET)}
    yield from smaller_cache
