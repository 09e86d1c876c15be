"""The delta rule's states at a few stored tokens, which spare a new token from reading all its ancestors' writes.

A snapshot is only ever a cache of the pool. One that is missing is formed from the writes on its path, and the model is
not run for that.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Int

from jaxprefix.compiling import compiled
from jaxprefix.kernels import cached_delta_rule
from jaxprefix.kernels.cached_delta_rule import Trails
from jaxprefix.kernels.delta_rule import Writes
from jaxprefix.models.layout import Recurrent
from jaxprefix.sampling.index import Path
from jaxprefix.sampling.pool import Pool
from jaxprefix.sampling.taps import last_slots, places_among
from jaxprefix.sharding import LANES, constrain, lane_count, per_lane

__all__ = ["Resumption", "Snapshots", "advanced", "carried", "snapshot_bytes", "writes_in"]

RECENT = 32  # The most tokens between a snapshot and a new token that starts from it.
_FOLDED = 128  # The most tokens that one call of `fold` moves a snapshot by.

States = dict[str, Float[Array, "*visits H places kv"]]
"""The snapshots of each stage whose layers have a state."""


class Resumption(NamedTuple):
    """Where the new tokens of a pass take up the delta rule; see `cached_delta_rule.recur`."""

    states: States
    trails: Trails
    owners: Int[Array, " T"] | None


def writes_in(pool: Pool) -> dict[str, Writes]:
    """Pick the writes of each stage that has any."""
    stages = pool.boundary.keys_values
    return {stage: kept.writes for stage, kept in stages.items() if isinstance(kept, Recurrent) and kept.writes}


def snapshot_bytes(pool: Pool) -> int:
    """Count the bytes of one snapshot of all layers. It is 0 for a model that has no state."""
    return sum(4 * int(np.prod(_state_shape(writes, places=1))) for writes in writes_in(pool).values())


def _state_shape(writes: Writes, places: int) -> tuple[int, ...]:
    *leading, _, value_size = writes.corrections.shape
    return (*leading, places, writes.keys.shape[-1] * value_size)


def _by_head(x: Array) -> P:
    return P(*[None] * (x.ndim - 3), "tensor", LANES)


@compiled(static=["places"], gives="prefix cache")
def empty_states(writes: dict[str, Writes], places: int) -> States:
    """Make room for this many snapshots in each lane."""
    states = {stage: jnp.zeros(_state_shape(own, places * lane_count())) for stage, own in writes.items()}
    return jax.tree.map(lambda x: constrain(x, *_by_head(x)), states)


@compiled(donated=["states"], gives="prefix cache")
def fold(states: States, writes: dict[str, Writes], trails: Trails, places: Int[Array, " R"]) -> States:
    """Take a snapshot at the end of each trail. The trails and the places are listed lane after lane."""
    folded = {}
    for stage, own in states.items():
        spec = _by_head(own)
        key_heads = writes[stage].keys.shape[-3]
        in_lanes = per_lane(cached_delta_rule.fold, (spec, spec, P(LANES), P(LANES)), spec, heads=key_heads)
        folded[stage] = constrain(in_lanes(own, writes[stage], trails, places), *spec)
    return folded


def carried(pool: Pool, paths: Sequence[Sequence[Path]], rows: int) -> Resumption:
    """Give each of a lane's `rows` its own snapshot at the end of its path, for a loop that the host cannot see."""
    length = RECENT * -(-max(len(path) for own in paths for path in own) // RECENT)
    slots = np.concatenate([last_slots(own, rows, length) for own in paths])
    places = jnp.tile(jnp.arange(rows), len(paths))
    at_roots = Resumption(empty_states(writes_in(pool), rows), Trails(places, jnp.full((len(places), 1), -1)), None)

    def advance(resumption: Resumption, slots: Array) -> tuple[Resumption, None]:
        return advanced(resumption, pool, slots), None

    stretches = jnp.asarray(slots.reshape(len(slots), -1, RECENT).swapaxes(0, 1))
    at_ends, _ = lax.scan(advance, at_roots, stretches)
    return at_ends


def advanced(resumption: Resumption, pool: Pool, slots: Int[Array, "R n"]) -> Resumption:
    """Move each snapshot that `carried` gave past the tokens of its row's `slots`."""
    places = resumption.trails.snapshots
    return resumption._replace(states=fold(resumption.states, writes_in(pool), Trails(places, slots), places))


class _Fold(NamedTuple):
    """One lane's part in a call of `fold`: it adds the writes of `slots` to the snapshot `source`, giving `target`."""

    source: int
    slots: Path
    target: int


class Snapshots:
    """The snapshots on the device, and which token each is of.

    Args:
        places: How many each lane has at first. A pass that has more paths than that gets more.
    """

    def __init__(self, lanes: int, places: int) -> None:
        self._slots = np.full((lanes, places), -1, np.int32)
        self._states: States | None = None

    @property
    def places(self) -> int:
        return self._slots.shape[1]

    def forget(self) -> None:
        """Let go of all snapshots, and of their memory."""
        self._slots[:] = -1
        self._states = None

    def overwritten(self, slots: Int[np.ndarray, "lanes T"]) -> None:
        """Note that `slots` hold other tokens now."""
        for own, written in zip(self._slots, slots, strict=True):
            own[places_among(own, written) >= 0] = -1

    def trails(self, pool: Pool, paths: Sequence[Sequence[Path]], rows: int) -> tuple[States, Trails]:
        """See that each lane's stored `paths` have a snapshot near their ends, and describe them in `rows` trails."""
        if max(map(len, paths)) > self.places:
            self._slots = np.full((len(paths), rows), -1, np.int32)
            self._states = None
        writes = writes_in(pool)
        if self._states is None:
            self._states = empty_states(writes, self.places)

        tails = [last_slots(own, rows, 1 + RECENT) for own in paths]
        plans = map(_folds, self._slots, paths, tails)
        idle = _Fold(source=-1, slots=np.zeros(0, np.int32), target=-1)
        for folds in itertools.zip_longest(*plans, fillvalue=idle):
            sources, slots, targets = zip(*folds, strict=True)
            recent = last_slots(slots, len(folds), _FOLDED)
            trails = Trails(np.array(sources, np.int32), recent)  # type: ignore[arg-type]
            self._states = fold(self._states, writes, trails, np.array(targets, np.int32))
        by_lane = map(_trails, self._slots, tails)
        return self._states, jax.tree.map(lambda *parts: np.concatenate(parts), *by_lane)


def _trails(snapshot_slots: Int[np.ndarray, " places"], tails: Int[np.ndarray, "R 1+C"]) -> Trails:
    """Start each path from the last snapshot among its last slots, or else from the empty state."""
    places = places_among(tails, snapshot_slots)
    columns = np.arange(tails.shape[1])
    last = np.where(places >= 0, columns, 0).max(axis=1)
    recent = np.where(columns > last[:, None], tails, -1)[:, 1:]
    return Trails(places[np.arange(len(tails)), last], recent)  # type: ignore[arg-type]


def _folds(
    snapshot_slots: Int[np.ndarray, " places"], paths: Sequence[Path], tails: Int[np.ndarray, "R 1+C"]
) -> Iterator[_Fold]:
    """Plan a snapshot at the end of each of one lane's paths that has none near, and enter it in `snapshot_slots`."""
    last_snapshot = functools.partial(_last_snapshot, snapshot_slots)
    used = _trails(snapshot_slots, tails).snapshots
    distant = np.flatnonzero((used < 0) & (tails[:, 0] >= 0)).tolist()
    # A snapshot must not be replaced while another path has yet to start from it.
    used[distant] = [last_snapshot(paths[row])[0] for row in distant]
    for row in distant:
        path = paths[row]
        source, depth = last_snapshot(path)
        used[row] = source
        if len(path) - depth <= RECENT:  # It shares the snapshot that an earlier path has just got.
            continue
        # There are at least as many places as paths, so the other paths leave one free.
        target = int(np.setdiff1d(np.arange(len(snapshot_slots)), np.delete(used, row))[0])
        for start in range(depth, len(path), _FOLDED):
            yield _Fold(source, path[start : start + _FOLDED], target)
            source = target
        snapshot_slots[target] = path[-1]
        used[row] = target


def _last_snapshot(snapshot_slots: Int[np.ndarray, " places"], path: Path) -> tuple[int, int]:
    """Find the place of the last snapshot on `path` and the number of tokens that it covers; -1 and 0 if none."""
    places = np.append(-1, places_among(path, snapshot_slots))
    depth = int(np.flatnonzero(places >= 0).max(initial=0))
    return int(places[depth]), depth
