"""The decode loop: rows grow below a tree of prompts, and rows that are still identical take one step together."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from jaxprefix.models import Decoder, Depths, Latent
from jaxprefix.numerics import reduce_log_sum_exp
from jaxprefix.programs.attention import KeysValues, Reach, attend_with_normaliser
from jaxprefix.programs.blocks import block_size, capacity_for, for_blocks, map_rows
from jaxprefix.programs.passes import Boundary
from jaxprefix.programs.tree import Node
from jaxprefix.sampling.tokens import Sampler

__all__ = ["ROWS", "Completions", "decode"]

ROWS = 32  # Rows in one matrix product.
_STEPS = 64  # Cached steps in one attention tile.

Attended = tuple[Float[Array, "R H d"], Float[Array, "R H 1"]]


class Completions(NamedTuple):
    """Sampled tokens, padded on the right with 0.

    Attributes:
        lengths: Each includes the stop token, if one was drawn.
        entropy: In nats, of the distribution before each token, at the sampling temperature and before any filter.
    """

    tokens: Int[Array, "R N"]
    lengths: Int[Array, " R"]
    entropy: Float[Array, "R N"]


class _State(NamedTuple):
    """The loop's carry. `leaders` names, for each row, the first row that has the same prompt and tokens so far."""

    step: Int[Array, ""]
    completions: Completions
    live: Bool[Array, " R"]
    leaders: Int[Array, " R"]
    cache: tuple[Float[Array, "visits R G N d"], Float[Array, "visits R G N d"]]


@dataclasses.dataclass(frozen=True)
class _StepLayout:
    """One token for each of `count` distinct live rows, packed: `rows[i]` is at `i`, and row `r` at `places[r]`."""

    positions: Int[Array, " R"]
    prompts: list[Boundary]
    reaches: list[Reach]
    rows: Int[Array, " R"]
    places: Int[Array, " R"]
    count: Int[Array, ""]
    cache: tuple[Array, Array]
    cached: Int[Array, ""]

    def memory(self, stage: str) -> tuple[Array, list[KeysValues]] | None:
        """Each visit's slot in the cache, and the prompts' keys and values for it."""
        slots = _cache_slots(self.prompts[0]).get(stage)
        return None if slots is None else (jnp.asarray(slots), [prompt.keys_values[stage] for prompt in self.prompts])

    def map(self, function: Callable[..., PyTree], params: PyTree, *inputs: Array) -> PyTree:
        return map_rows(function, block_size(len(self.rows), ROWS), params, inputs, self.count)

    def attend(self, q: Array, k: Array, v: Array, memory: tuple[Array, list[KeysValues]]) -> tuple[Array, PyTree]:
        slot, prompts = memory
        size = block_size(self.cache[0].shape[3], _STEPS)
        row_q, row_k, row_v = q[self.places], k[self.places, :, None], v[self.places, :, None]

        def absorb(block: Array, attended: Attended) -> Attended:
            shape = (1, *row_k.shape[:2], size, q.shape[-1])
            keys, values = (lax.dynamic_slice(x, (slot, 0, 0, block * size, 0), shape)[0] for x in self.cache)
            return _merge(attended, _attend_rows(row_q, keys, values, block * size + jnp.arange(size) < self.cached))

        own = for_blocks(self.cached, size, absorb, _attend_rows(row_q, row_k, row_v, jnp.ones(1, bool)))
        shared = attend_with_normaliser(q, prompts, self.reaches, self.count)
        return _merge(shared, (own[0][self.rows], own[1][self.rows]))[0], (row_k, row_v)


def _cache_slots(boundary: Boundary) -> dict[str, Int[np.ndarray, "*visits"]]:
    """Number the visits to layers through all the model's stages, in the order of their names."""
    slots, taken = {}, 0
    for stage, keys_values in sorted(boundary.keys_values.items()):
        if keys_values:
            visits = keys_values[0].shape[:-3]
            slots[stage] = taken + np.arange(math.prod(visits), dtype=np.int32).reshape(visits)
            taken += math.prod(visits)
    return slots


def _attend_rows(
    q: Float[Array, "R H d"], k: Float[Array, "R G n d"], v: Float[Array, "R G n d"], filled: Bool[Array, " n"]
) -> Attended:
    scores = jnp.einsum("rghd,rgnd->rghn", q.reshape(*k.shape[:2], -1, q.shape[-1]), k) * q.shape[-1] ** -0.5
    scores = jnp.where(filled[None, None, None], scores, -jnp.inf)
    normaliser = reduce_log_sum_exp(scores, axes=-1, keepdims=True)
    return (jnp.exp(scores - normaliser) @ v).reshape(q.shape), normaliser.reshape(*q.shape[:2], 1)


def _merge(a: Attended, b: Attended) -> Attended:
    """Join attention over two sets of keys by their log normalisers."""
    share = jax.nn.sigmoid(a[1] - b[1])
    return share * a[0] + (1 - share) * b[0], jnp.logaddexp(a[1], b[1])


def _chosen_first(chosen: Bool[Array, " R"]) -> tuple[Int[Array, " R"], Int[Array, " R"]]:
    """An order of the rows that puts the chosen ones first, and each row's place in it."""
    rows = jnp.argsort(~chosen)
    return rows, jnp.argsort(rows)


@functools.partial(jax.jit, static_argnames=("module", "depths", "sampler", "max_new_tokens"))
def decode(
    module: Decoder,
    depths: Depths,
    params: PyTree,
    nodes: list[Node],
    tips: Int[Array, "nodes R"],
    prompt_lengths: Int[Array, " R"],
    stops: Bool[Array, " V"],
    key: PRNGKeyArray,
    latent: Latent,
    *,
    sampler: Sampler,
    max_new_tokens: int,
) -> Completions:
    """Continue each row from its `tips` in `nodes`, until every row has drawn one of `stops` or `max_new_tokens`.

    A row whose prompt length is 0 is padding. `latent` is one key, or one for each row.
    """
    arch, count = module.arch, len(prompt_lengths)
    prompts = [node.boundary for node in nodes if node.boundary]
    slots = _cache_slots(prompts[0])

    def pick(head: Array, states: Array, uniform: Array) -> tuple[Array, Array]:
        logits = states @ head.T
        scaled = logits / (sampler.temperature or 1)
        log_p = scaled - reduce_log_sum_exp(scaled, axes=-1, keepdims=True)
        return sampler.draw(logits, uniform), -(jnp.exp(log_p) * log_p).sum(axis=-1)

    def draw(state: _State, states: Float[Array, "R D"]) -> _State:
        step, (tokens, lengths, entropy), live = state.step, state.completions, state.live
        rows, places = _chosen_first(live)
        inputs = states[rows], jax.random.uniform(jax.random.fold_in(key, step), (count,))[rows]
        picked = map_rows(pick, block_size(count, ROWS), module.head(params), inputs, live.sum())
        token, spread = (jnp.where(live, x[places], 0) for x in picked)
        same = (state.leaders[:, None] == state.leaders[None]) & (token[:, None] == token[None])
        grown = Completions(
            tokens.at[:, step].set(token), jnp.where(live, step + 1, lengths), entropy.at[:, step].set(spread)
        )
        return _State(step + 1, grown, live & ~stops[token], same.argmax(axis=1), state.cache)

    def advance(state: _State) -> _State:
        last, leads = state.step - 1, state.live & (state.leaders == jnp.arange(count))
        rows, places = _chosen_first(leads)
        layout = _StepLayout(
            positions=prompt_lengths[rows] + last,
            prompts=prompts,
            reaches=[
                Reach.of(jnp.where(leads, tip, -1)[rows], n.batch.ends) for tip, n in zip(tips, nodes, strict=True)
            ],
            rows=rows,
            places=places[state.leaders],
            count=leads.sum(),
            cache=state.cache,
            cached=last,
        )
        keys = latent[rows] if latent is not None and latent.ndim else latent
        (states,), kept = module.states(params, state.completions.tokens[rows, last], layout, depths, keys)
        stages = [jax.tree.map(lambda x: x.reshape(-1, *x.shape[-4:]), kept[stage]) for stage in slots]
        new = jax.tree.map(lambda *parts: jnp.concatenate(parts), *stages)
        cache = jax.tree.map(lambda old, x: lax.dynamic_update_slice_in_dim(old, x, last, axis=3), state.cache, new)
        return draw(state._replace(cache=cache), states[layout.places])

    states = jnp.zeros((count, arch.hidden_size))
    for tip, prompt in zip(tips, prompts, strict=True):
        states = jnp.where(tip[:, None] < 0, states, prompt.states[0, tip])
    steps = capacity_for(max_new_tokens, _STEPS)
    cache = jnp.zeros(
        (sum(stage.size for stage in slots.values()), count, arch.num_key_value_heads, steps, arch.head_dim)
    )
    tokens = jnp.zeros((count, max_new_tokens), jnp.int32)
    start = _State(
        step=jnp.array(0, jnp.int32),
        completions=Completions(tokens, tokens[:, 0], tokens.astype(jnp.float32)),
        live=prompt_lengths > 0,
        leaders=(tips[:, :, None] == tips[:, None]).all(axis=0).argmax(axis=1),
        cache=(cache, cache),
    )
    return lax.while_loop(lambda s: s.live.any() & (s.step < max_new_tokens), advance, draw(start, states)).completions
