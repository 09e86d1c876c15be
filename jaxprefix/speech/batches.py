"""Batch recordings of similar length, and mask parts of them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, Int

__all__ = ["epoch_batches", "padded", "spec_augment"]


def epoch_batches(buckets: Int[np.ndarray, " rows"], size: int, seed: int, epoch: int) -> list[np.ndarray]:
    """Cut a shuffled epoch into batches whose rows are of one bucket, or of two that are next to each other."""
    random = np.random.RandomState([seed, epoch])
    order = random.permutation(len(buckets))
    batches = np.split(order[np.argsort(-buckets[order], kind="stable")], range(size, len(buckets), size))
    return [batches[index] for index in random.permutation(len(batches))]


def padded(rows: Sequence[np.ndarray], count: int, length: int) -> tuple[Any, Any]:
    """Pad with zeros to `count` rows of `length`, and give the true lengths."""
    whole = np.zeros((count, length, *rows[0].shape[1:]), rows[0].dtype)
    for place, row in zip(whole, rows, strict=False):
        place[: len(row)] = row
    return whole, np.pad([len(row) for row in rows], (0, count - len(rows))).astype(np.int32)


def spec_augment(
    random: np.random.RandomState, inputs: Float[np.ndarray, "N *bins"], masks: int, time_share: float, bin_share: float
) -> Float[np.ndarray, "N *bins"]:
    """SpecAugment: zero `masks` stretches of time, and as many bands of filters, each up to its share of the whole."""
    masked = inputs.copy()
    for along, share in ((masked, time_share), (masked.T, bin_share))[: inputs.ndim]:
        for width in random.randint(int(share * len(along)) + 1, size=masks):
            start = random.randint(len(along) - width + 1)
            along[start : start + width] = 0
    return masked
