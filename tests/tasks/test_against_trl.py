"""Losses, metrics and gradients against TRL's trainers, on the same rows and weights."""

import jax
import numpy as np
import pytest

import jaxprefix as jp
from jaxprefix.programs import pad_rows
from jaxprefix.rollouts.sampler import RolloutSampler
from jaxprefix.tasks.rollouts import Rollout
from tests.runs import TEMPLATE, chat, chat_tokenizer, config_for, step_of, task_of
from tests.tiny import relative_error

torch = pytest.importorskip("torch")
trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")

MARKED = TEMPLATE.replace(
    "{{ m.content }}<end>",
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<end>{% endgeneration %}"
    "{% else %}{{ m.content }}<end>{% endif %}",
)


def moved(model):
    """The model some way from where it started, so that it differs from the reference."""
    random = np.random.default_rng(0)
    return model.with_params(jax.tree.map(lambda x: x + 0.02 * random.normal(size=x.shape).astype("f4"), model.params))


def load_into(trainer, model):
    trainer.model.load_state_dict({name: torch.tensor(np.asarray(x)) for name, x in jp.to_hf_tensors(model).items()})
    trainer.model.zero_grad()


def peer(kind, source, model, rows, folder, template=TEMPLATE, reward_funcs=None, **options):
    teacher = options.get("teacher_model_name_or_path")
    options = {"per_device_train_batch_size": len(rows), **options}
    arguments = getattr(trl, f"{kind}Config")(str(folder), use_cpu=True, bf16=False, report_to=[], **options)
    trainer = getattr(trl, f"{kind}Trainer")(
        source,
        args=arguments,
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=chat_tokenizer(template).backend,
        **({"reward_funcs": reward_funcs} if reward_funcs else {}),
        **({"teacher_model": teacher} if teacher else {}),
    )
    load_into(trainer, model)
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    return trainer


def assert_same_step(model, grads, metrics, trainer, loss, names):
    loss.backward()
    wanted = {name: parameter.grad.numpy() for name, parameter in trainer.model.named_parameters()}
    assert relative_error(jp.to_hf_tensors(model, grads.params), wanted) < 2e-4
    assert metrics["loss"] == pytest.approx(loss.item(), rel=2e-4, abs=1e-6)
    for name in names:
        assert metrics[name] == pytest.approx(trainer._metrics["train"][name][-1], rel=2e-4, abs=1e-5), name


@pytest.mark.parametrize(
    "rows",
    [
        [{"text": "one two"}, {"text": "one three, and a longer one"}],
        [{"prompt": "2+2=", "completion": "4"}, {"prompt": "2+20=", "completion": " twenty-two"}],
        [{"prompt": chat("hi"), "completion": chat("", "hello")[1:]}],
        [{"messages": chat("hi", "hello", "tea?", "yes")}, {"messages": chat("hi", "hello", "milk?", "no", "oh")}],
    ],
    ids=["text", "completion", "chat completion", "messages"],
)
def test_sft(rows, chat_model, tmp_path):
    task = task_of(config_for("sft", chat_model, rows))
    grads, report = step_of(task, model := task.initial_model(), 0)
    trainer = peer("SFT", chat_model, model, rows, tmp_path, MARKED, assistant_only_loss="messages" in rows[0])
    loss = trainer.compute_loss(trainer.model, next(iter(trainer.get_train_dataloader())))
    assert_same_step(model, grads, report.metrics, trainer, loss, ["mean_token_accuracy", "entropy"])


@pytest.mark.parametrize(
    ("options", "is_chat"),
    [({}, True), ({"loss_type": "ipo", "beta": 0.3}, False), ({"loss_type": "robust", "label_smoothing": 0.2}, False)],
)
def test_dpo(options, is_chat, chat_model, tmp_path):
    texts = [("tea? ", "yes please", "yes"), ("tea or milk? ", "milk", "no"), ("x", "a", "bb")]
    triples = [(chat(p), chat("", c)[1:], chat("", r)[1:]) for p, c, r in texts] if is_chat else texts
    rows = [dict(zip(("prompt", "chosen", "rejected"), triple, strict=True)) for triple in triples]
    task = task_of(config_for("dpo", chat_model, rows, **options))
    grads, report = step_of(task, model := moved(task.initial_model()), 0)
    trainer = peer("DPO", chat_model, model, rows, tmp_path, **options)
    loss = trainer.compute_loss(trainer.model, next(iter(trainer.get_train_dataloader())))
    names = [name for name in report.metrics if "/" in name] + ["mean_token_accuracy", "entropy"]
    assert_same_step(model, grads, report.metrics, trainer, loss, names)


@pytest.mark.parametrize(
    "options",
    [
        {"loss_type": "dapo", "beta": 0.1, "epsilon_high": 0.28},
        {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 0.05},
        {"loss_type": "dr_grpo", "beta": 0.2, "use_bias_correction_kl": False},
        {"loss_type": "cispo", "beta": 0.1, "epsilon_high": 1.1},
    ],
)
def test_grpo(options, chat_model, tmp_path):
    rows = [{"prompt": "tea?", "answer": "a"}, {"prompt": "tee!", "answer": "b"}]
    random = np.random.default_rng(0)
    options = options | {"num_generations": 2, "per_device_train_batch_size": 4, "max_completion_length": 5}
    options |= {"temperature": 0.8, "num_iterations": 2}
    task = task_of(config_for("grpo", chat_model, rows, reward_funcs="exact_match", **options))
    model = task.initial_model()
    completions = [[5, 6, 0], [5, 7, 8, 9, 3], [0], [4, 0]]
    advantages = [1, -1, 0.5, -2.0]
    answers, mask = pad_rows(completions, 5)
    prompts = [q.ids for q in task._questions[:2] for _ in range(2)]
    now = jp.prefix_program(model, prompts, temperature=0.8, token_budget=256)(model, answers, mask).logprobs
    old, reference = (np.asarray(now) + 0.3 * random.normal(size=(2, 4, 5))).astype(np.float32)
    rollout = Rollout([0, 1], completions, advantages, old, reference)
    grads, report = step_of(task, model, 1, rollout=rollout.as_json())
    metrics = report.metrics

    trainer = peer("GRPO", chat_model, model, rows, tmp_path, reward_funcs=lambda **_: None, **options)
    batch = {
        "prompt_ids": np.array(prompts, int),
        "prompt_mask": np.ones((4, 4), int),
        "completion_ids": answers,
        "completion_mask": mask.astype(int),
        "advantages": np.float32(advantages),
        "old_per_token_logps": old,
        "ref_per_token_logps": reference,
        "num_items_in_batch": mask.sum(),
    }
    loss = trainer.compute_loss(trainer.model, {name: torch.tensor(x) for name, x in batch.items()})
    assert metrics["cispo_clip_ratio" if options["loss_type"] == "cispo" else "clip_ratio/region_mean"] > 0
    assert_same_step(
        model, grads, metrics, trainer, loss, metrics.keys() - {"loss", "tokens_saved", "num_tokens", "epoch"}
    )


def spy_on_sampling(monkeypatch):
    """A list that gets the prompts and the completions of each rollout."""
    seen = []
    roll_out = RolloutSampler.roll_out

    def spy(sampler, key, model, prompts, group, conditioning):
        cache, completions = roll_out(sampler, key, model, prompts, group, conditioning)
        seen.append((np.repeat(prompts, group, axis=0).tolist(), [completion.ids for completion in completions]))
        return cache, completions

    monkeypatch.setattr(RolloutSampler, "roll_out", spy)
    return seen


@pytest.mark.parametrize("options", [{}, {"normalize_advantages": True, "reward_clip_range": (0.5, 4.0), "beta": 0.3}])
def test_rloo_from_the_rewards_on_for_two_iterations(options, chat_model, tmp_path, monkeypatch):
    def reward(prompts, **_):
        return [0.0, 1.0, 5.0, 2.0, None, 3.0]

    rows = [{"prompt": "tea?"}, {"prompt": "tee!"}]
    options = options | {"num_generations": 3, "per_device_train_batch_size": 6, "max_completion_length": 5}
    options |= {"temperature": 0.8, "num_iterations": 2, "epsilon": 0.05}
    seen = spy_on_sampling(monkeypatch)
    task = task_of(config_for("rloo", chat_model, rows, reward_funcs=reward, **options))
    model = moved(task.initial_model())
    grads, state, report = task.step(model, task.initial_state(), 0)

    trainer = peer("RLOO", chat_model, model, rows, tmp_path, reward_funcs=reward, **options)
    monkeypatch.setattr(trainer, "_generate", lambda prompts: (*seen[0], [""] * len(prompts)))
    batch = trainer._generate_and_score_completions([row for row in rows for _ in range(3)])
    np.testing.assert_allclose(state["rollout"]["advantages"], batch["advantages"], atol=1e-4)
    assert_same_step(model, grads, report.metrics, trainer, trainer.compute_loss(trainer.model, batch), ["kl"])

    model = moved(model)
    grads, _, report = task.step(model, state, 1)
    load_into(trainer, model)
    assert report.metrics["clip_ratio/region_mean"] > 0
    loss = trainer.compute_loss(trainer.model, batch)
    assert_same_step(model, grads, report.metrics, trainer, loss, ["clip_ratio/low_mean", "clip_ratio/high_mean"])


@pytest.mark.parametrize("beta", [1.0, 0.0, 0.3])
def test_distillation(beta, chat_model, teacher_model, tmp_path, monkeypatch):
    rows = [{"prompt": "tea?"}, {"prompt": "tee!"}]
    options = {"beta": beta, "temperature": 0.8, "max_completion_length": 5}
    options |= {"teacher_model_name_or_path": teacher_model}
    seen = spy_on_sampling(monkeypatch)
    task = task_of(config_for("distill", chat_model, rows, **options))
    model = task.initial_model()
    grads, report = step_of(task, model, 0)

    trainer = peer("Distillation", chat_model, model, rows, tmp_path, **options)
    prompts, completions = seen[0]
    answers, mask = pad_rows(completions, 5)
    batch = {"prompt_ids": prompts, "prompt_mask": np.ones((2, 4), int), "completion_ids": answers}
    batch["completion_mask"] = mask.astype(int)
    loss = trainer.compute_loss(trainer.model, {name: torch.tensor(x) for name, x in batch.items()})
    assert_same_step(model, grads, report.metrics, trainer, loss, ["entropy"])


@pytest.mark.parametrize(("kind", "keys"), [("SFT", {}), ("GRPO", {"num_generations": 2})])
def test_an_epoch_has_as_many_steps(kind, keys, chat_model, tmp_path):
    rows = [{"prompt": f"row {n}", "completion": "a"} for n in range(11)]
    keys = keys | {"per_device_train_batch_size": 8}
    rewards = {"reward_funcs": lambda **_: None} if kind == "GRPO" else {}
    task = task_of(config_for(kind.lower(), chat_model, rows, **keys, **rewards))
    trainer = peer(kind, chat_model, task.initial_model(), rows, tmp_path, **keys, **rewards)
    assert task.max_steps == 3 * len(trainer.get_train_dataloader())
