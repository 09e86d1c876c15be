"""The convolution's taps and the delta rule on packed trees, against a walk that keeps a state for every token."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxprefix.kernels import tree_delta_rule
from jaxprefix.kernels.ancestors import parents_of, tree_taps
from jaxprefix.kernels.delta_rule import CHUNK, DeltaInputs, recur_causally
from jaxprefix.kernels.platform import Platform
from tests.marks import long
from tests.tiny import normal, relative_error

SIZE = 4 * CHUNK  # Slots in each buffer.
BUFFERS = 3


def random_forest(random, tokens):
    """The parents of tokens in depth-first order. Forks are rare or frequent, and near a tip or far above it."""
    fork_rate = random.choice([0.02, 0.1, 0.5])
    reach = random.choice([2, 8, 200])
    path = []
    parents = []
    for token in range(tokens):
        if random.random() < fork_rate:
            del path[max(len(path) - random.integers(1, reach + 1), 0) :]
        parents.append(path[-1] if path else -1)
        path.append(token)
    return np.array(parents)


def ends_of(parents):
    ends = np.arange(len(parents)) + 1
    for token in np.flatnonzero(parents >= 0)[::-1]:
        ends[parents[token]] = max(ends[parents[token]], ends[token])
    return np.pad(ends, (0, SIZE - len(ends)))


def random_buffers(seed):
    """Buffers whose roots hang from any tokens of the earlier ones.

    Returns:
        Each buffer's ends; each token's anchor in each buffer; and each token's parent among all buffers' slots.
    """
    random = np.random.default_rng(seed)
    ends = []
    anchors = np.full((BUFFERS * SIZE + 1, BUFFERS), -1)
    all_parents = np.full(BUFFERS * SIZE, -1)
    earlier = [-1]
    for buffer in range(BUFFERS):
        parents = random_forest(random, SIZE - random.choice([0, 5, CHUNK + 1]))
        ends.append(ends_of(parents))
        start = buffer * SIZE
        for slot, parent in enumerate(parents):
            all_parents[start + slot] = random.choice(earlier) if parent < 0 else start + parent
            anchors[start + slot] = anchors[all_parents[start + slot]]
            anchors[start + slot, buffer] = slot
        earlier.extend(range(start, start + len(parents)))
    return np.array(ends), anchors[:-1].reshape(BUFFERS, SIZE, BUFFERS).mT, all_parents


def random_inputs(random, *tokens):
    """Two value heads share each key head. Some heads forget at once, and some remember a whole buffer."""
    keys = normal(random, (*tokens, 2, 6))
    return DeltaInputs(
        queries=normal(random, (*tokens, 2, 6)),
        keys=keys / np.linalg.norm(keys, axis=-1, keepdims=True),
        values=normal(random, (*tokens, 4, 5)),
        rates=np.float32(random.random((*tokens, 4)) * [1, 0.3, 0.05, 0.02]),
        log_decays=np.float32(random.random((*tokens, 4)) * [-20, -0.3, -0.01, -0.001]),
    )


def token_by_token(inputs, parents):
    def advance(states, step):
        slot, parent, (query, key, value, rate, log_decay) = step
        key = key.repeat(2, axis=0)
        state = states[parent] * jnp.exp(log_decay)[:, None, None]
        correction = rate[:, None] * (value - jnp.einsum("hkv,hk->hv", state, key))
        state += jnp.einsum("hk,hv->hkv", key, correction)
        return states.at[slot].set(state), jnp.einsum("hkv,hk->hv", state, query.repeat(2, axis=0))

    # The last state stays zero, for the parent -1.
    states = jnp.zeros((len(parents) + 1, 4, 6, 5))
    return jax.lax.scan(advance, states, (jnp.arange(len(parents)), parents, inputs))[1]


def buffer_by_buffer(inputs, ends, anchors, platform):
    forests = list(map(tree_delta_rule.Forest.of, ends))
    sources = []
    outputs = []
    for buffer, forest in enumerate(forests):
        own = DeltaInputs(*(x[buffer * SIZE : (buffer + 1) * SIZE] for x in inputs))
        inherited = tree_delta_rule.read_sources(own, sources, forests[:buffer], anchors[buffer, :buffer], platform)
        output, writes = tree_delta_rule.recur(own, forest, inherited, platform)
        sources.append(writes)
        outputs.append(output)
    return jnp.concatenate(outputs)


@jax.jit(static_argnames=["function", "static"])
def with_gradient(function, inputs, is_token, cotangent, *arguments, static=()):
    def masked(inputs):
        return jnp.where(is_token[:, None, None], function(inputs, *arguments, *static), 0)

    outputs, pullback = jax.vjp(masked, inputs)
    return [outputs, *pullback(cotangent)[0]]


@pytest.mark.parametrize("seed", range(20))
def test_taps_are_the_nearest_ancestors_in_any_buffer(seed):
    ends, anchors, parents = random_buffers(seed)
    numbers = np.arange(1.0, BUFFERS * SIZE + 1, dtype=np.float32).reshape(BUFFERS, SIZE, 1)
    taps = jax.jit(tree_taps, static_argnums=3)(list(numbers), list(anchors[-1]), list(map(parents_of, ends)), 3)
    above = (BUFFERS - 1) * SIZE + np.flatnonzero(ends[-1])
    for tap in taps:
        above = np.where(above < 0, -1, parents[above])
        np.testing.assert_array_equal(tap[: len(above), 0], above + 1)


@pytest.mark.long
@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@pytest.mark.parametrize("seed", range(20))
def test_the_rule_and_its_gradient_on_any_tree_are_those_of_a_walk(seed, platform):
    ends, anchors, parents = random_buffers(seed)
    random = np.random.default_rng(seed)
    common = random_inputs(random, len(parents)), ends.ravel() > 0, normal(random, (len(parents), 4, 5))
    got = with_gradient(buffer_by_buffer, *common, ends, anchors, static=(Platform(platform, 2**30),))
    wanted = with_gradient(token_by_token, *common, parents)
    assert max(map(relative_error, got, wanted)) < 1e-4


@pytest.mark.parametrize("length", [2 * CHUNK + 1, long(5)])
def test_the_rule_on_dense_rows_is_that_of_a_walk(length):
    inputs = random_inputs(np.random.default_rng(0), 2, length)
    wanted = jax.jit(jax.vmap(token_by_token, (0, None)))(inputs, np.arange(length) - 1)
    assert relative_error(jax.jit(recur_causally)(inputs), wanted) < 1e-5
