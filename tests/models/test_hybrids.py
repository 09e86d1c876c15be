"""Models whose layers convolve or carry a state: a branch must start from its parent, and never from its neighbour."""

import contextlib

import jax
import numpy as np
import pytest

import jaxprefix as jp
from jaxprefix.kernels.platform import Platform
from jaxprefix.programs import pad_rows
from jaxprefix.sampling.snapshots import Snapshots
from tests.models.families import HYBRID, tiny_config
from tests.sampling.episodes import Episode
from tests.tiny import VOCABULARY, dense_gradient, dense_readout, normal, relative_error, tiny_model

TOLERANCE = 1e-4
LONG = pytest.mark.long
SHAPE = 8, 160
# Each row leaves the one before it after this many tokens: within a convolution's reach of the root and of another
# fork, and before, at and after the end of a chunk of 64. The last row shares nothing, as a packed sample does.
FORKS = [0, 129, 127, 65, 64, 63, 2, 0]
LENGTHS = np.array([160, 131, 150, 70, 140, 66, 90, 9])

# Qwen3.5 has both a convolution and a state, so `make test` runs it alone.
every_hybrid = pytest.mark.parametrize(
    "family", [name if name == "qwen3_5_text" else pytest.param(name, marks=LONG) for name in HYBRID]
)
on_both_platforms = pytest.mark.parametrize("platform", ["cpu", "gpu"])


def forked_rows():
    random = np.random.default_rng(0)
    tokens = random.integers(0, VOCABULARY, SHAPE)
    for row, fork in enumerate(FORKS[1:], start=1):
        tokens[row, :fork] = tokens[row - 1, :fork]
        tokens[row, fork] = (tokens[row - 1, fork] + 1) % VOCABULARY
    positions = np.arange(SHAPE[1])[None]
    return tokens, (positions > 0) & (positions < LENGTHS[:, None]), normal(random, SHAPE)


TOKENS, SCORED, COTANGENT = forked_rows()


def hybrid(family, platform="cpu", **config):
    """A tiny model. Where it has a state, that fades slowly, so that a mistake far up a path still shows."""
    with contextlib.nullcontext() if platform == "cpu" else Platform(platform, 2**30, capability=9).assumed():
        model = tiny_model(**tiny_config(family) | config)
    slowed = jax.tree.map_with_path(lambda path, x: x - 4 if path[-1].key == "A_log" else x, model.params)
    return model.with_params(slowed)


def padded(rows):
    rows = np.asarray(rows)
    return np.pad(rows, [(0, size - length) for size, length in zip(SHAPE, rows.shape, strict=True)])


def assert_is_dense(model, replay, tokens, scored, place=padded):
    """Compare a replay with whole rows. `place` puts an array that has the replay's shape among their positions."""
    cotangent = normal(np.random.default_rng(0), replay.logprobs.shape)
    grads = replay.backward(model, cotangent).params
    tokens = padded(tokens)
    scored = padded(scored)
    assert relative_error(place(replay.logprobs), dense_readout(model, tokens, scored)[0]) < TOLERANCE
    errors = jax.tree.map(relative_error, grads, dense_gradient(model, tokens, scored, place(cotangent)))
    assert max(jax.tree.leaves(errors)) < 10 * TOLERANCE, errors


@every_hybrid
def test_changing_a_branch_changes_nothing_in_the_others(family):
    model = hybrid(family)
    logprobs = jp.score(model, TOKENS, SCORED).logprobs
    assert relative_error(logprobs, dense_readout(model, TOKENS, SCORED)[0]) < TOLERANCE
    for row in (0, 2, 4, 6):
        # The first token after the row's last fork stays, so that the tree keeps its shape and its order.
        start = max(FORKS[row], FORKS[row + 1]) + 1
        changed = TOKENS.copy()
        changed[row, start:] = (changed[row, start:] + 1) % VOCABULARY
        is_same = jp.score(model, changed, SCORED).logprobs == logprobs
        assert np.delete(np.asarray(is_same), row, axis=0).all()
        assert not is_same[row].all()


@every_hybrid
@pytest.mark.parametrize(
    ("platform", "options"),
    [
        ("cpu", {}),
        pytest.param("cpu", {"token_budget": 100}, marks=LONG),
        pytest.param("cpu", {"token_budget": 512, "activation_checkpointing": True}, marks=LONG),
        pytest.param("gpu", {"token_budget": 256}, marks=LONG),
    ],
    ids=str,
)
def test_a_parent_gets_the_sum_of_its_branches_gradients(family, platform, options):
    model = hybrid(family, platform)
    assert_is_dense(model, jp.score(model, TOKENS, SCORED, **options), TOKENS, SCORED)


@LONG
@every_hybrid
def test_jax_grad_gives_the_dense_gradient(family):
    model = hybrid(family)

    def objective(params):
        return (jp.score(model.replace(params=params), TOKENS, SCORED).logprobs * COTANGENT).sum()

    wanted = dense_gradient(model, TOKENS, SCORED, COTANGENT)
    assert relative_error(jax.grad(objective)(model.params), wanted) < TOLERANCE


@LONG
@every_hybrid
def test_forks_in_and_between_chunks_give_the_scores_of_transformers(family, tmp_path):
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    model = hybrid(family)
    jp.save_pretrained(model, tmp_path)
    ids = torch.tensor(TOKENS)
    peer = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    wanted = peer(ids).logits[:, :-1].log_softmax(-1).gather(-1, ids[:, 1:, None])[..., 0]
    (wanted * torch.tensor(COTANGENT * SCORED)[:, 1:]).sum().backward()

    replay = jp.score(model, TOKENS, SCORED)
    assert relative_error(replay.logprobs[:, 1:], wanted.detach().numpy() * SCORED[:, 1:]) < TOLERANCE
    grads = jp.to_hf_tensors(model, replay.backward(model, COTANGENT).params)
    assert relative_error(grads, {name: x.grad.numpy() for name, x in peer.named_parameters()}) < TOLERANCE


@LONG
@every_hybrid
def test_nested_programs_go_on_from_where_each_prompt_ends(family):
    """A turn of one token, or of none, leaves a convolution's taps in several earlier buffers."""
    model = hybrid(family)
    starts = np.array([[130, 131, 131], [70, 70, 140], [1, 2, 3], [66, 67, 68]])
    rows = TOKENS[[0, 2, 4, 6]]
    program = jp.prefix_program(model, [row[:stop] for row, stop in zip(rows, starts[:, 0], strict=True)])
    for turn in (0, 1):
        program = program.extend(model, [row[at[turn] : at[turn + 1]] for row, at in zip(rows, starts, strict=True)])
    continuations = TOKENS[:, -12:]
    prompts = [row[:stop] for row, stop in zip(rows, starts[:, -1], strict=True) for _ in range(2)]
    tokens, _ = pad_rows(list(map(np.append, prompts, continuations)), SHAPE[1])
    distances = np.arange(SHAPE[1])[None] - starts[:, -1].repeat(2)[:, None]
    scored = (distances >= 0) & (distances < continuations.shape[1])

    def place(values):
        placed = np.zeros(SHAPE, np.float32)
        placed[scored] = np.ravel(values)
        return placed

    assert_is_dense(model, program(model, continuations, np.ones(continuations.shape, bool)), tokens, scored, place)


def long_turns(model, **options):
    """Sample twice for longer than a snapshot serves, with forks before each turn and given tokens between them."""
    cache = jp.prefix_cache(model, [TOKENS[0, :70], TOKENS[6, :1], TOKENS[5, :66]], token_budget=128, **options)
    cache, _ = cache.select([0, 0, 1, 2]).generate(jax.random.key(0), model, max_new_tokens=[40, 33, 70, 1])
    cache = cache.select([0, 0, 1, 1, 2, 2, 3]).append(model, [[1], [], [2, 3], [2, 4, 5], TOKENS[1, :40], [], [6] * 9])
    cache, _ = cache.generate(jax.random.key(1), model, max_new_tokens=36)
    return cache


@every_hybrid
def test_a_fork_of_the_cache_goes_on_from_its_parents_state(family):
    model = hybrid(family)
    cache = long_turns(model)
    wanted, _ = dense_readout(model, padded(cache.tokens), padded(cache.sampled))
    assert relative_error(padded(cache.replay(model).logprobs), wanted) < TOLERANCE


@LONG
@every_hybrid
@on_both_platforms
@pytest.mark.parametrize("options", [{}, {"activation_checkpointing": True}, {"kv_budget": 170}], ids=str)
def test_long_turns_that_fork_and_are_evicted_are_the_dense_ones(family, platform, options):
    model = hybrid(family, platform)
    cache = long_turns(model, **options)
    assert_is_dense(model, cache.replay(model), cache.tokens, cache.sampled)


@LONG
def test_rows_wait_for_their_turn_if_memory_does_not_hold_a_state_for_each(monkeypatch):
    model = hybrid("qwen3_5_text")

    def draw():
        cache = jp.prefix_cache(model, [TOKENS[0, :70]], kv_budget=1024).select([0] * 20)
        return cache.generate(jax.random.key(0), model, max_new_tokens=40)[1].tokens

    wanted = draw()
    paths_in_a_pass = []
    trails = Snapshots.trails

    def counted(snapshots, pool, paths, rows):
        paths_in_a_pass.append(len(paths[0]))
        return trails(snapshots, pool, paths, rows)

    monkeypatch.setattr(Snapshots, "trails", counted)
    monkeypatch.setattr("jaxprefix.sampling.sizes.cache_bytes", lambda model: 0)
    np.testing.assert_array_equal(draw(), wanted)
    assert max(paths_in_a_pass) <= 16


@LONG
@every_hybrid
@pytest.mark.parametrize("options", [{}, {"kv_budget": 52}], ids=str)
def test_random_episodes_are_the_dense_ones(family, options):
    model = hybrid(family)
    for seed in range(6):
        Episode(model, seed, token_budget=8, **options).play().check()


@LONG
@every_hybrid
@on_both_platforms
def test_a_program_and_a_callers_jit_draw_what_plain_prompts_draw(family, platform):
    model = hybrid(family, platform)
    prompts = [TOKENS[0, :70], TOKENS[6, :1], TOKENS[5, :66]]

    def draw(model, prompts=prompts):
        return jp.generate(jax.random.key(0), model, prompts, max_new_tokens=40, num_generations=2)

    wanted = draw(model)
    for drawn in (draw(model, jp.prefix_program(model, prompts)), jax.jit(draw)(model)):
        np.testing.assert_array_equal(drawn.tokens, wanted.tokens)
        assert relative_error(drawn.entropy, wanted.entropy) < TOLERANCE


@LONG
@every_hybrid
def test_a_convolution_of_width_one_reads_no_ancestor(family):
    Episode(hybrid(family, conv_L_cache=1, linear_conv_kernel_dim=1), seed=0).play().check()


@LONG
@every_hybrid
def test_sampling_and_its_gradient_in_bfloat16_are_near_those_in_float32(family):
    # The tiny Qwen3.5 magnifies rounding so much that even its dense scores are off by a tenth. That stops once its
    # branches are small beside the residual stream.
    factors = {"kernel": 0.4, "embedding": 4}
    model = hybrid(family)
    model = model.with_params(jax.tree.map_with_path(lambda path, x: factors.get(path[-1].key, 1) * x, model.params))
    rounded = model.replace(module=model.module.with_arch(bf16=True))
    cache = jp.prefix_cache(rounded, [TOKENS[0, :70]]).select([0, 0, 0])
    cache, _ = cache.generate(jax.random.key(0), rounded, max_new_tokens=40)
    replay = cache.replay(rounded)
    grads = replay.backward(rounded, 1.0 * cache.sampled).params
    rows = padded(cache.tokens), padded(cache.sampled)
    assert relative_error(padded(replay.logprobs), dense_readout(model, *rows)[0]) < 0.03
    assert relative_error(grads, dense_gradient(model, *rows, np.ones(SHAPE, np.float32))) < 0.2
