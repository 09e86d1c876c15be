"""Routing and the balancing loss. `test_parity.py` compares the families' scores and gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxprefix as jp
from jaxprefix.kernels.platform import Platform
from jaxprefix.models import place_in_bf16
from jaxprefix.models.config_keys import warn_once
from jaxprefix.programs import pad_rows
from tests.models.balancing import dense_balancing, tokens_run
from tests.models.families import WITH_EXPERTS, tiny_config
from tests.models.test_parity import COTANGENT, SCORED, TEMPERATURE, TOKENS, WIDTH, decoded
from tests.sampling.episodes import Episode
from tests.tiny import dense_gradient, normal, random_tree, relative_error, tiny_model

LONG = pytest.mark.long
FAMILIES = ["gpt_oss", pytest.param("qwen3_moe", marks=LONG)]
TOLERANCE = 1e-4


def expert_model(family="gpt_oss", **config):
    return tiny_model(**tiny_config(family) | config)


def tree_replay(model, tokens=TOKENS, scored=SCORED, **options):
    return jp.score(model, tokens, scored, **{"temperature": TEMPERATURE, "token_budget": 32} | options)


def experts_with_a_gradient(model, grads):
    of_last_layer = jp.to_hf_tensors(model, grads.params)["model.layers.1.mlp.experts.down_proj"]
    return np.flatnonzero(np.any(of_last_layer, axis=(1, 2))).tolist()


def assert_balances_as_dense_rows(model, replay, tokens, scored):
    wanted_loss, wanted_grads = dense_balancing(model, tokens, scored)
    grads = replay.backward(model, np.zeros(replay.logprobs.shape), balancing_loss=1.0)
    assert float(replay.balancing_loss(model)) == pytest.approx(wanted_loss, rel=1e-5)
    assert relative_error(grads.params, wanted_grads) < TOLERANCE


@pytest.mark.parametrize("family", FAMILIES)
def test_a_shared_token_is_balanced_once_for_each_row_and_padding_never(family):
    model = expert_model(family)
    assert_balances_as_dense_rows(model, tree_replay(model), TOKENS, SCORED)


@LONG
@pytest.mark.parametrize("options", [{"token_budget": 7}, {"token_budget": 256, "activation_checkpointing": True}])
def test_the_balancing_loss_is_that_of_dense_rows_under_any_budget(options):
    model = expert_model()
    for seed in range(4):
        tokens, scored = random_tree(np.random.default_rng(seed), width=WIDTH)
        assert_balances_as_dense_rows(model, tree_replay(model, tokens, scored, **options), tokens, scored)


@LONG
def test_the_prompts_of_nested_programs_are_balanced_once_for_each_continuation():
    model = expert_model()
    prompts = [[1, 2, 3], [1, 2, 4, 5]]
    turns = [[6], [7, 8], [6, 9], []]
    tails, mask = pad_rows([[1, 2], [1], [3, 3, 3], [], [5], [5], [2, 2], [4, 1, 1]])
    replay = jp.prefix_program(model, prompts, token_budget=4).extend(model, turns)(model, tails, mask)

    tokens = np.zeros_like(TOKENS)
    scored = np.zeros_like(SCORED)
    for row in range(len(tails)):
        before = prompts[row // 4] + turns[row // 2]
        whole = before + tails[row, mask[row]].tolist()
        tokens[row, : len(whole)] = whole
        scored[row, len(before) : len(whole)] = True
    assert_balances_as_dense_rows(model, replay, tokens, scored)


def test_a_caches_balancing_loss_is_that_of_dense_rows():
    model = expert_model()
    cache, padding = decoded(model)
    tokens = np.pad(cache.tokens, padding)
    assert_balances_as_dense_rows(model, cache.replay(model), tokens, np.pad(cache.sampled, padding))


def test_jax_grad_and_backward_both_add_the_balancing_loss_with_its_weight():
    model = expert_model()

    def loss(params):
        current = model.replace(params=params)
        replay = tree_replay(current)
        return (replay.logprobs * COTANGENT).sum() + 30 * replay.balancing_loss(current)

    of_scores = dense_gradient(model, TOKENS, SCORED, COTANGENT, temperature=TEMPERATURE)
    _, of_balancing = dense_balancing(model, TOKENS, SCORED)
    wanted = jax.tree.map(lambda x, y: np.asarray(x) + 30 * np.asarray(y), of_scores, of_balancing)
    assert relative_error(of_scores, wanted) > 0.01
    assert relative_error(jax.grad(loss)(model.params), wanted) < TOLERANCE
    assert relative_error(tree_replay(model).backward(model, COTANGENT, balancing_loss=30).params, wanted) < TOLERANCE


@pytest.mark.parametrize("family", FAMILIES)
def test_the_balancing_loss_is_the_aux_loss_of_transformers(family, tmp_path):
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    model = expert_model(family)
    jp.save_pretrained(model, tmp_path)
    peer = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager")
    mask = torch.tensor(tokens_run(SCORED))
    wanted = peer(torch.tensor(TOKENS), attention_mask=mask, output_router_logits=True).aux_loss
    assert float(tree_replay(model).balancing_loss(model)) == pytest.approx(wanted.item(), rel=1e-5)


def test_a_model_without_experts_has_no_balancing_loss():
    model = tiny_model()
    replay = jp.score(model, TOKENS, np.zeros_like(SCORED))
    with pytest.raises(jp.InputError, match="no experts"):
        replay.backward(model, COTANGENT, balancing_loss=0.1)


def test_an_adapter_says_that_it_leaves_out_the_experts(caplog):
    warn_once.cache_clear()
    jp.add_lora(jax.random.key(0), expert_model(), r=2, target_modules="all-linear")
    assert "adapts no expert and no router" in caplog.text


def test_a_microbatch_that_is_run_again_takes_its_first_routes():
    """Rounding cannot be made to change a choice at will, so the kept routes are changed in its place."""
    model = expert_model()
    replay = tree_replay(model)
    assert len(experts_with_a_gradient(model, replay.backward(model, COTANGENT))) > 2

    def rerouted(node):
        routes = np.broadcast_to(np.int16([[4], [1]]), node.routing.routes.shape)
        return node.replace(routing=node.routing._replace(routes=routes), pullback=None, boundary=None)

    program = replay._work.program
    tree = program._tree.replace(nodes=tuple(map(rerouted, program._tree.nodes)))
    replay = replay.replace(_work=replay._work.replace(program=program.replace(_tree=tree)))
    assert experts_with_a_gradient(model, replay.backward(model, COTANGENT)) == [1, 4]


@pytest.mark.parametrize("is_evicted", [False, pytest.param(True, marks=LONG)])
def test_a_caches_gradient_takes_the_samplers_routes(is_evicted):
    model = expert_model()
    cache, _ = decoded(model)
    replay = cache.replay(model)
    assert len(experts_with_a_gradient(model, replay.backward(model, 1.0 * cache.sampled))) > 2

    storage = cache._shared.storage
    storage.route_log._routes[:-1] = [4, 1]
    if is_evicted:
        storage.forget()
    assert experts_with_a_gradient(model, replay.backward(model, 1.0 * cache.sampled)) == [1, 4]


@LONG
@pytest.mark.parametrize("options", [{}, {"kv_budget": 52}, {"activation_checkpointing": True}], ids=str)
def test_routes_stay_with_their_tokens_through_turns_forks_and_evictions(options, monkeypatch):
    monkeypatch.setattr("jaxprefix.sampling.route_log._FIRST_CAPACITY", 4)
    model = expert_model("qwen3_moe")
    for seed in range(3):
        Episode(model, seed, token_budget=8, **options).play().check()


def test_a_layer_that_is_recomputed_does_not_choose_again():
    lowered = dense_gradient.lower(expert_model(), TOKENS, SCORED, COTANGENT)
    assert lowered.as_text().count("top_k(") == 1


@LONG
def test_a_bfloat16_model_routes_in_float32():
    """Each expert's logit is larger than the last one's by a part in 4,096, which bfloat16 would not tell apart."""
    model = expert_model(num_hidden_layers=1, num_experts_per_tok=1)
    params = jax.tree.map(np.array, model.params)
    router = params["layers"]["after"]["router"]
    router["router_matrix"][:] = 1 + 2**-12 * np.arange(6)[:, None]
    router["bias"][:] = 0
    rounded = jax.tree.map_with_path(
        lambda path, x: place_in_bf16(jax.tree_util.keystr(path, simple=True, separator="/"), x), params
    )
    assert rounded["layers"]["after"]["router"]["router_matrix"].dtype == jnp.float32
    assert rounded["layers"]["after"]["clamped_experts"]["down_proj"].dtype == jnp.bfloat16

    model = jp.Model.create(model.module.with_arch(bf16=True), params)
    grads = tree_replay(model).backward(model, COTANGENT).params
    has_gradient = np.any(grads["layers"]["after"]["clamped_experts"]["down_proj"][0], axis=(1, 2))
    assert np.flatnonzero(has_gradient).tolist() == [0, 5]


@LONG
@pytest.mark.parametrize("platform", [Platform.current(), Platform("gpu", 2**26, capability=7)], ids=["cpu", "gpu"])
@pytest.mark.parametrize("family", WITH_EXPERTS)
def test_in_bfloat16_a_tree_and_a_cache_are_as_close_to_float32_as_dense_rows(family, platform):
    """Every token goes to every expert, since a choice that rounding has changed would hide any other error."""
    with platform.assumed():
        model = expert_model(family, num_local_experts=3, num_experts_per_tok=3, swiglu_limit=7.0)
    rounded = model.replace(module=model.module.with_arch(bf16=True))
    cache, padding = decoded(rounded)
    tokens = np.pad(cache.tokens, padding)
    sampled = np.pad(cache.sampled, padding)
    cotangent = normal(np.random.default_rng(0), cache.tokens.shape)
    padded_cotangent = np.pad(cotangent, padding)

    exact = dense_gradient(model, tokens, sampled, padded_cotangent, temperature=TEMPERATURE)
    dense = dense_gradient(rounded, tokens, sampled, padded_cotangent, temperature=TEMPERATURE)
    of_tree = tree_replay(rounded, tokens, sampled).backward(rounded, padded_cotangent).params
    of_cache = cache.replay(rounded).backward(rounded, cotangent).params
    for grads in (of_tree, of_cache):
        assert 1e-3 < relative_error(grads, exact) < 2 * relative_error(dense, exact) < 0.2


@LONG
def test_scoring_and_sampling_work_inside_jit():
    model = expert_model("qwen3_moe")

    def gradient(model, tokens):
        return jp.score(model, tokens, SCORED).backward(model, COTANGENT).params

    def draw(model):
        return jp.generate(jax.random.key(0), model, [[1, 2, 3], [1, 4]], max_new_tokens=6, num_generations=2).tokens

    wanted = dense_gradient(model, TOKENS, SCORED, COTANGENT)
    assert relative_error(jax.jit(gradient)(model, TOKENS), wanted) < TOLERANCE
    np.testing.assert_array_equal(jax.jit(draw)(model), draw(model))
    with pytest.raises(jp.UnsupportedError, match=r"inside jax\.jit"):
        jax.jit(lambda model: tree_replay(model).balancing_loss(model))(model)
