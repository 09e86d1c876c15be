"""A user's optimizer and callbacks, shares of the run, epochs, and `jaxprefix evaluate`."""

import jax
import numpy as np
import optax
import pytest
import yaml

import jaxprefix as jp
from jaxprefix.checkpoints import RunFolder
from jaxprefix.training.layerwise import by_layer_if_it_matters
from tests.runs import config_for, read_lines, step_of, task_of, write_rows
from tests.tiny import relative_error, tiny_model

PAIRS = [{"prompt": f"Is it {n}?", "chosen": " yes", "rejected": " no"} for n in range(3)]


@pytest.fixture
def config(chat_model, tmp_path):
    return config_for("dpo", chat_model, PAIRS, output_dir=str(tmp_path / "run"), max_steps=4, learning_rate=1e-2)


@pytest.mark.parametrize("optimizer", [optax.sgd(1e-2), optax.sgd, "optax.sgd"], ids=["object", "function", "name"])
def test_an_optimizer_takes_the_place_of_adamw_and_its_clipping(optimizer, config, caplog):
    task = task_of(config)
    start = task.initial_model()
    grads, _ = step_of(task, start, 0)
    trained = jp.train(config, optimizer=optimizer, max_steps=1, max_grad_norm=1e-3)
    assert relative_error(optax.tree.sub(start.params, trained.params), (grads * 1e-2).params) < 1e-3
    unused = "max_grad_norm" if optimizer in (optax.sgd, "optax.sgd") else "learning_rate, max_grad_norm"
    assert f"have no effect: {unused}." in caplog.text
    with pytest.raises(jp.InputError, match=r"no resume can change(?s:.*)optimizer: was"):
        jp.train(config, max_grad_norm=1e-3, allow_change=True)


def test_an_optimizer_that_looks_at_shapes_gets_each_layer_apart():
    params = tiny_model().params
    grads = tiny_model(seed=1).params
    adam = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(optax.linear_schedule(0, 1e-3, 100)))
    masked = optax.masked(optax.lamb(1e-2), jax.tree.map(lambda x: x.ndim > 2, params))
    for unchanged in (adam, masked):
        assert by_layer_if_it_matters(unchanged) is unchanged

    def first_update(optimizer, grads, params):
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            return jax.jit(lambda: optimizer.update(grads, optimizer.init(params), params)[0])()

    grads, params = ({"layers": {"after": {"o_proj": tree["layers"]["after"]["o_proj"]}}} for tree in (grads, params))
    for optimizer in (optax.lamb(1e-2), optax.contrib.muon(1e-2)):
        updates = first_update(by_layer_if_it_matters(optimizer), grads, params)
        second_layer = jax.tree.map(lambda x: x[1], (updates, grads, params))
        assert relative_error(second_layer[0], first_update(optimizer, *second_layer[1:])) < 1e-4


def test_what_is_no_optimizer_or_callback_is_refused(config):
    with pytest.raises(jp.InputError, match="expected an optax optimizer"):
        jp.train(config, optimizer=0.1)
    with pytest.raises(jp.InputError, match=r"gets only the gradients.*value"):
        jp.train(config, optimizer=optax.contrib.reduce_on_plateau())
    with pytest.raises(jp.InputError, match="callbacks must be a list"):
        jp.train(config, callbacks=print)


def test_callbacks_see_each_line_and_only_true_stops_the_run(config, tmp_path):
    seen = []
    callbacks = [lambda step, _: np.bool_(step == 3), lambda _, metrics: seen.append(metrics) or 7]
    jp.train(config, eval_steps=0.5, save_steps=0.25, callbacks=callbacks)
    lines = read_lines(tmp_path / "run/metrics.jsonl")
    assert seen == [{name: x for name, x in line.items() if name != "compilations"} for line in lines[1:]]
    assert ["eval/loss" in metrics for metrics in seen] == [False, True, False]
    assert RunFolder(tmp_path / "run").steps() == [1, 2, 3]


def test_a_callback_that_raises_loses_no_step(config, tmp_path):
    with pytest.raises(ZeroDivisionError):
        jp.train(config, callbacks=[lambda step, _: 1 / (2 - step)])
    assert RunFolder(tmp_path / "run").steps() == [2]


def test_each_epoch_has_every_row_once_and_a_resume_keeps_its_way_of_batching(config, tmp_path):
    config |= {"max_steps": -1, "num_train_epochs": 2, "per_device_train_batch_size": 2, "shuffle_dataset": True}
    task = task_of(config)
    batches = [task._batches.of_step(step) for step in range(task.max_steps)]
    assert [len(batch) for batch in batches] == [2, 1, 2, 1]
    assert sorted(batches[0] + batches[1]) == sorted(batches[2] + batches[3]) == [0, 1, 2]
    assert [len(task_of(config | {"max_steps": 2})._batches.of_step(step)) for step in range(2)] == [2, 2]

    jp.train(config, num_train_epochs=1)
    jp.train(config, max_steps=4)
    assert [line["epoch"] for line in read_lines(tmp_path / "run/metrics.jsonl")[1:]] == [0.5, 1, 1.5, 2]


@pytest.mark.parametrize("keys", [{}, {"use_peft": True, "lora_target_modules": r".*\.q_proj"}], ids=["full", "LoRA"])
def test_evaluate_gives_a_runs_own_figures_against_its_own_reference(keys, config, tmp_path, command):
    rows = write_rows(tmp_path / "pairs.jsonl", PAIRS)
    file = tmp_path / "config.yaml"
    file.write_text(yaml.safe_dump(config | keys | {"data": {"train": rows, "eval": rows}}))
    model = jp.train(file)
    assert not keys or len(jax.tree.leaves(model.params)) == 2
    first, *_, last = read_lines(tmp_path / "run/metrics.jsonl")
    assert last["eval/loss"] < 0.9 * first["eval/loss"]
    jp.save_pretrained(model, tmp_path / "export", tokenizer_from=tmp_path / "run")
    for source, line in ((config["model"]["source"], first), (tmp_path / "run", last), (tmp_path / "export", last)):
        status, (metrics,), _ = command("evaluate", source, file)
        assert status == 0
        for name in ("eval/loss", "eval/rewards/margins"):
            assert metrics[name] == pytest.approx(line[name], rel=1e-3, abs=1e-5)
    assert "Set data.eval" in command("evaluate", tmp_path / "run", file, "data.eval=null")[2]
