"""Group recordings of similar length into batches, pad them, and mask parts of them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, Int

__all__ = ["ceil_div", "epoch_batches", "pad_rows", "spec_augment"]


def ceil_div(dividend: int, divisor: int) -> int:
    """Divide two integers, rounding up."""
    return -(-dividend // divisor)


def epoch_batches(buckets: Int[np.ndarray, " rows"], size: int, seed: int, epoch: int) -> list[np.ndarray]:
    """Split the row indices of one epoch into shuffled batches of `size` rows of similar length.

    `buckets` holds each row's padded length. Rows are shuffled within a bucket, so batches differ between epochs.
    """
    random = np.random.RandomState([seed, epoch])
    shuffled = random.permutation(len(buckets))
    longest_first = shuffled[np.argsort(-buckets[shuffled], kind="stable")]
    batches = np.split(longest_first, range(size, len(buckets), size))
    return [batches[index] for index in random.permutation(len(batches))]


def pad_rows(rows: Sequence[np.ndarray], num_rows: int, length: int) -> tuple[Any, Any]:
    """Stack `rows`, padded with zeros to `num_rows` rows of `length`, and return them with their true lengths."""
    padded = np.zeros((num_rows, length, *rows[0].shape[1:]), rows[0].dtype)
    lengths = np.zeros(num_rows, np.int32)
    for index, row in enumerate(rows):
        padded[index, : len(row)] = row
        lengths[index] = len(row)
    return padded, lengths


def spec_augment(
    random: np.random.RandomState, inputs: Float[np.ndarray, "N *bins"], masks: int, time_share: float, bin_share: float
) -> Float[np.ndarray, "N *bins"]:
    """Apply SpecAugment to a copy of `inputs`: zero `masks` spans of time, and as many bands of filter banks.

    A mask covers at most `time_share` of the length, or `bin_share` of the bins. A waveform is masked only in time.
    """
    masked = inputs.copy()
    _zero_spans(random, masked, masks, time_share)
    if masked.ndim > 1:
        _zero_spans(random, masked.T, masks, bin_share)
    return masked


def _zero_spans(random: np.random.RandomState, x: np.ndarray, num_spans: int, max_share: float) -> None:
    """Zero random spans along the first axis of `x`, in place."""
    max_width = int(max_share * len(x))
    for width in random.randint(max_width + 1, size=num_spans):
        start = random.randint(len(x) - width + 1)
        x[start : start + width] = 0
