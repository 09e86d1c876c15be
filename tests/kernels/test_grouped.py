"""Grouped products, against a product of every token with the matrices of its own experts."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxprefix.kernels.grouped import Tiles, collect, grouped_product, spread
from jaxprefix.kernels.platform import Platform
from jaxprefix.kernels.products import Arithmetic
from tests.marks import long
from tests.tiny import normal

CPU = Platform("cpu", 2**26)
GPU = Platform("gpu", 2**26, capability=9)
EXPERTS = 5


def routes_of_every_kind(random, tokens):
    """Random routes, then every token to the same two experts, then some to experts that another device holds."""
    even = random.random((tokens, EXPERTS)).argsort(axis=1)[:, :2]
    return [even, np.tile([4, 1], (tokens, 1)), 2 * even - 3]


@pytest.mark.parametrize(
    ("platform", "tokens"),
    [(CPU, 70), (GPU, 9), (GPU, 200), *(long(each, 2) for each in (CPU, GPU))],
    ids=lambda value: "cpu" if value == CPU else "gpu" if value == GPU else None,
)
def test_no_token_is_dropped_however_uneven_the_load(platform, tokens):
    random = np.random.default_rng(0)
    x = normal(random, (tokens, 3))
    weights = normal(random, (EXPERTS, 3, 4))
    cotangent = normal(random, (tokens, 4))

    @jax.jit
    def grouped(routes, x, weights, cotangent):
        tiles = Tiles.of(routes, EXPERTS, platform)

        def mixture(x, weights):
            return collect(grouped_product(spread(x, tiles), weights, tiles, Arithmetic(platform, bf16=False)), tiles)

        y, pullback = jax.vjp(mixture, x, weights)
        return y, *pullback(cotangent)

    for routes in routes_of_every_kind(random, tokens):
        is_chosen = (routes[..., None] == np.arange(EXPERTS)).sum(axis=1)
        y = np.einsum("te,tk,ekn->tn", is_chosen, x, weights)
        d_x = np.einsum("te,tn,ekn->tk", is_chosen, cotangent, weights)
        d_weights = np.einsum("te,tk,tn->ekn", is_chosen, x, cotangent)
        chex.assert_trees_all_close(grouped(routes, x, weights, cotangent), (y, d_x, d_weights), atol=1e-4)


@pytest.mark.parametrize("platform", [CPU, GPU], ids=["cpu", "gpu"])
def test_the_rows_follow_the_active_experts(platform):
    """Qwen3-30B-A3B sends a token to 8 of 128 experts, so a product with every expert would take 16 rows for a pair."""
    routes = jax.ShapeDtypeStruct((2048, 8), jnp.int32)
    tiles = jax.eval_shape(lambda routes: Tiles.of(routes, 128, platform), routes)
    assert tiles.pairs.size / routes.size < 2.5
