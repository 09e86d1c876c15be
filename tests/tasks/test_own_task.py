"""Tasks from outside the package, written with public names alone."""

import re
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxprefix as jp
from jaxprefix.training.config import load_config
from jaxprefix.training.evaluation import evaluate
from tests.marks import long
from tests.runs import chat_tokenizer, config_for, read_lines, step_of, task_of, write_rows
from tests.tiny import dense_readout, relative_error

PAGE = Path(__file__).parents[2] / "docs/own-tasks.md"
EXAMPLE = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)[0]
DEFINITION = EXAMPLE.partition("\npairs = ")[0]
PAIRS = [{"prompt": f"Is it {n}?", "chosen": " yes", "rejected": " no", "weight": n} for n in range(3)]


@pytest.fixture
def simpo(tmp_path):
    (tmp_path / "mine.py").write_text(DEFINITION)
    return f"{tmp_path / 'mine.py'}:SimPO"


class Weighted(jp.Task):
    """It reads a column, the reference, the entropy and a running mean."""

    columns = ("chosen",)
    number_columns = ("weight",)
    uses_reference = True
    first_state = {"mean": 0.0}  # noqa: RUF012

    def rows(self, example):
        return [self.encode(example, example.columns["chosen"])]

    def loss(self, replay, batch):
        gains = (replay.logprobs - batch.reference_logprobs).sum(axis=1)
        loss = ((gains - 1 - batch.state["mean"]) ** 2 * batch.numbers["weight"]).mean() - replay.entropy.sum()
        return loss, {"gain": gains.mean(), "mean": batch.state["mean"]}

    def next_state(self, state, metrics):
        return {"mean": 0.5 * state["mean"] + 0.5 * metrics["gain"]}


def dense_rows(sides):
    """The tokens and marks of PAIRS, made without the task."""
    encode = chat_tokenizer().backend.encode
    tokens = np.zeros((len(PAIRS) * len(sides), 13), int)
    scored = np.zeros(tokens.shape, bool)
    for row, (pair, side) in enumerate((pair, side) for pair in PAIRS for side in sides):
        ids = encode(pair["prompt"] + pair[side] + "<end>")
        tokens[row, : len(ids)] = ids
        scored[row, len(pair["prompt"]) : len(ids)] = True
    return tokens, scored


def test_the_documented_loss_is_short_shares_prompts_and_has_the_dense_gradient(simpo, chat_model):
    assert len(EXAMPLE.splitlines()) < 40
    task = task_of(config_for(simpo, chat_model, PAIRS, margin=1.5))
    model = task.initial_model()
    grads, report = step_of(task, model, 0)
    tokens, scored = dense_rows(["chosen", "rejected"])

    def dense(params):
        means = dense_readout(model.replace(params=params), tokens, scored)[0].sum(axis=1) / np.float32(scored.sum(1))
        return jax.nn.softplus(1.5 - 2 * (means[::2] - means[1::2])).mean()

    loss, wanted = jax.value_and_grad(dense)(model.params)
    assert relative_error(grads.params, wanted) < 1e-5
    assert report.metrics["loss"] == pytest.approx(float(loss), rel=1e-5)
    assert report.metrics["tokens_saved"] > 0.5


def test_the_loss_gets_columns_the_reference_and_the_state(chat_model):
    task = task_of(config_for(Weighted, chat_model, PAIRS))
    start = task.initial_model()
    model = start.with_params(jax.tree.map(lambda x: 1.05 * x, start.params))
    grads, _ = step_of(task, model, 0, own={"mean": 0.25})
    tokens, scored = dense_rows(["chosen"])

    def dense(params):
        logprobs, entropy = dense_readout(model.replace(params=params), tokens, scored)
        gains = (logprobs - dense_readout(start, tokens, scored)[0]).sum(axis=1)
        return ((gains - 1.25) ** 2 * jnp.arange(3.0)).mean() - entropy.sum()

    assert relative_error(grads.params, jax.grad(dense)(model.params)) < 1e-5


@pytest.mark.parametrize("kind", ["documented", long("with state, LoRA and an optimizer")])
def test_a_resume_repeats_the_straight_run(kind, simpo, chat_model, tmp_path):
    config = config_for(simpo, chat_model, PAIRS, learning_rate=1e-2, lr_scheduler_type="constant", max_steps=4)
    if kind != "documented":
        noisy = optax.chain(optax.add_noise(1e-4, 0.5, jax.random.key(0)), optax.adam(1e-2))
        config |= {"task": Weighted, "use_peft": True, "optimizer": optax.apply_if_finite(noisy, 2)}
    straight = jp.train(config, output_dir=tmp_path / "straight")
    jp.train(config, output_dir=tmp_path / "run", max_steps=2)
    resumed = jp.train(config, output_dir=tmp_path / "run")
    chex.assert_trees_all_equal(resumed.params, straight.params)
    first, second = (read_lines(tmp_path / name / "metrics.jsonl") for name in ("straight", "run"))
    assert [line.get("loss") for line in first] == [line.get("loss") for line in second]
    assert first[-1]["eval/loss"] < first[0]["eval/loss"]
    assert kind == "documented" or first[-1]["mean"] == second[-1]["mean"] != 0
    assert evaluate(str(tmp_path / "run"), config)["eval/loss"] == pytest.approx(second[-1]["eval/loss"], rel=1e-5)


def test_a_task_file_may_move_but_an_edit_must_be_allowed(simpo, chat_model, tmp_path, command):
    run = tmp_path / "run"
    jp.train(config_for(simpo, chat_model, PAIRS, output_dir=run, max_steps=1))
    file = (tmp_path / "mine.py").rename(tmp_path / "moved.py")
    rows = write_rows(tmp_path / "pairs.jsonl", PAIRS)
    arguments = "train", run / "config.yaml", f"task={file}:SimPO", f"data.train={rows}", f"data.eval={rows}"
    assert command(*arguments, "max_steps=2")[0] == 0
    file.write_text(DEFINITION.replace("losses.mean()", "losses.sum()") + "\nclass Other(SimPO): pass")
    assert "task: the contents have changed" in command(*arguments, "max_steps=3")[2]
    assert "no resume can change" in command(*arguments, f"task={file}:Other", "--allow-change")[2]
    assert command(*arguments, "max_steps=3", "--allow-change")[0] == 0
    assert [change["key"] for change in read_lines(run / "changes.jsonl")] == ["task"]


def test_a_resume_refuses_rows_that_are_drawn_anew(chat_model, tmp_path):
    answers = iter("abcdef")
    members = {"rows": lambda self, example: [self.encode(example, next(answers))]}
    config = config_for(type("Random", (Weighted,), members), chat_model, PAIRS, output_dir=tmp_path, max_steps=1)
    jp.train(config, **{"data.eval": None})
    with pytest.raises(jp.BindingError, match=r"the rows that .*Random.* makes of the examples have changed"):
        jp.train(config, max_steps=2, **{"data.eval": None})


def test_an_imported_task_is_bound_to_its_file(simpo, chat_model, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    imported, named = (load_config(config_for(name, chat_model, PAIRS)) for name in ("mine.SimPO", simpo))
    assert imported.fingerprints()["task"] == named.fingerprints()["task"] is not None


def test_rows_may_be_given_as_arrays():
    ids, scored = jp.Marked.of(np.array([1]), np.array([5, 6]))
    assert (ids.tolist(), scored.tolist()) == ([1, 5, 6], [False, True, True])


def test_distillation_can_be_written_from_outside(chat_model, teacher_model):
    teacher = jp.load_pretrained(teacher_model)

    class Distil(jp.Task):
        def gradients(self, model, examples, state, step):
            key = jax.random.fold_in(jax.random.key(self.config.seed), step)
            cache = jp.prefix_cache(model, [self.encode_prompt(example) for example in examples])
            cache, _ = cache.generate(key, model, max_new_tokens=5, stop_tokens=[self.tokenizer.eos_token_id])
            replay = cache.replay(model)
            taught = jp.score(teacher, cache.tokens, cache.sampled).logprobs
            loss, cotangent = jax.value_and_grad(jp.objectives.sampled_token_loss)(
                replay.logprobs, taught, cache.sampled
            )
            return replay.backward(model, cotangent), {"loss": loss}

    keys = {"teacher_model_name_or_path": teacher_model, "loss_type": "sampled_token", "max_completion_length": 5}
    tasks = task_of(config_for(Distil, chat_model, PAIRS)), task_of(config_for("distill", chat_model, PAIRS, **keys))
    (own, own_report), (built_in, report) = (step_of(task, task.initial_model(), 0) for task in tasks)
    assert relative_error(own.params, built_in.params) < 1e-5
    assert own_report.metrics["loss"] == pytest.approx(report.metrics["loss"], rel=1e-5)


def counts_in_a_list(self, state, metrics):
    self.seen.append(1)
    return state


def counts_on_itself(self, state, metrics):
    self.steps = 1
    return state


@pytest.mark.parametrize(
    ("members", "cause"),
    [
        ({"rows": lambda self, example: [[1, 2]]}, r"data\.train.*1.*Faulty\.rows must return a list of .* jp\.Marked"),
        ({"rows": lambda self, example: [jp.Marked([1, 2], [True])]}, "a mark for each"),
        ({"rows": lambda self, example: [jp.Marked.of([], [1, 2])]}, "first token"),
        ({"rows": lambda self, example: [jp.Marked.of([1], [2000])]}, "outside the model's vocabulary"),
        ({"number_columns": ("rejected",)}, "rejected must be a finite number"),
        ({"columns": ("answer",)}, "answer"),
        ({"loss": lambda self, replay, batch: replay.logprobs.sum()}, "the loss and a dict"),
        ({"loss": lambda self, replay, batch: (replay.logprobs, {})}, "one number for 'loss'"),
        ({"loss": lambda self, replay, batch: (0.0, {"grad_norm": 0.0})}, "logs 'grad_norm'"),
        ({"next_state": counts_on_itself}, r"Faulty\.steps has changed during the run"),
        ({"next_state": counts_in_a_list, "seen": []}, r"Faulty\.seen has changed during the run"),
        ({"next_state": lambda self, state, metrics: None}, r"keys of first_state, \['mean'\]"),
        ({"gradients": lambda self, *_: ({}, {})}, r"must return a jp\.Gradients"),
        ({"next_state": lambda self, state, metrics: {"mean": object()}}, "only numbers"),
        ({"Config": dict}, r"subclass of jp\.Task\.Config"),
    ],
)
def test_a_faulty_task_is_refused_with_the_cause(members, cause, chat_model, tmp_path):
    config = config_for(type("Faulty", (Weighted,), members), chat_model, PAIRS, output_dir=tmp_path, max_steps=1)
    with pytest.raises(jp.InputError, match=cause):
        jp.train(config, **{"data.eval": None})


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"task": "absent.py:Mine"}, "task: there is no file absent.py"),
        ({"task": "json.loads"}, r"subclass of jp\.Task"),
        ({"task": jp.Task}, "must define rows and loss"),
        ({"task": "<passed in Python: Mine>"}, "only Python can give it again"),
        ({"loss_fn": abs}, r"Subclass jp\.Task"),
    ],
)
def test_what_is_no_task_is_refused(keys, cause):
    with pytest.raises(jp.InputError, match=cause):
        jp.train("quickstart", **keys)
