import chex
import jax
import jax.numpy as jnp
import numpy as np

from jaxprefix.kernels.attention import AttentionSpec, attend_causally
from jaxprefix.kernels.platform import Platform
from jaxprefix.kernels.products import Arithmetic
from jaxprefix.kernels.tree_attention import TreeMask, attend
from tests.tiny import normal

LENGTH = 6


def with_one_more_key(q, k, v, sinks):
    logits = jnp.einsum("qhd,khd->qhk", q, k) / 2
    logits = jnp.where(jnp.tri(LENGTH, dtype=bool)[:, None], logits, -jnp.inf)
    weights = jax.nn.softmax(jnp.concatenate([logits, sinks[..., None]], axis=-1))
    return jnp.einsum("qhk,khd->qhd", weights[..., :-1], v)


def on_a_tree(q, k, v, sinks):
    spec = AttentionSpec(Arithmetic(Platform.current(), bf16=False), sinks=sinks)
    mask = TreeMask.of(jnp.arange(LENGTH), jnp.full(LENGTH, LENGTH), spec.arithmetic.platform)
    return attend(q, [(k.swapaxes(0, 1), v.swapaxes(0, 1))], [mask], (0, LENGTH), spec)


def in_a_row(q, k, v, sinks):
    spec = AttentionSpec(Arithmetic(Platform.current(), bf16=False), sinks=sinks[None])
    return attend_causally(q[None], k[None], v[None], spec)[0]


def test_a_sink_is_one_more_key_with_a_value_of_zero():
    random = np.random.default_rng(0)
    q, k, v, cotangent = normal(random, (4, LENGTH, 2, 4))
    sinks = normal(random, (LENGTH, 2))

    @jax.jit(static_argnums=0)
    def output_and_gradients(attention):
        output, pullback = jax.vjp(attention, q, k, v, sinks)
        return output, pullback(cotangent)

    wanted = output_and_gradients(with_one_more_key)
    for attention in (on_a_tree, in_a_row):
        chex.assert_trees_all_close(output_and_gradients(attention), wanted, atol=1e-5)
