"""The decode loop: rows grow below a tree of prompts, and rows that are still identical take one step together."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from jaxprefix.models import Decoder, Depths, Latent, latent_at
from jaxprefix.models.layers import with_rounded_kernels
from jaxprefix.models.products import project
from jaxprefix.programs.attention import Reach
from jaxprefix.programs.blocks import capacity_for
from jaxprefix.programs.passes import Boundary
from jaxprefix.sampling.step import STEPS, Cache, Packing, StepLayout, cache_slots, map_packed
from jaxprefix.sampling.tokens import Sampler
from jaxprefix.sharding import LANES, constrain, per_lane

__all__ = ["Completions", "Starts", "decode"]

_BY_LANE = P(LANES)


class Completions(NamedTuple):
    """Sampled tokens, padded on the right with 0.

    Attributes:
        lengths: Each includes the stop token, if one was drawn.
        entropy: In nats, of the distribution before each token, at the sampling temperature and before any filter.
    """

    tokens: Int[Array, "R N"]
    lengths: Int[Array, " R"]
    entropy: Float[Array, "R N"]


class Starts(NamedTuple):
    """Where the rows begin, lane after lane.

    Attributes:
        tips: For each of the prompts' nodes, the row's deepest token there, or -1.
        lengths: Its prompt's; 0 for a row that is padding.
        numbers: Its place among the caller's rows, which decides its random draws whatever the mesh.
        keys: Its latent's key, for a model that has one.
    """

    tips: list[Int[Array, " R"]]
    lengths: Int[Array, " R"]
    numbers: Int[np.ndarray | Array, " R"]
    keys: Latent


class _Rows(NamedTuple):
    """`leaders` names, for each row, the first row of its lane that has the same prompt and tokens so far."""

    completions: Completions
    live: Bool[Array, " R"]
    leaders: Int[Array, " R"]


@functools.partial(jax.jit, static_argnames=("module", "depths", "sampler", "max_new_tokens"))
def decode(
    module: Decoder,
    depths: Depths,
    params: PyTree,
    boundaries: list[Boundary],
    ends: list[Int[Array, " _"]],
    starts: Starts,
    stops: Bool[Array, " V"],
    key: PRNGKeyArray,
    *,
    sampler: Sampler,
    max_new_tokens: int,
) -> Completions:
    """Continue the rows from the last depth, until every one has drawn one of `stops` or `max_new_tokens`."""
    arch, count, head = module.arch, len(starts.lengths), module.head(params)
    params = with_rounded_kernels(params) if arch.bf16 else params
    prompts = [module.of_last_depth(boundary.keys_values, depths) for boundary in boundaries]
    slots, last_depth = cache_slots(prompts[0]), dataclasses.replace(depths, all_depths=False)

    def pick(head: Array, states: Array, uniform: Array) -> tuple[Array, Array]:
        logits = project(states, head, arch.bf16, transpose_b=True)
        return sampler.draw(logits, uniform), sampler.entropy(logits)

    def draw(step: Array, rows: _Rows, states: Float[Array, "R D"], places: Int[Array, " R"]) -> _Rows:
        """Give each live row a token, from the state at its one of `places`."""

        def lane(head: Array, stops: Array, step: Array, own: tuple[_Rows, Array, Array, Array]) -> _Rows:
            ((tokens, lengths, entropy), live, leaders), states, places, uniform = own
            packing = Packing.of(live)
            picked = map_packed(pick, head, (states[places[packing.rows]], uniform[packing.rows]), packing.size)
            token, spread = (jnp.where(live, x[packing.places], 0) for x in picked)
            same = (leaders[:, None] == leaders[None]) & (token[:, None] == token[None])
            grown = tokens.at[:, step].set(token), jnp.where(live, step + 1, lengths), entropy.at[:, step].set(spread)
            return _Rows(Completions(*grown), live & ~stops[token], same.argmax(axis=1))

        uniform = jax.random.uniform(jax.random.fold_in(key, step), (count,))[starts.numbers]
        return per_lane(lane, (P(), P(), P(), _BY_LANE), _BY_LANE)(head, stops, step, (rows, states, places, uniform))

    def advance(carry: tuple[Array, _Rows, Cache]) -> tuple[Array, _Rows, Cache]:
        step, rows, cache = carry
        last_tokens = rows.completions.tokens[:, step - 1]
        packing, reaches, tokens, lengths, keys = per_lane(_pack, _BY_LANE, _BY_LANE)(rows, last_tokens, starts, ends)
        layout = StepLayout(lengths + step - 1, packing, prompts, reaches, cache, step - 1)
        (states,), kept = module.states(params, tokens, layout, last_depth, keys)
        stages = [jax.tree.map(lambda x: x.reshape(-1, *x.shape[-4:]), kept[stage]) for stage in slots]
        new = jax.tree.map(lambda *parts: jnp.concatenate(parts), *stages)
        cache = jax.tree.map(lambda old, x: lax.dynamic_update_slice_in_dim(old, x, step - 1, axis=3), cache, new)
        return step + 1, draw(step, rows, states, packing.places), cache

    leaders, states = per_lane(_begin, _BY_LANE, _BY_LANE)(
        starts.tips, [boundary.states[-1] for boundary in boundaries]
    )
    tokens = jnp.zeros((count, max_new_tokens), jnp.int32)
    rows = _Rows(Completions(tokens, tokens[:, 0], tokens.astype(jnp.float32)), starts.lengths > 0, leaders)
    visits, steps = sum(stage.size for stage in slots.values()), capacity_for(max_new_tokens, STEPS)
    cache = constrain(jnp.zeros((visits, count, arch.num_key_value_heads, steps, arch.head_dim)), None, LANES, "tensor")
    start = jnp.int32(1), draw(jnp.int32(0), rows, states, leaders), (cache, cache)
    _, rows, _ = lax.while_loop(lambda carry: carry[1].live.any() & (carry[0] < max_new_tokens), advance, start)
    return constrain(rows.completions)


def _begin(tips: list[Int[Array, " R"]], prompt_states: list[Float[Array, "_ D"]]) -> tuple[Array, Float[Array, "R D"]]:
    """A lane's first leaders, and the state of each row's last prompt token."""
    states = jnp.zeros((len(tips[0]), prompt_states[0].shape[1]))
    for tip, node_states in zip(tips, prompt_states, strict=True):
        states = jnp.where(tip[:, None] < 0, states, node_states[tip])
    return jnp.stack([tip[:, None] == tip[None] for tip in tips]).all(axis=0).argmax(axis=1), states


def _pack(rows: _Rows, tokens: Int[Array, " R"], starts: Starts, ends: list[Array]) -> tuple:
    """Put a lane's live leaders first. Every row then finds its result at its leader's place."""
    leads = rows.live & (rows.leaders == jnp.arange(len(tokens)))
    order, places, count = Packing.of(leads)
    reaches = [Reach.of(jnp.where(leads, tip, -1)[order], end) for tip, end in zip(starts.tips, ends, strict=True)]
    packing = Packing(order, places[rows.leaders], count)
    return packing, reaches, tokens[order], starts.lengths[order], latent_at(starts.keys, order)
