"""A prefix cache against dense replay, and what it refuses."""

import jax
import numpy as np
import optax
import pytest

import jaxprefix as jp
from jaxprefix.sampling import pullback, step
from tests.marks import long
from tests.sampling.episodes import Episode
from tests.tiny import normal, relative_error, tiny_looped, tiny_model

MODEL = tiny_model()
KEY = jax.random.key(0)


def sampled_cache(model=MODEL, **options):
    cache = jp.prefix_cache(model, [[1, 2, 3], [1, 2, 4, 5]], **options).select([0, 0, 1])
    return cache.generate(KEY, model, max_new_tokens=4)[0]


def with_lora(model):
    adapted = jp.add_lora(KEY, model, target_modules="all-linear")
    random = np.random.default_rng(0)
    return adapted.with_params(jax.tree.map(lambda x: 0.2 * normal(random, x.shape), adapted.params))


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize(
    "options",
    [{"token_budget": 8}, {"token_budget": 8, "activation_checkpointing": True}, {"token_budget": 8, "kv_budget": 52}],
    ids=["products", "stream", "tight budget"],
)
def test_forks_drops_turns_and_appends_equal_dense_replay(options, seed):
    Episode(MODEL, seed, **options).play().check()


@pytest.mark.parametrize(
    ("model", "options"),
    [
        long(tiny_model(model_type="mistral"), {}),
        long(tiny_model(model_type="qwen2", tie_word_embeddings=True), {}),
        (with_lora(tiny_model(model_type="qwen3")), {}),
        (tiny_looped("ouro", depth=2), {"all_depths": True}),
        long(tiny_looped("nanbeige"), {"backprop_depth": 1}),
        long(tiny_looped("huginn", depth=2), {"all_depths": True, "latent": jax.random.split(KEY, 3)}),
    ],
    ids=["mistral", "qwen2", "qwen3 with LoRA", "ouro", "nanbeige", "huginn"],
)
def test_every_family_equals_dense_replay(model, options):
    for seed in range(3):
        Episode(model, seed, token_budget=8, **options).play().check(**options)


def test_the_exit_distribution_and_its_gradient_are_those_of_score():
    model = tiny_looped("ouro", depth=2)
    cache = sampled_cache(model, all_depths=True, token_budget=8)
    replays = cache.replay(model), jp.score(model, cache.tokens, cache.sampled, all_depths=True)
    cotangent = normal(np.random.default_rng(0), replays[0].logprobs.shape)
    got, wanted = (
        (each.exit_distribution, each.backward(model, 0 * cotangent, exit_distribution=cotangent).params)
        for each in replays
    )
    assert relative_error(got[0], wanted[0]) < 1e-5
    assert relative_error(got[1], wanted[1]) < 1e-4
    np.testing.assert_array_equal(replays[0].accuracy, replays[1].accuracy)
    assert replays[0].tokens_run == replays[1].tokens_run


def test_long_rows_span_many_tiles_and_a_pool_that_grows(monkeypatch):
    monkeypatch.setattr("jaxprefix.sampling.sizes._FIRST_BYTES", 1)
    prompts = np.random.default_rng(0).integers(0, 23, (2, 500))
    cache = jp.prefix_cache(MODEL, prompts).select([0, 0, 1])
    assert cache._shared.storage.sizes.capacity == 1024
    cache, _ = cache.generate(KEY, MODEL, max_new_tokens=40)
    assert cache._shared.storage.sizes.capacity == 2048
    cotangent = normal(np.random.default_rng(0), cache.tokens.shape)
    replays = cache.replay(MODEL), jp.score(MODEL, cache.tokens, cache.sampled)
    np.testing.assert_allclose(*(replay.logprobs for replay in replays), atol=1e-4)
    assert relative_error(*(replay.backward(MODEL, cotangent).params for replay in replays)) < 1e-4


def test_a_prefix_is_run_once_and_the_gradient_starts_from_what_sampling_stored(monkeypatch):
    run = []
    recalled = []
    fill = step.fill
    advance = step.step
    pull = pullback.pull_piece

    def counting(function):
        def counted(*arguments):
            run.append(np.count_nonzero(arguments[3].slots >= 0))
            return function(*arguments)

        counted.precompile = function.precompile
        return counted

    monkeypatch.setattr(step, "fill", counting(fill))
    monkeypatch.setattr(step, "step", counting(advance))
    monkeypatch.setattr(pullback, "pull_piece", lambda *a: recalled.append(a[5].slots is not None) or pull(*a))
    episode = Episode(MODEL, 0, token_budget=8).play()
    distinct = {tuple(tokens[:end]) for tokens, *_ in episode.rows for end in range(1, len(tokens) + 1)}
    while_sampling = sum(run)
    assert episode.cache.replay(MODEL).tokens_run <= while_sampling <= len(distinct) + 8  # A prompt may be dropped.
    episode.check()
    assert sum(run) == while_sampling
    assert len(recalled) > 3
    assert all(recalled)


def test_a_replay_stays_valid_when_its_cache_moves_on_and_evicts_it():
    cache = sampled_cache(kv_budget=52, token_budget=8)
    replay = cache.replay(MODEL)
    cotangent = normal(np.random.default_rng(0), cache.tokens.shape)
    before = replay.backward(MODEL, cotangent).params
    cache.select([0, 0, 0]).generate(KEY, MODEL, max_new_tokens=45)
    assert relative_error(replay.backward(MODEL, cotangent).params, before) < 1e-5


def test_one_token_drawn_at_two_temperatures_is_scored_at_each():
    cache = jp.prefix_cache(MODEL, [[1, 2, 3]] * 2, temperature=2, token_budget=8)
    cache, greedy = cache.generate(KEY, MODEL, max_new_tokens=[1, 0], temperature=0)
    cache, cold = cache.generate(KEY, MODEL, max_new_tokens=[0, 1], temperature=0.05)
    assert greedy.tokens[0] == cold.tokens[1]

    def logprobs(params):
        logits = MODEL.replace(params=params).logits(np.array([[1, 2, 3]]))[0, -1]
        return sum(jax.nn.log_softmax(logits / temperature)[cold.tokens[1, 0]] for temperature in (2, 0.05))

    wanted, wanted_grads = jax.value_and_grad(logprobs)(MODEL.params)
    replay = cache.replay(MODEL)
    assert float(replay.logprobs.sum()) == pytest.approx(float(wanted), rel=1e-4)
    assert relative_error(replay.backward(MODEL, np.ones((2, 4))).params, wanted_grads) < 1e-4


def updated(model):
    cache = sampled_cache(model, token_budget=8)
    optimizer = optax.sgd(0.0)
    grads = cache.replay(model).backward(model, np.ones(cache.tokens.shape))
    return jp.apply_gradients(model, grads, optimizer, optimizer.init(model.params))[0]


STALE = {
    "an update or a restore": updated,
    "has moved": lambda model: model.with_params(model.params),
    "a fork or an edit": lambda model: model.replace(params=jax.tree.map(lambda x: x * 1.001, model.params)),
    "another load": lambda model: tiny_model(),
    "role": lambda model: model.with_role("reference"),
    "precision": lambda model: model.replace(module=model.module.with_arch(bf16=True)),
    "another architecture": with_lora,
}


@pytest.mark.parametrize("cause", STALE)
def test_every_way_of_going_stale_is_refused_and_loses_nothing(cause):
    cache = sampled_cache(token_budget=8)
    replay = cache.replay(MODEL)
    stale = STALE[cause](MODEL)
    uses = (
        lambda: cache.generate(KEY, stale, max_new_tokens=1),
        lambda: cache.append(stale, [[1], [], []]),
        lambda: cache.replay(stale),
        lambda: replay.backward(stale, np.ones(cache.tokens.shape)),
    )
    for use in uses:
        with pytest.raises(jp.BindingError, match=cause):
            use()
    copy = jax.tree.map(lambda x: x.copy(), MODEL)
    assert cache.generate(KEY, copy, max_new_tokens=1)[0].lengths.tolist() == [8, 8, 9]


def test_a_caches_gradient_is_bound_too():
    cache = sampled_cache(token_budget=8)
    grads = cache.replay(MODEL).backward(MODEL, np.ones(cache.tokens.shape))
    with pytest.raises(jp.BindingError, match="gradient is bound"):
        jp.apply_gradients(updated(MODEL), grads, optax.sgd(0.1), optax.sgd(0.1).init(MODEL.params))


USES = {
    "select": lambda cache: cache.select([0]),
    "append": lambda cache: cache.append(MODEL, [[1], [], []]),
    "generate": lambda cache: cache.generate(KEY, MODEL, max_new_tokens=1),
    "with_dropped": lambda cache: cache.with_dropped(),
}


@pytest.mark.parametrize("first", USES)
def test_a_superseded_cache_is_refused(first):
    cache = sampled_cache(token_budget=8)
    tokens = cache.tokens
    USES[first](cache)
    for use in (*USES.values(), lambda cache: cache.replay(MODEL)):
        with pytest.raises(jp.BindingError, match="superseded"):
            use(cache)
    np.testing.assert_array_equal(cache.tokens, tokens)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda cache: cache.select([3]), "has 3 rows"),
        (lambda cache: cache.select([-1]), "has 3 rows"),
        (lambda cache: cache.select([True, False, True]), "list of row numbers"),
        (lambda cache: cache.append(MODEL, [[1]]), "needs as many lists"),
        (lambda cache: cache.append(MODEL, [[], [1, 23], []]), "Row 1, position 1: the token id 23"),
        (lambda cache: cache.append(MODEL, [[], [], [1] * 45]), "Row 2 has 53 tokens.*kv_budget=52"),
        (lambda cache: cache.generate(KEY, MODEL, max_new_tokens=45), "Row 2, with 45 new tokens.*kv_budget=52"),
        (lambda cache: cache.generate(KEY, MODEL, max_new_tokens=1020), "max_position_embeddings=1024"),
        (lambda cache: cache.generate(KEY, MODEL, max_new_tokens=0), "at least 1"),
        (lambda cache: cache.generate(KEY, MODEL, max_new_tokens=[1, 2]), "one for each of 3 rows"),
        (lambda cache: cache.generate(KEY, MODEL, max_new_tokens=1, stop_tokens=[[]]), "empty sequence"),
        (lambda cache: cache.generate(KEY, MODEL, max_new_tokens=1, temperature=-1), "temperature must be"),
        (lambda cache: jax.jit(lambda key: cache.generate(key, MODEL, max_new_tokens=1))(KEY), "inside jax.jit"),
    ],
)
def test_a_mistake_is_named_and_supersedes_nothing(use, message):
    cache = sampled_cache(kv_budget=52, token_budget=8)
    with pytest.raises(jp.InputError, match=message):
        use(cache)
    assert cache.select([2]).lengths.tolist() == [8]


def test_all_rows_may_be_dropped_and_then_trained_on():
    cache = sampled_cache(token_budget=8)
    logprobs = cache.replay(MODEL).logprobs
    emptied = cache.select([])
    with pytest.raises(jp.InputError, match="no rows"):
        emptied.generate(KEY, MODEL, max_new_tokens=1)
    np.testing.assert_array_equal(emptied.append(MODEL, []).with_dropped().replay(MODEL).logprobs, logprobs)


def test_a_turn_that_is_interrupted_leaves_the_cache_usable(monkeypatch):
    episode = Episode(MODEL, 0, kv_budget=52, token_budget=8)
    episode.generate()
    with monkeypatch.context() as patch:
        patch.setattr("jaxprefix.sampling.stops.Stops.ends", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            episode.generate()
    episode.play(turns=2).check()
