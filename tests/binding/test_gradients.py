"""Arithmetic on gradients, and what becomes of their binding."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxprefix as jp
from tests.tiny import tiny_model

MODEL = tiny_model()
LATER = MODEL.with_params(MODEL.params)
SGD = optax.sgd(1.0)


def gradient_at(model, seed=1):
    return jp.Gradients.of(model, tiny_model(seed).params)


def applied_by(grads, model=MODEL):
    updated, _, applied = jp.apply_gradients(model, grads, SGD, SGD.init(model.params))
    assert applied
    return optax.tree.sub(model.params, updated.params)


def mapped(function):
    return lambda *gradients: jax.tree.map(function, *gradients)


# Each is written once, and serves both for gradients and for plain arrays.
OPERATORS = {
    "mean": lambda a, b: (a + b) / 2,
    "sum": lambda a, b: sum([a, b, a]),
    "difference": lambda a, b: -(a - b),
    "scaled": lambda a, b: np.float32(0.5) * a * 3 + jnp.float32(2) * b,
}
LINEAR = {
    "mean": lambda a, b: (a + b) / 2,
    "negative": lambda a, b: -1e-6 * a,
    "accumulated": lambda a, b: jnp.zeros_like(a) + 1e6 * b,
    "clipped": lambda a, b: jnp.clip(a, -0.1, 0.1),
    "bfloat16": lambda a, b: a.astype(jnp.bfloat16).astype(jnp.float32),
}
ERASING = {
    "difference": lambda a, b: a - b,
    "noise": lambda a, b: a + jax.random.normal(jax.random.key(0), a.shape),
    "shifted": lambda a, b: a + 1,
    "squared": lambda a, b: a**2,
    "float16": lambda a, b: a.astype(jnp.float16).astype(jnp.float32),
}
CASES = {
    **{name: (function, function) for name, function in OPERATORS.items()},
    **{f"mapped {name}": (mapped(function), function) for name, function in (LINEAR | ERASING).items()},
    **{f"jitted {name}": (jax.jit(mapped(function)), function) for name, function in LINEAR.items()},
    "jitted operators": (jax.jit(OPERATORS["mean"]), OPERATORS["mean"]),
    "jitted map": (jax.jit(lambda a, b: a.map(jnp.square)), ERASING["squared"]),
}


@pytest.mark.parametrize("name", CASES)
def test_arithmetic_gives_the_right_values_and_keeps_the_binding(name):
    on_gradients, on_arrays = CASES[name]
    first = gradient_at(MODEL)
    second = gradient_at(MODEL, seed=2)
    result = on_gradients(first, second)
    wanted = jax.tree.map(on_arrays, first.params, second.params)
    chex.assert_trees_all_close(applied_by(result), wanted, rtol=1e-5, atol=1e-6)
    with pytest.raises(jp.BindingError, match="from version 0 to 1"):
        applied_by(result, LATER)


@pytest.mark.parametrize(
    "combine", [lambda a, b: a + b, mapped(jnp.add), mapped(jnp.subtract), jax.jit(mapped(jnp.add))]
)
def test_gradients_of_two_states_never_combine(combine):
    for model in (MODEL, LATER):
        with pytest.raises(jp.BindingError):
            applied_by(combine(gradient_at(MODEL), gradient_at(LATER)), model)


def test_an_accumulator_takes_the_binding_of_what_is_added_to_it():
    zeros = optax.tree.zeros_like(gradient_at(MODEL))
    shifted = jax.tree.map(lambda x: x + 1, optax.tree.add(zeros, gradient_at(LATER)))
    applied_by(shifted, LATER)
    with pytest.raises(jp.BindingError):
        applied_by(shifted, MODEL)


def test_a_binding_that_a_jitted_map_erases_is_refused():
    with pytest.raises(jp.BindingError, match="overwrote its binding"):
        applied_by(jax.jit(mapped(lambda x: x + 1))(gradient_at(MODEL)))


def test_a_norm_counts_only_the_parameters():
    grads = gradient_at(MODEL) * 1e-12
    assert optax.tree.norm(grads) == optax.tree.norm(grads.params) > 0
    clipped, _ = optax.clip_by_global_norm(1.0).update(gradient_at(MODEL), ())
    assert optax.tree.norm(applied_by(clipped)) == pytest.approx(1, rel=1e-4)


def test_a_later_state_compiles_nothing_and_is_not_mistaken_for_the_first(compilations):
    halve = jax.jit(mapped(lambda x: x / 2))
    applied_by(halve(gradient_at(MODEL)))
    before = compilations()
    applied_by(halve(gradient_at(LATER)), LATER)
    assert compilations() == before


def test_a_plain_tree_is_refused_with_the_way_to_bind_it():
    grads = gradient_at(MODEL)
    for attempt in (lambda: applied_by(grads.params), lambda: grads + grads.params):
        with pytest.raises(jp.InputError, match=r"jp\.Gradients\.of"):
            attempt()
    with pytest.raises(jp.InputError, match="single number"):
        grads * np.ones(3)
    with pytest.raises(jp.InputError, match="not shaped like"):
        jp.Gradients.of(MODEL, {"embedding": grads.params["embedding"]})
