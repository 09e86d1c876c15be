"""A scan's gradient through `add_pullback` is right or is refused, whatever the order of the scan's operands."""

import re
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxprefix as jp
from jaxprefix import models
from jaxprefix.models.scan import ordered_scan
from jaxprefix.programs import accumulate

PARAMS = {"w": np.float32([0.3, 0.6, 0.9]), "v": np.float32([0.2, 0.4, 0.6])}
START = np.float32(0.3)


def cell(carry, weight, activation):
    return jnp.tanh(carry * weight + 2 * activation), None


def weight_first(w, v):
    return lax.scan(lambda carry, pair: cell(carry, pair[0], pair[1]), START, (w, jnp.sin(v)))[0]


def activation_first(w, v):
    return lax.scan(lambda carry, pair: cell(carry, pair[1], pair[0]), START, (jnp.sin(v), w))[0]


def closes_over_weight_first(w, v):
    activation = jnp.sin(v)
    return lax.scan(lambda carry, _: cell(carry, w, activation), jnp.full(3, START), length=2)[0].sum()


def closes_over_activation_first(w, v):
    activation = jnp.sin(v)
    return lax.scan(lambda carry, _: (jnp.tanh(2 * activation + carry * w), None), jnp.full(3, START), length=2)[
        0
    ].sum()


def ordered(w, v):
    def step(carry, weights, memory, activations):
        return cell(carry, weights, activations)

    return ordered_scan(step, START, activations=jnp.sin(v), weights=w)[0]


def in_a_scan(function):
    return lambda w, v: lax.scan(lambda total, _: (total + function(w, v), None), START, length=2)[0]


def in_a_branch(function):
    return lambda w, v: lax.cond(w[0] > 0, function, lambda w, v: START, w, v)


RIGHT_ORDERS = {
    "weight first": weight_first,
    "closes over a weight first": closes_over_weight_first,
    "ordered_scan": ordered,
    "in a scan": in_a_scan(weight_first),
    "in a branch": in_a_branch(weight_first),
    "any order in a checkpoint": jax.checkpoint(activation_first),
}
WRONG_ORDERS = {
    "activation first": activation_first,
    "closes over an activation first": closes_over_activation_first,
    "in a jit": jax.jit(activation_first),
    "in a scan": in_a_scan(activation_first),
    "in a branch": in_a_branch(activation_first),
}


def assert_adds_the_gradient(function):
    @jax.jit
    def added_and_wanted(params):
        _, pullback = jax.vjp(lambda params, boundaries: function(params["w"], params["v"]), params, [])
        added, _ = accumulate.add_pullback(pullback, jnp.float32(1), (params, []))
        grads, _ = pullback(jnp.float32(1))
        return added, jax.tree.map(jnp.add, params, grads)

    chex.assert_trees_all_close(*added_and_wanted(PARAMS), atol=1e-6)


@pytest.mark.parametrize("name", RIGHT_ORDERS)
def test_a_scan_in_the_right_order_adds_its_gradient(name):
    assert_adds_the_gradient(RIGHT_ORDERS[name])


@pytest.mark.parametrize("name", WRONG_ORDERS)
def test_a_scan_in_the_wrong_order_is_refused_unless_jax_gets_it_right(name):
    if jax.__version_info__ >= (0, 11):
        assert_adds_the_gradient(WRONG_ORDERS[name])
        return
    with pytest.raises(jp.JaxprefixError, match=r"(?s)an activation.*wrong gradient.*test_accumulate.py:\d+"):
        assert_adds_the_gradient(WRONG_ORDERS[name])


def test_the_decoders_scan_in_one_place():
    files = [file for file in Path(models.__file__).parent.rglob("*.py") if file.parent.name != "acoustic"]
    scanning = [file.name for file in files if re.search(r"\b(lax|nn)\.(scan|map|fori_loop)\(", file.read_text())]
    assert scanning == ["scan.py"]
