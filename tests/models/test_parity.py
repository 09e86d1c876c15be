"""Every family on the tree and in the prefix cache: against our dense pass, and against transformers if it is there."""

import jax
import numpy as np
import pytest

import jaxprefix as jp
from jaxprefix.kernels.platform import Platform
from jaxprefix.models import merge_lora
from tests.models.families import IN_FULL, PLAIN, WINDOW, tiny_config
from tests.sampling.episodes import Episode
from tests.tiny import VOCABULARY, dense_gradient, dense_readout, normal, relative_error, tiny_model

TOLERANCE = 1e-4
TEMPERATURE = 0.7
WIDTH = 20
# Each row leaves the first after this many tokens, and has this length. Three rows end at the edge of the window.
FORKS = np.array([0, 2, 2, 3, WINDOW - 1, WINDOW, WINDOW + 1, 14])
LENGTHS = np.array([WIDTH, WINDOW - 1, WINDOW, WINDOW + 1, 9, 10, 12, WIDTH])


def forked_rows():
    random = np.random.default_rng(0)
    first = random.integers(0, VOCABULARY, WIDTH)
    others = (first[None] + np.arange(len(FORKS))[:, None]) % VOCABULARY
    positions = np.arange(WIDTH)[None]
    tokens = np.where(positions < FORKS[:, None], first[None], others)
    scored = (positions > 0) & (positions < LENGTHS[:, None])
    return tokens, scored, normal(random, tokens.shape) * scored


TOKENS, SCORED, COTANGENT = forked_rows()


def tree_gradient(model):
    """The budget cuts the tree in two, so that windows and states reach into an earlier microbatch."""
    replay = jp.score(model, TOKENS, SCORED, temperature=TEMPERATURE, token_budget=32)
    return replay.logprobs, replay.backward(model, COTANGENT).params


def decoded(model):
    """Fork two prompts that are shorter and longer than the window, and sample past its edge."""
    cache = jp.prefix_cache(model, [TOKENS[0, :2], TOKENS[0, : WINDOW + 1]], temperature=TEMPERATURE)
    cache, _ = cache.select([0, 0, 1, 1]).generate(jax.random.key(0), model, max_new_tokens=WINDOW + 2)
    padding = [(0, len(TOKENS) - len(cache.tokens)), (0, WIDTH - cache.tokens.shape[1])]
    return cache, padding


def adapted(base):
    model = jp.add_lora(jax.random.key(0), base, r=2, target_modules="all-linear")
    random = np.random.default_rng(0)
    return model.with_params(jax.tree.map(lambda x: 0.2 * normal(random, x.shape), model.params))


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def exported(torch, tmp_path):
    """A function that exports a model and loads it in transformers. Only eager attention has a soft cap there."""
    transformers = pytest.importorskip("transformers")

    def load(model):
        jp.save_pretrained(model, tmp_path)
        peer, report = transformers.AutoModelForCausalLM.from_pretrained(
            tmp_path, output_loading_info=True, attn_implementation="eager"
        )
        assert not any(report.values())
        assert peer.config.architectures == [type(peer).__name__]
        return peer

    return load


def peer_logprobs(torch, peer, tokens):
    ids = torch.tensor(np.asarray(tokens), dtype=torch.long)
    log_p = (peer(ids).logits[:, :-1] / TEMPERATURE).log_softmax(-1)
    return torch.nn.functional.pad(log_p.gather(-1, ids[:, 1:, None])[..., 0], (1, 0))


@pytest.mark.parametrize("family", PLAIN)
def test_transformers_loads_an_export_and_gives_its_logits(family, torch, exported):
    model = tiny_model(**tiny_config(family))
    wanted = exported(model)(torch.tensor(TOKENS)).logits.detach().numpy()
    assert relative_error(model.logits(TOKENS), wanted) < TOLERANCE


@pytest.mark.parametrize("family", IN_FULL)
def test_a_sharded_bfloat16_folder_from_transformers_gives_its_logits(family, torch, tmp_path):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**tiny_config(family), initializer_range=0.25)
    transformers.AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(tmp_path, max_shard_size="4KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    peer = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32, attn_implementation="eager")
    wanted = peer(torch.tensor(TOKENS)).logits.detach().numpy()
    assert relative_error(jp.load_pretrained(tmp_path).logits(TOKENS), wanted) < TOLERANCE


@pytest.mark.parametrize("family", IN_FULL)
def test_a_tree_gives_the_dense_scores_and_gradient(family):
    model = tiny_model(**tiny_config(family))
    logprobs, grads = tree_gradient(model)
    assert relative_error(logprobs, dense_readout(model, TOKENS, SCORED, TEMPERATURE)[0]) < TOLERANCE
    assert relative_error(grads, dense_gradient(model, TOKENS, SCORED, COTANGENT, temperature=TEMPERATURE)) < TOLERANCE


@pytest.mark.parametrize("family", IN_FULL)
def test_a_tree_gives_the_gradient_of_transformers(family, torch, exported):
    model = tiny_model(**tiny_config(family))
    _, grads = tree_gradient(model)
    peer = exported(model)
    (peer_logprobs(torch, peer, TOKENS) * torch.tensor(COTANGENT)).sum().backward()
    # Once its gradients are its weights, transformers saves them under the names that files have.
    for parameter in peer.parameters():
        parameter.data = parameter.grad
    folder = peer.name_or_path + "/gradient"
    peer.save_pretrained(folder)
    errors = jax.tree.map(relative_error, grads, jp.load_pretrained(folder).params)
    assert max(jax.tree.leaves(errors)) < 10 * TOLERANCE, errors
    assert relative_error(grads, jp.load_pretrained(folder).params) < TOLERANCE


@pytest.mark.parametrize("family", IN_FULL)
def test_decoding_gives_the_dense_scores_and_gradient(family):
    model = tiny_model(**tiny_config(family))
    cache, padding = decoded(model)
    cotangent = normal(np.random.default_rng(0), cache.tokens.shape) * cache.sampled
    replay = cache.replay(model)
    grads = replay.backward(model, cotangent).params

    # With the shape of the tree's rows, the dense pass is compiled only once.
    tokens, sampled, cotangent = (np.pad(x, padding) for x in (cache.tokens, cache.sampled, cotangent))
    wanted_logprobs, _ = dense_readout(model, tokens, sampled, TEMPERATURE)
    assert relative_error(np.pad(replay.logprobs, padding), wanted_logprobs) < TOLERANCE
    assert relative_error(grads, dense_gradient(model, tokens, sampled, cotangent, temperature=TEMPERATURE)) < TOLERANCE


@pytest.mark.parametrize("family", IN_FULL)
def test_decoding_gives_the_scores_of_transformers(family, torch, exported):
    model = tiny_model(**tiny_config(family))
    cache, _ = decoded(model)
    wanted = peer_logprobs(torch, exported(model), cache.tokens).detach().numpy() * cache.sampled
    assert relative_error(cache.replay(model).logprobs, wanted) < TOLERANCE


@pytest.mark.parametrize("family", IN_FULL)
def test_peft_loads_an_adapter_and_gives_its_merged_logits(family, torch, exported, tmp_path):
    peft = pytest.importorskip("peft")
    base = tiny_model(**tiny_config(family))
    peer_base = exported(base)
    model = adapted(base)
    jp.save_adapter(model, tmp_path / "adapter", tmp_path)
    wanted = peft.PeftModel.from_pretrained(peer_base, tmp_path / "adapter")(torch.tensor(TOKENS)).logits
    assert relative_error(merge_lora(model).logits(TOKENS), wanted.detach().numpy()) < TOLERANCE


@pytest.mark.long
@pytest.mark.parametrize("family", PLAIN)
def test_an_adapter_gets_the_dense_gradient(family):
    model = adapted(tiny_model(**tiny_config(family)))
    _, grads = tree_gradient(model)
    assert relative_error(grads, dense_gradient(model, TOKENS, SCORED, COTANGENT, temperature=TEMPERATURE)) < TOLERANCE


@pytest.mark.long
@pytest.mark.parametrize("family", PLAIN)
def test_an_accelerators_cache_gives_the_dense_results_over_several_turns(family):
    with Platform("gpu", 2**26, capability=9).assumed():
        Episode(tiny_model(**tiny_config(family)), seed=0, token_budget=8).play().check()
