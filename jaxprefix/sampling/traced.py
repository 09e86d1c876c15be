"""One turn of sampling under a caller's `jax.jit`, where the host cannot see what is drawn.

Every row is given all its slots beforehand, and the scheduler's step runs in a `while_loop`. So rows share only their
prompts, and a row that has ended keeps its place.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxprefix.kernels.cached_attention import Tables
from jaxprefix.sampling import step as device
from jaxprefix.sampling.batches import Run
from jaxprefix.sampling.pool import Pool
from jaxprefix.sampling.scheduler import Request
from jaxprefix.sampling.snapshots import Resumption, advanced, carried
from jaxprefix.sampling.step import Draws, Sampler
from jaxprefix.sampling.stops import Stops
from jaxprefix.sampling.storage import Storage
from jaxprefix.sampling.taps import Taps, last_slots

__all__ = ["sample_traced"]

Turn = tuple[Int[Array, "R N"], Int[Array, " R"], Float[Array, "R N"]]
_State = tuple[Array, Pool, Resumption | None, Array, Turn]


def sample_traced(storage: Storage, request: Request, sampler: Sampler) -> Turn:
    """The tokens, lengths and entropies that `sample_turn` gives. The storage must have room for all rows at once."""
    lanes = len(storage.indices)
    limit = int(request.limits.max())
    width = -(-np.bincount(request.lanes).max() // storage.group) * storage.group
    rows = np.full((lanes, width), -1, np.int32)
    # Column `t` has the slot of the token that the draw of step `t` follows.
    tips = np.full((lanes, width, limit), -1, np.int32)
    first_seen = np.zeros((lanes, storage.sizes.capacity), np.int32)
    runs: list[list[Run]] = [[] for _ in range(lanes)]
    for row, (inputs, lane) in enumerate(zip(request.inputs, request.lanes, strict=True)):
        # No token has a negative id, so these slots are the row's alone.
        path = storage.indices[lane].claim(np.concatenate([inputs, np.full(limit, -1 - row)]))
        place = len(runs[lane])
        rows[lane, place] = row
        tips[lane, place] = path[-limit - 1 : -1]
        first_seen[lane, path[-limit:]] = 2 + np.arange(limit)
        runs[lane].append(Run(path, 1))
    prompts = [[run.path[:-limit] for run in own] for own in runs]
    storage.fill(prompts)

    last = storage.plan_step(runs, width)

    def are_seen(slots: Any, step: Array) -> Bool[Array, "..."]:
        return step >= np.take_along_axis(first_seen, slots.reshape(lanes, -1), axis=1).reshape(slots.shape)

    def tables_at(step: Array) -> Tables:
        tables = last.tables
        private = None if tables.private is None else jnp.where(are_seen(tables.private, step), tables.private, -1)
        ends = jnp.where(are_seen(tables.slots, step), tables.ends, 0)
        return tables._replace(ends=ends, own_positions=tables.own_positions - limit + step, private=private)

    reach = storage.model.module.arch.reach
    recent = np.concatenate([last_slots([run.path[:-1] for run in own], width, reach + limit) for own in runs])

    def taps_at(step: Array) -> Taps:
        stored = lax.dynamic_slice_in_dim(recent, step, reach, axis=1)[:, ::-1]
        return Taps(stored, own=jnp.full_like(stored, -1))

    all_tips = jnp.asarray(tips.reshape(-1, limit))
    weights = storage.decoding_weights()

    def advance(state: _State) -> _State:
        step, pool, resumption, is_live, (tokens, lengths, entropy) = state
        batch = last._replace(
            tokens=tokens[:, step - 1],
            positions=last.positions - limit + step,
            slots=jnp.where(step > 0, all_tips[:, step], -1),
            tables=tables_at(step),
            taps=taps_at(step) if reach else None,
            resumption=resumption,
        )
        draws = Draws(all_tips[:, step], jnp.full(len(tokens), step), jnp.asarray(rows.reshape(-1, 1)))
        pool, fields, _ = device.step(storage.network, weights, pool, batch, storage.conditioning, draws, sampler)
        resumption = resumption and advanced(resumption, pool, batch.slots[:, None])
        tokens = tokens.at[:, step].set(jnp.where(is_live, fields["id"][:, 0], 0))
        entropy = entropy.at[:, step].set(jnp.where(is_live, fields["entropy"][:, 0, -1], 0))
        lengths = jnp.where(is_live, step + 1, lengths)
        is_live &= ~_have_stopped(request.stops, tokens, step)
        return step + 1, pool, resumption, is_live, (tokens, lengths, entropy)

    zeros = jnp.zeros((lanes * width, limit), jnp.int32)
    empty_turn = zeros, zeros[:, 0], zeros.astype(jnp.float32)
    resumption = carried(storage.pool, prompts, width) if storage.sizes.snapshots else None
    start = jnp.int32(0), storage.pool, resumption, jnp.asarray(rows.ravel() >= 0), empty_turn
    *_, (tokens, lengths, entropy) = lax.while_loop(lambda state: state[3].any() & (state[0] < limit), advance, start)
    places = np.argsort(rows.ravel())[-len(request.inputs) :]
    return tokens[places], lengths[places], entropy[places]


def _have_stopped(stops: Stops, tokens: Int[Array, "R N"], step: Int[Array, ""]) -> Bool[Array, " R"]:
    stopped = jnp.isin(tokens[:, step], np.array(sorted(stops.tokens), np.int32))
    for stop in stops.sequences:
        window = step + 1 - len(stop) + jnp.arange(len(stop))
        stopped |= (window[0] >= 0) & (tokens[:, window] == np.array([stop], np.int32)).all(axis=1)
    return stopped
