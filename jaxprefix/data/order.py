"""Which examples a step trains on."""

import numpy as np

__all__ = ["batch_indices"]


def batch_indices(count: int, size: int, batch: int, seed: int | None) -> list[int]:
    """The examples of batch number `batch`, from an endless run of epochs over `count` of them.

    Each epoch is shuffled by `seed`, or left in order if that is None. There is no state, so a resume loses none.
    """
    epochs, places = np.divmod(np.arange(batch * size, (batch + 1) * size), count)
    if seed is not None:
        for epoch in np.unique(epochs):
            # RandomState's stream is frozen across NumPy releases, and Generator's is not.
            places[epochs == epoch] = np.random.RandomState([seed, epoch]).permutation(count)[places[epochs == epoch]]
    return places.tolist()
