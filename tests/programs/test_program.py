import jax
import numpy as np
import pytest

import jaxprefix as jp
from tests.tiny import VOCABULARY, dense_gradient, dense_readout, normal, relative_error, tiny_model

MODEL = tiny_model()
RANDOM = np.random.default_rng(0)
PROMPT = RANDOM.integers(0, VOCABULARY, 12)
TOKENS = RANDOM.integers(0, 3, (6, 5))
MASK = np.arange(5) < np.array([0, 1, 2, 4, 5, 5])[:, None]
COTANGENT = normal(RANDOM, TOKENS.shape)


def assert_matches_dense(logprobs, grads, prompt=PROMPT, mask=MASK, temperature=1.0):
    tokens = np.hstack([np.tile(prompt, (len(TOKENS), 1)), TOKENS])
    scored, cotangent = (np.pad(x, ((0, 0), (len(prompt), 0))) for x in (mask, COTANGENT))
    wanted = dense_readout(MODEL, tokens, scored, temperature)[0][:, len(prompt) :]
    np.testing.assert_allclose(logprobs, wanted, atol=3e-5)
    assert relative_error(grads.params, dense_gradient(MODEL, tokens, scored, cotangent, 0.0, temperature)) < 2e-5


@pytest.mark.parametrize("budget", [None, 7])
@pytest.mark.parametrize("cuts", [[], [1], [5, 5, 11]])
def test_nested_programs_match_dense_replay(cuts, budget):
    first, *rest = np.split(PROMPT, cuts)
    program = jp.prefix_program(MODEL, first, temperature=0.5, token_budget=budget)
    for part in rest:
        program = program.extend(MODEL, part)
    replay = program(MODEL, TOKENS, MASK)
    assert_matches_dense(replay.logprobs, replay.backward(MODEL, COTANGENT), temperature=0.5)


def test_a_first_token_is_scored_from_the_shared_last_prompt_position():
    mask = MASK & (np.arange(5) < 1)
    replay = jp.prefix_program(MODEL, PROMPT)(MODEL, TOKENS, mask)
    assert replay.tokens_run == len(PROMPT)
    assert_matches_dense(replay.logprobs, replay.backward(MODEL, COTANGENT), mask=mask)


def test_a_program_serves_many_replays_and_their_gradients_add():
    parent = jp.prefix_program(MODEL, PROMPT)
    parent.extend(MODEL, [1, 2, 3])
    top = np.arange(6)[:, None] < 4
    a = parent(MODEL, TOKENS, MASK & top)
    b = parent(MODEL, TOKENS, MASK & ~top)
    a.backward(MODEL, -COTANGENT)
    assert_matches_dense(a.logprobs + b.logprobs, a.backward(MODEL, COTANGENT) + b.backward(MODEL, COTANGENT))


def test_a_child_holds_its_parents_arrays_and_no_weights():
    model = tiny_model(hidden_size=128, intermediate_size=2048)
    parent = jp.prefix_program(model, PROMPT, activation_checkpointing=True)
    child = parent.extend(model, PROMPT)
    large = [x for x in jax.tree.leaves(parent) if x.size > 100]
    assert large
    assert {id(x) for x in large} <= {id(x) for x in jax.tree.leaves(child)}
    assert sum(x.nbytes for x in jax.tree.leaves(child)) < sum(x.nbytes for x in jax.tree.leaves(model.params)) / 20


def test_a_program_is_a_pytree_that_a_caller_compiles_once():
    traces = []

    @jax.jit
    def step(program, model, tokens, mask):
        traces.append(1)
        replay = program(model, tokens, mask)
        return replay.logprobs, replay.backward(model, COTANGENT)

    moved_on = MODEL.with_params(MODEL.params)
    for model, prompt in ((MODEL, PROMPT), (moved_on, PROMPT[:7])):
        assert_matches_dense(*step(jp.prefix_program(model, prompt), model, TOKENS, MASK), prompt=prompt)
    assert len(traces) == 1


def test_a_program_can_be_made_under_jit():
    @jax.jit
    def step(model, prompt):
        replay = jp.prefix_program(model, prompt[:4]).extend(model, prompt[4:])(model, TOKENS, MASK)
        return replay.logprobs, replay.backward(model, COTANGENT)

    assert_matches_dense(*step(MODEL, PROMPT))


def test_bad_arguments_are_named():
    program = jp.prefix_program(MODEL, PROMPT)
    with pytest.raises(jp.InputError, match="prompt is empty"):
        jp.prefix_program(MODEL, [])
    with pytest.raises(jp.InputError, match="Row 1 of the mask has a gap"):
        program(MODEL, TOKENS, MASK[:, ::-1])
    with pytest.raises(jp.InputError, match="has 1032 tokens"):
        program.extend(MODEL, [1] * 1020)
    with pytest.raises(jp.InputError, match=r"cotangent must have the shape \(6, 5\)"):
        program(MODEL, TOKENS, MASK).backward(MODEL, COTANGENT.T)


def test_many_turns_of_extend_compile_nothing_new_and_have_the_dense_gradient(compilations):
    random = np.random.default_rng(0)
    history = random.integers(0, 23, 5).tolist()
    program = jp.prefix_program(MODEL, history)
    tokens = np.array([[1, 2], [3, 4]])
    for number in range(24):
        if number == 12:
            compiled = compilations()
        turn = random.integers(0, 23, 3).tolist()
        history += turn
        program = program.extend(MODEL, turn)
        replay = program(MODEL, tokens, tokens > 0)
    assert compilations() == compiled

    rows = np.hstack([np.tile(history, (2, 1)), tokens])
    scored = np.tile(np.arange(rows.shape[1]) >= len(history), (2, 1))
    cotangent = normal(random, rows.shape)
    grads = replay.backward(MODEL, cotangent[:, -2:]).params
    assert relative_error(grads, dense_gradient(MODEL, rows, scored, cotangent)) < 1e-4
