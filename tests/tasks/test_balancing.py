"""Every language task adds the balancing loss of a model with experts to its gradient."""

import jax
import numpy as np
import pytest

import jaxprefix as jp
from jaxprefix.language.scorer import Scorer
from jaxprefix.models.config_keys import warn_once
from jaxprefix.sampling import PrefixCache
from tests.models.balancing import dense_balancing
from tests.models.families import tiny_config
from tests.runs import TINY, config_for, grpo_config, read_lines, save_chat_model, step_of, task_of
from tests.tiny import relative_error

LONG = pytest.mark.long
WEIGHT = 20.0
DENSE_SHAPE = 4, 12
ROWS = [
    {"prompt": "tea?", "completion": "yes", "chosen": "yes", "rejected": "no", "answer": "yes"},
    {"prompt": "tee?", "completion": "no", "chosen": "no", "rejected": "yo", "answer": "no"},
]
# The last episode has no advantage, so nothing but the balancing loss needs its tokens.
EPISODES = [
    {"group": 0, "reward": reward, "turns": [{"prompt_ids": [1, 2], "output_ids": [3, 4 + reward, 9]}]}
    for reward in (0, 2, 1)
]
SAMPLING = {"num_generations": 2, "per_device_train_batch_size": 4, "max_completion_length": 4}
UNREWARDED = SAMPLING | {"reward_funcs": [lambda prompts, **_: [0] * len(prompts)]}
CASES = {
    "sft": {},
    "dpo": {},
    "policy_gradient": {"data": {"train": EPISODES}, "per_device_train_batch_size": 3},
    "grpo": UNREWARDED,
    "rloo": UNREWARDED,
    "distill": SAMPLING,
    "distill, by sampled token": SAMPLING | {"loss_type": "sampled_token"},
}


class Echo:
    def reset(self, seed):
        return "go", {}

    def step(self, text):
        return "on", 0.0, False, False, {}


@pytest.fixture(scope="module")
def expert_model(tmp_path_factory):
    config = tiny_config("gpt_oss") | {"router_aux_loss_coef": WEIGHT}
    del config["vocab_size"]
    return save_chat_model(tmp_path_factory.mktemp("expert_model"), **config)


@pytest.fixture
def actors_rows(monkeypatch):
    """A list that gets the tokens that the actor scores or samples, and which of them count."""
    seen = []
    score = Scorer.score
    generate = PrefixCache.generate

    def scoring(scorer, tokens, scored, conditioning):
        seen.append((tokens, scored))
        return score(scorer, tokens, scored, conditioning)

    def sampling(*arguments, **options):
        cache, turn = generate(*arguments, **options)
        seen.append((cache.tokens, cache.sampled))
        return cache, turn

    monkeypatch.setattr(Scorer, "score", scoring)
    monkeypatch.setattr(PrefixCache, "generate", sampling)
    return seen


def first_step(config, **keys):
    task = task_of(config | keys)
    model = task.initial_model()
    grads, report = step_of(task, model, 0)
    return model, jax.device_get(grads.params), report.metrics


def padded(rows):
    return np.pad(rows, [(0, size - filled) for size, filled in zip(DENSE_SHAPE, rows.shape, strict=True)])


@LONG
@pytest.mark.parametrize("case", CASES)
def test_a_step_adds_the_weighted_balancing_loss_of_all_its_rows(case, expert_model, actors_rows):
    task = case.partition(",")[0]
    config = config_for(task, expert_model, ROWS, **CASES[case])
    if task == "distill":
        config["teacher_model_name_or_path"] = expert_model
    _, without, plain_metrics = first_step(config, router_aux_loss_coef=0)
    model, grads, metrics = first_step(config, router_aux_loss_coef=None)

    tokens, scored = actors_rows[-1]
    assert scored.any(axis=1).all()
    wanted_loss, wanted = dense_balancing(model, padded(tokens), padded(scored))
    assert "aux_loss" not in plain_metrics
    assert metrics["loss"] == pytest.approx(plain_metrics["loss"], abs=1e-6)
    assert metrics["aux_loss"] == pytest.approx(wanted_loss, rel=1e-5)
    assert relative_error(jax.tree.map(lambda x, y: (x - y) / WEIGHT, grads, without), wanted) < 1e-4


@LONG
@pytest.mark.parametrize(
    ("task", "keys"),
    [
        ("choice", {"choices": ["yes", "no"]}),
        ("grpo", UNREWARDED | {"choices": ["yes", "no"]}),
        ("grpo", UNREWARDED | {"environment": Echo, "max_turns": 2, "max_completion_length": 8}),
    ],
    ids=["choice", "constrained grpo", "episodes"],
)
def test_candidates_and_episodes_are_balanced_in_proportion_to_the_weight(task, keys, expert_model):
    config = config_for(task, expert_model, ROWS, **keys)
    _, without, _ = first_step(config, router_aux_loss_coef=0)
    _, once, metrics = first_step(config)
    _, twice, _ = first_step(config, router_aux_loss_coef=2 * WEIGHT)
    assert metrics["aux_loss"] > 1
    added = jax.tree.map(np.subtract, once, without)
    assert np.any(added["layers"]["after"]["router"]["router_matrix"])
    assert relative_error(jax.tree.map(np.subtract, twice, once), added) < 1e-4


@LONG
def test_a_run_evens_out_the_load_and_resumes_exactly(expert_model, tmp_path):
    config = grpo_config(tmp_path, model={"source": expert_model}, num_iterations=2, max_steps=6, logging_steps=1)
    whole = jp.train(config, output_dir=tmp_path / "whole")
    jp.train(config, max_steps=3)
    assert relative_error(jp.train(config).params, whole.params) == 0
    losses = [line["aux_loss"] for line in read_lines(tmp_path / "whole/metrics.jsonl") if "aux_loss" in line]
    assert len(losses) == 6
    assert losses[-1] < losses[0]


@pytest.mark.parametrize(
    ("family", "keys", "message"),
    [
        ("llama", {"router_aux_loss_coef": 0.1}, "router_aux_loss_coef is 0.1, but the model has no experts"),
        ("llama", {"mesh": {"expert": 2}}, "mesh.expert is 2, but the model has no experts"),
        ("qwen3_moe", {"mesh": {"expert": 3}}, "mesh.expert is 3, which does not divide"),
    ],
)
def test_a_key_that_would_have_no_effect_is_refused(family, keys, message):
    with pytest.raises(jp.InputError, match=message):
        task_of(config_for("sft", None, ROWS, model=TINY | {"family": family}, **keys))


@pytest.mark.parametrize(("keys", "warns"), [({}, True), ({"router_aux_loss_coef": WEIGHT}, False)])
def test_a_heavy_weight_that_only_the_models_config_gives_is_warned_of(keys, warns, expert_model, caplog):
    warn_once.cache_clear()
    task_of(config_for("sft", expert_model, ROWS, **keys))
    assert (f"balancing loss a weight of {WEIGHT}" in caplog.text) == warns
