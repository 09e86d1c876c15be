import shutil

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxprefix as jp
from jaxprefix.language import teacher as comparing
from jaxprefix.objectives import divergence, sampled_token_loss
from jaxprefix.rollouts.sampler import RolloutSampler
from jaxprefix.sampling.states import states_after
from tests.marks import long
from tests.runs import chat_tokenizer, config_for, read_lines, save_chat_model, step_of, task_of
from tests.tiny import dense_readout, relative_error, tiny_model

ROWS = [{"prompt": "A common start, long enough to be kept: " + text} for text in ("tea?", "milk, please?")]


@pytest.fixture
def config(chat_model, teacher_model, tmp_path):
    keys = {"num_generations": 2, "per_device_train_batch_size": 4, "max_completion_length": 5, "temperature": 0.8}
    return config_for("distill", chat_model, ROWS, output_dir=tmp_path / "run", **keys) | {
        "teacher_model_name_or_path": teacher_model
    }


@pytest.mark.parametrize(
    "keys",
    [
        {"beta": 0.4},
        {"loss_type": "sampled_token"},
        *map(long, [{"kv_budget": 60}, {"use_peft": True}, {"is_tied": True}]),
    ],
    ids=lambda keys: next(iter(keys)),
)
def test_the_loss_and_its_gradient_are_the_dense_ones(keys, config, teacher_model, tmp_path, monkeypatch):
    if keys.get("is_tied"):
        keys = {"model": {"source": save_chat_model(tmp_path / "tied", tie_word_embeddings=True)}}
    caches = []
    roll_out = RolloutSampler.roll_out
    monkeypatch.setattr(RolloutSampler, "roll_out", lambda *a: caches.append(roll_out(*a)) or caches[-1])
    monkeypatch.setitem(comparing._ROWS, True, 8)
    task = task_of(config | keys)
    model = task.initial_model()
    grads, report = step_of(task, model, 0)

    tokens, sampled = (np.pad(x, [(0, 0), (0, 64 - x.shape[1])]) for x in (caches[0][0].tokens, caches[0][0].sampled))
    teacher = jp.load_pretrained(teacher_model)

    @jax.jit
    @jax.value_and_grad
    def dense(params):
        student = model.replace(params=params)
        if keys.get("loss_type") == "sampled_token":
            return sampled_token_loss(*(dense_readout(m, tokens, sampled, 0.8)[0] for m in (student, teacher)), sampled)
        each = divergence(student.logits(tokens) / 0.8, teacher.logits(tokens) / 0.8, keys.get("beta", 1.0))
        return jnp.where(sampled[:, 1:], each[:, :-1], 0).sum() / int(sampled.sum())

    loss, wanted = dense(model.params)
    assert report.metrics["loss"] == pytest.approx(float(loss), rel=1e-4)
    assert relative_error(grads.params, wanted) < 1e-4
    assert report.metrics["tokens_saved"] > 0.5


def test_the_sampled_token_loss_is_the_reverse_kl_in_expectation():
    logits, teacher_logits = jax.random.normal(jax.random.key(0), (2, 5))

    def at_token(logits, token):
        student, teacher = (jax.nn.log_softmax(x)[token] for x in (logits, teacher_logits))
        return sampled_token_loss(student, teacher, jnp.array(True))

    each = jax.vmap(jax.value_and_grad(at_token), (None, 0))(logits, jnp.arange(5))
    expected = jax.tree.map(lambda x: jax.nn.softmax(logits) @ x, each)
    chex.assert_trees_all_close(expected, jax.value_and_grad(divergence)(logits, teacher_logits), atol=1e-6)


def test_the_states_after_rows_give_their_logits():
    model = tiny_model()
    rows = [[1, 9, 4], [1, 9], [1, 9, 4], [5, 9, 4]]
    logits = model.logits(np.array([[*row, 0][:3] for row in rows]))
    wanted = [logits[number, len(row) - 1] for number, row in enumerate(rows)]
    np.testing.assert_allclose(states_after(model, rows) @ np.asarray(model.params["head"]).T, wanted, atol=1e-5)


def test_a_run_learns_resumes_exactly_and_is_bound_to_its_teacher(config, teacher_model, tmp_path):
    config |= {"max_steps": 30, "learning_rate": 2e-2, "lr_scheduler_type": "constant"}
    straight = jp.train(config, output_dir=tmp_path / "straight")
    lines = read_lines(tmp_path / "straight/metrics.jsonl")
    assert lines[-1]["eval/loss"] < 0.6 * lines[0]["eval/loss"]

    jp.train(config, max_steps=28)
    moved = shutil.copytree(teacher_model, tmp_path / "moved")
    chex.assert_trees_all_equal(jp.train(config, teacher_model_name_or_path=moved).params, straight.params)
    other = save_chat_model(tmp_path / "other", seed=2, hidden_size=24)
    with pytest.raises(jp.BindingError, match="teacher_model_name_or_path: the teacher's weights have changed"):
        jp.train(config, teacher_model_name_or_path=other, max_steps=31)


def test_a_teacher_with_another_vocabulary_is_refused(config, teacher_model, tmp_path):
    jp.save_pretrained(tiny_model(), tmp_path / "small")
    with pytest.raises(jp.InputError, match="has 23 entries"):
        task_of(config | {"teacher_model_name_or_path": tmp_path / "small"})
    renamed = shutil.copytree(teacher_model, tmp_path / "renamed")
    chat_tokenizer().of_characters(["abc"]).save(renamed)
    with pytest.raises(jp.InputError, match="gives other ids"):
        task_of(config | {"teacher_model_name_or_path": renamed})
