"""The looped families against their makers' code, densely and through a shared prefix."""

import functools
import json
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import jaxprefix as jp
from jaxprefix.models import Conditioning, DenseLayout, Depths
from jaxprefix.objectives import TrajectoryLoss
from tests.marks import long, long_except
from tests.models.families import LOOPED
from tests.tiny import relative_error

FIXTURES = Path(__file__).parents[1] / "fixtures"
close = functools.partial(np.testing.assert_allclose, atol=1e-4, rtol=1e-4)


@functools.cache
def load(family):
    return jp.load_pretrained(FIXTURES / family), safetensors.numpy.load_file(
        FIXTURES / family / "expected.safetensors"
    )


def assert_gradient(family, grads, group):
    model, expected = load(family)
    got = jp.to_hf_tensors(model, grads)
    wanted = {name.removeprefix(group): x for name, x in expected.items() if name.startswith(group)}
    chex.assert_trees_all_close(got, wanted, atol=1e-4, rtol=1e-4)
    assert relative_error(got, wanted) < 5e-5


def picked(logits, tokens, temperature=1.0):
    log_p = jax.nn.log_softmax(logits[..., :-1, :] / temperature)
    return jnp.take_along_axis(log_p, jnp.broadcast_to(tokens[:, 1:, None], (*log_p.shape[:-1], 1)), axis=-1)[..., 0]


def shared(family, **options):
    """Score every position but the first, with the prefix run once."""
    model, expected = load(family)
    tokens = expected["input_ids"]
    scored = np.broadcast_to(np.arange(tokens.shape[1]) > 0, tokens.shape)
    replay = jp.score(model, tokens, scored, latent=expected.get("initial_latent"), **options)
    assert replay.tokens_run <= scored.sum() - (len(tokens) - 1) * expected["prefix_length"]
    return replay, scored


@pytest.mark.parametrize(
    ("family", "name", "options"),
    [
        *((family, "", {}) for family in LOOPED),
        ("ouro", "mixed_", {"readout": "mixed"}),
        long("huginn", "truncated_", {"backprop_depth": 2}),
    ],
)
def test_logits_loss_and_gradient(family, name, options):
    model, expected = load(family)
    tokens = expected["input_ids"]
    values = name.replace("truncated_", "")

    def loss(params):
        logits = model.replace(params=params).logits(tokens, latent=expected.get("initial_latent"), **options)
        return -picked(logits, tokens).mean(), logits

    (value, logits), grads = jax.jit(jax.value_and_grad(loss, has_aux=True))(model.params)
    close(logits, expected[f"{values}logits"])
    close(value, expected[f"{values}loss"])
    assert_gradient(family, grads, f"{name}grad/")

    replay, scored = shared(family, **options)
    close(replay.logprobs[:, 1:], picked(expected[f"{values}logits"], tokens))
    assert_gradient(family, replay.backward(model, -(scored / scored.sum())).params, f"{name}grad/")


@pytest.mark.parametrize("family", long_except(LOOPED, "ouro"))
def test_rltt_at_every_depth(family):
    model, expected = load(family)
    tokens = expected["input_ids"]
    latent = expected.get("initial_latent")
    start = int(expected["prefix_length"])
    rltt = {name.removeprefix("rltt/"): x for name, x in expected.items()}
    temperature = float(rltt["temperature"])
    mask = rltt["response_mask"].astype(bool)
    objective = TrajectoryLoss("progressive", float(rltt["alpha"]), beta=float(rltt["kl_coef"]))
    close(objective._depth_weights(len(rltt["depth_weights"])), rltt["depth_weights"])

    def loss(logprobs):
        return objective(logprobs, 0 * logprobs, None, rltt["ref_log_probs"], rltt["advantages"], mask)[0]

    def dense(params):
        logits = model.replace(params=params).logits(tokens, latent=latent, all_depths=True)
        return loss(picked(logits, tokens, temperature)[..., start - 1 :]), logits

    (value, logits), grads = jax.jit(jax.value_and_grad(dense, has_aux=True))(model.params)
    close(logits, expected["depth_logits"])
    close(value, rltt["loss"])
    assert_gradient(family, grads, "rltt_grad/")

    before, after = (None, None) if latent is None else (latent[0, :start], latent[:, start:])
    program = jp.prefix_program(model, tokens[0, :start], temperature=temperature, all_depths=True, latent=before)
    replay = program(model, tokens[:, start:], np.ones(mask.shape, bool), latent=after)
    close(replay.logprobs, rltt["depth_log_probs"])
    value, cotangent = jax.jit(jax.value_and_grad(loss))(replay.logprobs)
    close(value, rltt["loss"])
    assert_gradient(family, replay.backward(model, cotangent).params, "rltt_grad/")


def test_ouros_gate_and_exits():
    model, expected = load("ouro")
    tokens = expected["input_ids"]
    module = model.module
    threshold = float(expected["threshold"])
    states, _ = module.states(
        model.params, tokens, DenseLayout(tokens.shape), Depths.choose(module.arch, all_depths=True), Conditioning()
    )
    close(module.exit_logits(model.params, states), expected["gate_logits"])
    close(module.exit_distribution(model.params, states), expected["exit_pdf"])
    close(shared("ouro", all_depths=True)[0].exit_distribution[..., 1:], expected["exit_pdf"][..., :-1])
    for options, logits in [
        ({"readout": "threshold", "threshold": threshold}, expected["threshold_logits"]),
        ({"depth": 2}, expected["depth_logits"][1]),
    ]:
        close(model.logits(tokens, **options), logits)
        close(shared("ouro", **options)[0].logprobs[:, 1:], picked(logits, tokens))


@pytest.mark.parametrize("family", LOOPED)
def test_an_export_has_the_makers_tensors_and_config(family, tmp_path):
    jp.save_pretrained(load(family)[0], tmp_path)
    ours, theirs = (safetensors.numpy.load_file(f / "model.safetensors") for f in (tmp_path, FIXTURES / family))
    chex.assert_trees_all_close(ours, theirs, atol=1e-5)
    ours, theirs = (json.loads((folder / "config.json").read_text()) for folder in (tmp_path, FIXTURES / family))
    assert ours.items() >= theirs.items()
