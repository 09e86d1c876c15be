import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxprefix as jp
from jaxprefix.binding import leaf_names
from tests.tiny import tiny_model

PROMPT = np.array([1, 3, 5])
TOKENS = np.array([[2, 4], [6, 7]])
MASK = np.ones((2, 2), bool)
ONES = np.ones((2, 2), np.float32)
OPTIMIZER = optax.adamw(1e-2)


def gradient(model, cotangent=ONES):
    return jp.prefix_program(model, PROMPT)(model, TOKENS, MASK).backward(model, cotangent)


def stepped(model, cotangent=ONES):
    return jp.apply_gradients(model, gradient(model, cotangent), OPTIMIZER, OPTIMIZER.init(model.params))[0]


def edited(model, leaf):
    """The model with one element moved to the next float."""
    leaves, structure = jax.tree.flatten(model.params)
    changed = np.array(leaves[leaf])
    changed.flat[-1] = np.nextafter(changed.flat[-1], np.float32(9))
    return model.replace(params=structure.unflatten([*leaves[:leaf], jnp.asarray(changed), *leaves[leaf + 1 :]]))


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoint")
    jp.save_pretrained(tiny_model(), folder)
    return folder


@pytest.fixture(scope="module")
def changes(checkpoint):
    """For each change: the model that work is saved with, the one it then meets, and what the error must name."""
    actor = jp.load_pretrained(checkpoint)
    other = tiny_model(seed=1).params
    halved = jax.tree.map(lambda x: x.astype(jnp.bfloat16), actor.params)
    return {
        "second load": (actor, jp.load_pretrained(checkpoint), "another load"),
        "role": (actor, actor.with_role("reference"), "role 'actor'.*'reference'"),
        "restore": (actor, actor.with_params(other), "embedding from version 0 to 1"),
        "restore back": (actor, actor.with_params(other).with_params(actor.params), "version 0 to 2"),
        "reference's head": (actor, actor.replace(params=actor.params | {"head": other["head"]}), "values of head"),
        "step": (actor, stepped(actor), "version 0 to 1"),
        "fork": (stepped(actor), stepped(actor, -ONES), "a fork or an edit"),
        "edit": (actor, edited(actor, 3), leaf_names(actor.params)[3]),
        "architecture": (actor, actor.replace(module=tiny_model(rope_theta=99).module), "another architecture"),
        "dtype": (actor, actor.replace(params=halved), "bfloat16"),
    }


CHANGES = ["second load", "role", "restore", "restore back", "reference's head", "step", "fork", "edit"]
MOMENTS = {
    "replay": lambda was, now: jp.prefix_program(was, PROMPT)(now, TOKENS, MASK),
    "extend": lambda was, now: jp.prefix_program(was, PROMPT).extend(now, PROMPT),
    "child's replay": lambda was, now: jp.prefix_program(was, PROMPT).extend(was, PROMPT)(now, TOKENS, MASK),
    "backward": lambda was, now: jp.prefix_program(was, PROMPT)(was, TOKENS, MASK).backward(now, ONES),
    "score's backward": lambda was, now: jp.score(was, TOKENS, TOKENS % 3 == 1).backward(now, ONES),
    "update": lambda was, now: jp.apply_gradients(now, gradient(was), OPTIMIZER, OPTIMIZER.init(now.params)),
}


@pytest.mark.parametrize("moment", MOMENTS)
@pytest.mark.parametrize("change", [*CHANGES, "architecture", "dtype"])
def test_saved_work_refuses_a_changed_model(changes, change, moment):
    was, now, cause = changes[change]
    MOMENTS[moment](was, was)
    with pytest.raises(jp.BindingError, match=f"{cause}.*make it again"):
        MOMENTS[moment](was, now)


@pytest.mark.parametrize("change", CHANGES)
def test_gradients_of_two_states_do_not_add(changes, change):
    was, now, cause = changes[change]
    with pytest.raises(jp.BindingError, match=cause):
        gradient(was) + gradient(now)


@pytest.mark.parametrize("moment", ["replay", "backward", "update"])
def test_one_edited_element_is_named_in_any_leaf(moment):
    model = tiny_model()
    for leaf, name in enumerate(leaf_names(model.params)):
        with pytest.raises(jp.BindingError, match=f"values of {name} \\(version 0\\)\\."):
            MOMENTS[moment](model, edited(model, leaf))


def test_identity_is_checked_at_trace_time_even_with_chex_off(changes):
    was, now, _ = changes["role"]
    program = jp.prefix_program(was, PROMPT)
    chex.disable_asserts()
    try:
        with pytest.raises(jp.BindingError, match="role"):
            jax.eval_shape(lambda program, model: program(model, TOKENS, MASK), program, now)
    finally:
        chex.enable_asserts()


@jax.jit
def whole_step(program, replayed, differentiated, updated, opt_state):
    replay = program(replayed, TOKENS, MASK)
    grads = replay.backward(differentiated, ONES)
    return replay.logprobs, grads, jp.apply_gradients(updated, grads, OPTIMIZER, opt_state)


@pytest.mark.parametrize("stale", [0, 1, 2])
@pytest.mark.parametrize("change", [change for change in CHANGES if change != "role"])
def test_under_jit_stale_work_gives_nan_and_updates_nothing(changes, change, stale):
    was, now, _ = changes[change]
    program = jp.prefix_program(was, PROMPT)
    state = OPTIMIZER.init(was.params)
    assert whole_step(program, was, was, was, state)[2][2]
    models = [now if place == stale else was for place in range(3)]
    logprobs, grads, (model, new_state, applied) = whole_step(program, *models, state)
    assert jnp.isnan(logprobs).all() == (stale == 0)
    assert jnp.isnan(grads.params["head"]).all() == (stale < 2)
    assert not applied
    chex.assert_trees_all_equal((model, new_state), (models[2], state))


def test_a_failure_under_jit_is_raised_at_the_next_check_outside(changes):
    was, now, _ = changes["restore"]
    child = jax.jit(lambda program, model: program.extend(model, PROMPT))(jp.prefix_program(was, PROMPT), now)
    with pytest.raises(jp.BindingError, match=r"inside jax\.jit"):
        child(was, TOKENS, MASK)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_non_finite_gradient_never_reaches_the_weights(value):
    model = stepped(tiny_model())
    grads = gradient(model)
    state = OPTIMIZER.init(model.params)
    leaves, structure = jax.tree.flatten(grads.params)
    for leaf, x in enumerate(leaves):
        spoilt = structure.unflatten([*leaves[:leaf], x.at[(-1,) * x.ndim].set(value), *leaves[leaf + 1 :]])
        *result, applied = jp.apply_gradients(model, grads.replace(params=spoilt), OPTIMIZER, state)
        assert not applied
        chex.assert_trees_all_equal(result, [model, state])


def test_new_versions_recompile_nothing(compilations):
    model = stepped(stepped(tiny_model()).with_params(tiny_model(seed=1).params))
    before = compilations()
    model = stepped(stepped(model).with_params(tiny_model(seed=2).params))
    stepped(tiny_model(seed=3))
    assert compilations() == before
    assert set(map(int, jax.tree.leaves(model.versions))) == {6}


def test_arrays_are_donated_only_on_request_and_never_by_a_refused_update():
    model = tiny_model()
    program = jp.prefix_program(model, PROMPT)
    grads = gradient(model)
    state = OPTIMIZER.init(model.params)
    newer, _, _ = jp.apply_gradients(model, grads, OPTIMIZER, state)
    with pytest.raises(jp.BindingError):
        jp.apply_gradients(newer, grads, OPTIMIZER, state, donate=True)
    assert not any(x.is_deleted() for x in jax.tree.leaves((model, newer, grads, state)))
    donated, _, _ = jp.apply_gradients(model, grads, OPTIMIZER, state, donate=True)
    assert state[0].mu["head"].is_deleted()
    chex.assert_trees_all_equal(donated, newer)
    with pytest.raises(jp.BindingError):
        program(donated, TOKENS, MASK)


def test_a_restore_of_other_shapes_is_refused():
    with pytest.raises(jp.InputError, match="not shaped like"):
        tiny_model().with_params(tiny_model(vocab_size=5).params)
