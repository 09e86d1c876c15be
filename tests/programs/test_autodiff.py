"""`jax.grad` through a replay."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxprefix as jp
from jaxprefix.programs import passes
from tests.tiny import dense_gradient, distinct_prefixes, normal, random_tree, relative_error, tiny_looped, tiny_model

MODEL = tiny_model()
TOKENS, SCORED = random_tree(np.random.default_rng(0))
COTANGENT, OF_ENTROPY = normal(np.random.default_rng(1), (2, *TOKENS.shape))

TRANSFORMS = {
    "grad": lambda loss: jax.grad(loss, has_aux=True),
    "jit of grad": lambda loss: jax.jit(jax.grad(loss, has_aux=True)),
    "grad of jit": lambda loss: jax.grad(jax.jit(loss), has_aux=True),
}


def total(params, model=MODEL, **options):
    return jp.score(model.replace(params=params), TOKENS, SCORED, **options).logprobs.sum()


@pytest.mark.parametrize(("transform", "token_budget"), [*((name, None) for name in TRANSFORMS), ("grad", 32)])
def test_grad_is_the_dense_gradient_and_runs_each_prefix_once(transform, token_budget):
    def loss(params):
        replay = jp.score(MODEL.replace(params=params), TOKENS, SCORED, token_budget=token_budget)
        return (replay.logprobs * COTANGENT + replay.entropy * OF_ENTROPY).sum(), replay.tokens_run

    grads, tokens_run = TRANSFORMS[transform](loss)(MODEL.params)
    assert relative_error(grads, dense_gradient(MODEL, TOKENS, SCORED, COTANGENT, OF_ENTROPY)) < 1e-5
    assert tokens_run == distinct_prefixes(TOKENS, SCORED)


def test_grad_runs_the_very_passes_of_backward(monkeypatch):
    calls = []
    for name in ("forward", "backward"):
        run = getattr(passes, name)
        monkeypatch.setattr(passes, name, lambda *arguments, run=run: calls.append(run.name) or run(*arguments))
    wanted = jp.score(MODEL, TOKENS, SCORED, token_budget=32).backward(MODEL, np.ones(TOKENS.shape)).params
    explicit = calls.copy()
    calls.clear()
    assert relative_error(jax.grad(total)(MODEL.params, token_budget=32), wanted) == 0
    assert calls == explicit


@pytest.mark.parametrize("where", ["inside", "outside", "argument of jit"])
def test_grad_passes_through_a_programs_prompt(where):
    rows = np.array([[1, 9, 4, 5, 7, 2], [1, 9, 4, 5, 8, 2]])
    scored = np.broadcast_to(np.arange(6) >= 4, rows.shape)

    def program_of(model):
        return jp.prefix_program(model, [1, 9]).extend(model, [4, 5])

    def loss(params, program):
        model = MODEL.replace(params=params)
        return (program or program_of(model))(model, rows[:, 4:], scored[:, 4:]).logprobs.sum()

    gradient = jax.jit(jax.grad(loss)) if where == "argument of jit" else jax.grad(loss)
    grads = gradient(MODEL.params, None if where == "inside" else program_of(MODEL))
    assert relative_error(grads, dense_gradient(MODEL, rows, scored, 1.0)) < 1e-5


def test_grad_passes_through_a_cache_and_an_adapter():
    model = jp.add_lora(jax.random.key(0), MODEL)
    cache, _ = jp.prefix_cache(model, [[1, 9, 4]]).select([0, 0]).generate(jax.random.key(0), model, max_new_tokens=3)
    grads = jax.grad(lambda params: cache.replay(model.replace(params=params)).logprobs.sum())(model.params)
    assert relative_error(grads, dense_gradient(model, cache.tokens, cache.sampled, 1.0)) < 1e-5


def test_a_stale_program_raises_under_grad_and_gives_nan_under_jit():
    program = jp.prefix_program(MODEL, [1, 9])
    moved = jax.tree.map(lambda x: x + 1e-3, MODEL.params)

    def loss(params):
        return program(MODEL.replace(params=params), np.array([[7, 2]]), np.ones((1, 2), bool)).logprobs.sum()

    with pytest.raises(jp.BindingError, match="changed the values"):
        jax.grad(loss)(moved)
    assert all(np.isnan(x).all() for x in jax.tree.leaves(jax.jit(jax.grad(loss))(moved)))


def test_a_derivative_that_is_not_implemented_raises_and_is_never_zero():
    def through_backward(params):
        model = MODEL.replace(params=params)
        return jp.score(model, TOKENS, SCORED).backward(model, COTANGENT).params["embedding"].sum()

    adapted = jp.add_lora(jax.random.key(0), MODEL)
    huginn = tiny_looped("huginn")
    attempts = [
        ("first derivative", lambda params: jax.grad(total)(params)["embedding"].sum(), MODEL.params),
        ("first derivative", through_backward, MODEL.params),
        ("temperature", lambda temperature: total(MODEL.params, temperature=temperature), 1.0),
        ("frozen", lambda frozen: total(adapted.params, adapted.replace(frozen=frozen)), adapted.frozen),
        ("latent", lambda latent: total(huginn.params, huginn, latent=latent), jnp.zeros((*TOKENS.shape, 16))),
    ]
    for cause, function, argument in attempts:
        with pytest.raises(jp.UnsupportedError, match=cause):
            jax.grad(function)(argument)
