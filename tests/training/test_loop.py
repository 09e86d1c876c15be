import chex
import jax
import numpy as np
import pytest

import jaxprefix as jp
from jaxprefix.tasks import TASKS
from tests.runs import grpo_config, read_lines

UNREPEATABLE = ("step_time", "compilations")


def training_metrics(run):
    lines = read_lines(run / "metrics.jsonl")
    return [{k: v for k, v in line.items() if k not in UNREPEATABLE and not k.startswith("eval/")} for line in lines]


@pytest.mark.usefixtures("compilations")
def test_quickstart_learns_from_rewards_alone(tmp_path):
    jp.train("quickstart", output_dir=tmp_path, max_steps=80, save_steps=30)
    lines = read_lines(tmp_path / "metrics.jsonl")
    assert [line["step"] for line in lines] == list(range(81))
    assert lines[0]["eval/accuracy"] < 0.3
    assert lines[-1]["eval/accuracy"] >= 0.8
    assert lines[-1]["compilations"] == lines[10]["compilations"]
    predictions = read_lines(tmp_path / "predictions.jsonl")
    right = [row["completion"].strip() == max("0123456789", key=row["prompt"].count) for row in predictions]
    assert np.mean(right) == lines[-1]["eval/accuracy"]
    assert any((tmp_path / "tensorboard").iterdir())


def test_a_resume_between_two_iterations_repeats_the_straight_run(tmp_path):
    config = grpo_config(tmp_path, num_iterations=2, beta=0.1, max_steps=12)
    straight = jp.train(config, output_dir=str(tmp_path / "straight"))
    jp.train(config, max_steps=7)
    resumed = jp.train(config)
    chex.assert_trees_all_equal((resumed.params, resumed.versions), (straight.params, straight.versions))
    assert training_metrics(tmp_path / "run") == training_metrics(tmp_path / "straight")


def test_a_save_that_did_not_finish_is_done_again(tmp_path, caplog):
    config = grpo_config(tmp_path, max_steps=4, save_steps=2)
    run = tmp_path / "run"
    straight = jp.train(config)
    logged = training_metrics(run)
    (run / "checkpoints/4").rename(run / "checkpoints/4.orbax-checkpoint-tmp")
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "lo')
    with caplog.at_level("INFO", "jaxprefix"):
        jp.train(config)
    assert "from step 2" in caplog.text
    assert training_metrics(run) == logged
    chex.assert_trees_all_equal(jp.load_pretrained(run, step=4).params, straight.params)


def test_a_resume_under_other_settings_is_refused_with_the_difference(tmp_path):
    jp.train(grpo_config(tmp_path, max_steps=1))
    with pytest.raises(jp.InputError, match=r"learning_rate: was 0.01, is now 0.5"):
        jp.train(grpo_config(tmp_path, learning_rate=0.5))


def test_a_folder_of_someone_elses_files_is_left_alone(tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    with pytest.raises(jp.InputError, match="would be overwritten"):
        jp.train(grpo_config(tmp_path, output_dir=str(tmp_path)))
    assert (tmp_path / "config.yaml").read_text() == "mine"


def test_a_non_finite_gradient_is_skipped_and_logged(tmp_path, monkeypatch):
    healthy = TASKS["grpo"].step

    def spoiled(task, model, state, step):
        grads, state, report = healthy(task, model, state, step)
        return grads * (np.nan if step == 1 else 1), state, report

    monkeypatch.setattr(TASKS["grpo"], "step", spoiled)
    model = jp.train(grpo_config(tmp_path))
    chex.assert_tree_all_finite(model.params)
    assert set(map(int, jax.tree.leaves(model.versions))) == {2}
    assert [line["skipped"] for line in read_lines(tmp_path / "run/metrics.jsonl")[1:]] == [0, 1, 0]
