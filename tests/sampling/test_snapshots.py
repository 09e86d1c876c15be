"""Which snapshots are kept and moved. A state is stood in for by the list of the tokens that it has taken in."""

import numpy as np
import pytest

from jaxprefix.sampling import snapshots
from jaxprefix.sampling.snapshots import RECENT, Snapshots

SLOTS = 4096


class Listing:
    """One lane's snapshots, over a pool in which every slot holds a token that has never been seen before."""

    def __init__(self, monkeypatch, places):
        self.snapshots = Snapshots(lanes=1, places=places)
        self.tokens = np.arange(SLOTS)
        self.folded = 0
        monkeypatch.setattr(snapshots, "writes_in", lambda pool: None)
        monkeypatch.setattr(snapshots, "empty_states", lambda writes, places: {-1: []})
        monkeypatch.setattr(snapshots, "fold", self._fold)

    def extended(self, path, count, held):
        """Store `count` new tokens after `path`, in the first slots that no path of `held` has."""
        slots = np.setdiff1d(np.arange(SLOTS, dtype=np.int32), np.concatenate([path, *held]))[:count]
        self.tokens[slots] += SLOTS
        self.snapshots.overwritten(np.append(slots, -1)[None])  # A pass is padded, and never empty.
        return np.append(path, slots)

    def check(self, paths):
        states, trails = self.snapshots.trails(None, [paths], rows=8)
        for path, snapshot, recent in zip(paths, *trails, strict=False):
            assert self._state(states, snapshot, recent) == self.tokens[path].tolist()

    def _state(self, states, snapshot, recent):
        return states[snapshot] + self.tokens[recent[recent >= 0]].tolist()

    def _fold(self, states, writes, trails, places):
        self.folded += np.count_nonzero(trails.recent >= 0)
        return states | {places[0]: self._state(states, trails.snapshots[0], trails.recent[0])}


@pytest.mark.parametrize("seed", range(5))
def test_a_row_starts_from_its_own_ancestors_as_rows_fork_and_slots_are_reused(seed, monkeypatch):
    random = np.random.default_rng(seed)
    listing = Listing(monkeypatch, places=4)
    paths = [np.zeros(0, np.int32)]
    for turn in range(60):
        # In the second half there can be more rows than the first places.
        rows = random.integers(1, 5 if turn < 30 else 9)
        parents = [paths[row] for row in random.integers(len(paths), size=rows)]
        paths = [path[: random.choice([0, 20, 100, 300, 300])] for path in parents]
        for row, count in enumerate(random.choice([0, 1, RECENT, RECENT + 1, 150], rows)):
            paths[row] = listing.extended(paths[row], count, held=paths)
        listing.check(paths)


def test_rows_that_decode_fold_their_prompt_once_and_each_new_token_once(monkeypatch):
    listing = Listing(monkeypatch, places=4)
    paths = [listing.extended(np.zeros(0, np.int32), 300, held=[])] * 4
    steps = 3 * (RECENT + 1)
    listing.check(paths)
    for _ in range(steps):
        for row in range(4):
            paths[row] = listing.extended(paths[row], 1, held=paths)
        listing.check(paths)
    assert listing.folded == 300 + 4 * steps
