"""The gradient of the scored tokens' weighted log-probabilities: shared, and dense with the same readout and remat."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, PyTree

import jaxprefix as jp
from jaxprefix.kernels.blocks import capacity_for
from jaxprefix.kernels.readout import Targets, read_out
from jaxprefix.models import Conditioning, DenseLayout, Depths


def group(vocabulary: int, prompt: int, completions: int, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Rows of random tokens that share their prompt and nothing more, and a cotangent that is 0 on the prompt."""
    random = np.random.default_rng(0)
    tokens = random.integers(0, vocabulary, (completions, prompt + length))
    # The first ids are special, and transformers gives the embedding of the one for padding no gradient.
    tokens[:, :prompt] = tokens[0, :prompt]
    tokens[:, prompt] = 10 + np.arange(completions)
    advantages = random.normal(size=(completions, 1))
    return tokens, (advantages * (np.arange(prompt + length) >= prompt)).astype(np.float32)


def shared(model: jp.Model, tokens: np.ndarray, cotangent: np.ndarray, **options: object) -> PyTree:
    """Planning and binding checks are part of this."""
    return jp.score(model, tokens, cotangent != 0, **options).backward(model, cotangent).params


def by_jax_grad(model: jp.Model, tokens: np.ndarray, cotangent: np.ndarray) -> PyTree:
    def objective(params: PyTree) -> Array:
        return (jp.score(model.replace(params=params), tokens, cotangent != 0).logprobs * cotangent).sum()

    return jax.grad(objective)(model.params)


def dense(model: jp.Model, tokens: np.ndarray, cotangent: np.ndarray) -> Callable[[], PyTree]:
    """Every row is run on its own, but for its last token, and only scored positions are read out."""
    rows, places = np.nonzero(cotangent)
    count = len(rows)
    module = model.module
    rows, places = (np.pad(x, (0, capacity_for(count, 256) - count)) for x in (rows, places))

    def objective(params: PyTree, tokens: Array, cotangent: Array) -> Array:
        inputs = tokens[:, :-1]
        conditioning = Conditioning.of(module.arch, None, inputs.shape)
        depths = Depths.choose(module.arch)
        (states,), _ = module.states(params, inputs, DenseLayout(inputs.shape), depths, conditioning)
        targets = Targets(tokens[rows, places], jnp.ones(len(rows)))
        parents = states[rows, places - 1]
        readout = read_out(parents, module.head(params), targets, jnp.array(count), module.arch.arithmetic)
        return readout.logprobs @ cotangent[rows, places]

    return functools.partial(jax.jit(jax.grad(objective)), model.params, jnp.asarray(tokens), jnp.asarray(cotangent))


def distance(got: PyTree, wanted: PyTree) -> float:
    return float(optax.tree.norm(optax.tree.sub(got, wanted)) / optax.tree.norm(wanted))


def assert_close(got: PyTree, wanted: PyTree, tolerance: float) -> None:
    error = distance(got, wanted)
    assert error < tolerance, f"the gradients differ by {error:.1e}"
