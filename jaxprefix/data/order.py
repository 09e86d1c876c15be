"""Which examples a step trains on."""

import functools
import itertools
from collections.abc import Sequence

import numpy as np
from jaxtyping import Int

__all__ = ["WORTH_SHARING", "batch_indices", "prefix_groups", "shared_length"]

WORTH_SHARING = 32  # Tokens.


def shared_length(a: Sequence[int] | np.ndarray, b: Sequence[int] | np.ndarray) -> int:
    """The length of the longest common prefix."""
    length = min(len(a), len(b))
    return int(np.logical_and.accumulate(np.equal(a[:length], b[:length])).sum())


def prefix_groups(rows: Sequence[np.ndarray]) -> Int[np.ndarray, " rows"]:
    """Number the groups of rows that save much by being in one batch.

    Beyond the prefix that all rows have, neighbours in a group share at least 32 tokens and half of the shorter.
    """
    order = sorted(range(len(rows)), key=lambda row: rows[row].tobytes())
    pairs = [(rows[a], rows[b]) for a, b in itertools.pairwise(order)]
    shared, shorter = np.array([(shared_length(a, b), min(len(a), len(b))) for a, b in pairs]).reshape(-1, 2).T
    common = shared.min(initial=2**31)
    apart = shared - common < np.maximum(WORTH_SHARING, (shorter - common) / 2)
    return np.cumsum([0, *apart])[np.argsort(order)]


def batch_indices(
    count: int, size: int, batch: int, seed: int | None, groups: np.ndarray | None = None, per_epoch: int | None = None
) -> list[int]:
    """The examples of batch number `batch`, from an endless run of epochs over `count` of them.

    Each epoch is shuffled by `seed`, or left in order if that is None. There is no state, so a resume loses none.
    Shuffling keeps up to `size` examples of one of the `groups` together; each example still comes once in an epoch.

    Args:
        per_epoch: Begin a new epoch after this many batches, the last of which may be smaller. By default a batch that
            reaches the end of an epoch is filled from the next.
    """
    if per_epoch is None:
        epochs, places = np.divmod(np.arange(batch * size, (batch + 1) * size), count)
    else:
        start = batch % per_epoch * size
        places = np.arange(start, min(start + size, count))
        epochs = np.full(len(places), batch // per_epoch)
    if seed is not None:
        packed = None if groups is None else groups.astype(np.int64).tobytes()
        for epoch in np.unique(epochs).tolist():
            places[epochs == epoch] = _epoch_order(count, size, seed, epoch, packed)[places[epochs == epoch]]
    return places.tolist()


@functools.lru_cache(maxsize=2)
def _epoch_order(count: int, size: int, seed: int, epoch: int, packed_groups: bytes | None) -> Int[np.ndarray, " rows"]:
    """Cached, since every step of an epoch reads it; the groups come as bytes so that they can be part of the key."""
    # RandomState's stream is frozen across NumPy releases, and Generator's is not.
    random = np.random.RandomState([seed, epoch])
    order = random.permutation(count)
    groups = np.arange(count) if packed_groups is None else np.frombuffer(packed_groups, np.int64)
    if groups.max() + 1 >= count:
        return order
    order = order[np.argsort(groups[order], kind="stable")]
    rank = np.arange(count) - np.searchsorted(groups[order], groups[order])
    pieces = np.split(order, np.flatnonzero(rank % size == 0)[1:])
    return np.concatenate([pieces[piece] for piece in random.permutation(len(pieces))])
