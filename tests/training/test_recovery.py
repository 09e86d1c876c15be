"""The checkpoint tool, and runs that are stopped or damaged."""

import contextlib
import json
import resource
import shutil
import signal
from pathlib import Path

import chex
import jax
import numpy as np
import pytest
import safetensors.numpy

import jaxprefix as jp
from jaxprefix.checkpoints import RunFolder, read_module
from jaxprefix.tasks import TASKS, Report
from jaxprefix.training import recovery
from tests.runs import TINY, read_lines, write_rows

ROWS = [{"prompt": f"{n}+1=", "completion": str(n + 1)} for n in range(6)]
KEYS = {"task": "sft", "model": TINY, "per_device_train_batch_size": 2, "token_budget": 32, "learning_rate": 0.01}
KEYS |= {"lr_scheduler_type": "constant", "max_steps": 6, "save_steps": 2}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    config = KEYS | {"data": {"train": write_rows(folder / "rows.jsonl", ROWS)}, "output_dir": str(folder / "run")}
    return config, jp.train(config)


@pytest.fixture
def run(finished, tmp_path):
    """A copy of a run that has the steps 2, 4 and 6."""
    return shutil.copytree(finished[0]["output_dir"], tmp_path / "run")


def assert_ends_as_if_never_stopped(finished, run):
    config, straight = finished
    chex.assert_trees_all_equal(jp.train(config, output_dir=run).params, straight.params)
    got, wanted = (
        [(x["step"], x.get("loss")) for x in read_lines(Path(f) / "metrics.jsonl")] for f in (run, config["output_dir"])
    )
    assert got == wanted


def test_list_inspect_verify_diff_and_export(run, command, tmp_path):
    losses = {line["step"]: line.get("loss") for line in read_lines(run / "metrics.jsonl")}
    assert [(row["step"], row["loss"]) for row in command("checkpoint", "list", run, "--json")[1]] == [
        (n, losses[n]) for n in (2, 4, 6)
    ]
    table = command("checkpoint", "inspect", run, "--step", 4, parse=str.split)[1]
    assert [row[-1] for row in table if row[:2] == ["params", "embedding"]] == ["4"]
    assert command("checkpoint", "verify", run, "--json")[0] == command("checkpoint", "diff", run, run)[0] == 0
    status, rows, _ = command("checkpoint", "diff", run, run, "--step", 2, "--json")
    old, new = (jp.load_pretrained(run, step=step).params["head"] for step in (2, 6))
    assert (status, [row["largest_change"] for row in rows if row["name"] == "head"]) == (
        1,
        [pytest.approx(abs(new - old).max())],
    )
    assert command("checkpoint", "export", run, tmp_path / "out", "--dtype", "bfloat16")[0] == 0
    exported = safetensors.numpy.load_file(tmp_path / "out/model.safetensors")["lm_head.weight"]
    assert exported.dtype == "bfloat16"
    np.testing.assert_allclose(exported.astype(np.float32), new, rtol=2**-7)


def test_a_restore_destroys_no_later_step_unless_asked(finished, run, command, tmp_path):
    assert command("checkpoint", "restore", run, "--step", 4, "--to", tmp_path / "fork")[0] == 0
    assert command("checkpoint", "restore", run, "--step", 2)[0] == 0
    assert [RunFolder(f).steps() for f in (tmp_path / "fork", run, run / "set-aside-1")] == [[4], [2], [4, 6]]
    chex.assert_trees_all_equal(jp.load_pretrained(run / "set-aside-1").params, finished[1].params)
    chex.assert_trees_all_equal(jp.train(tmp_path / "fork/config.yaml").params, finished[1].params)
    assert_ends_as_if_never_stopped(finished, run)
    command("checkpoint", "restore", run, "--step", 4, "--delete-later")
    assert (RunFolder(run).steps(), len(list(run.glob("set-aside-*")))) == ([2, 4], 1)


def flip(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


@pytest.mark.parametrize("item", ["params", "optimizer", "record"])
@pytest.mark.parametrize("damage", [flip, lambda file: file.write_bytes(file.read_bytes()[:-99]), Path.unlink])
def test_damage_is_named_and_the_run_goes_on_from_the_last_whole_step(damage, item, finished, run, command):
    files = (run / f"checkpoints/6/{item}").glob("metadata" if item == "record" else "*/d/*")
    damage(max(files, key=lambda file: file.stat().st_size))
    status, rows, _ = command("checkpoint", "verify", run, "--json")
    assert (status, [row["whole"] for row in rows]) == (1, [True, True, False])
    assert f"6/{item}" in rows[2]["fault"]
    with contextlib.suppress(jp.InputError):  # The weights do not need every file.
        chex.assert_trees_all_equal(jp.load_pretrained(run).params, finished[1].params)
    if damage is flip:
        assert_ends_as_if_never_stopped(finished, run)


def test_readable_weights_that_are_not_the_recorded_ones_never_load(run):
    shutil.rmtree(run / "checkpoints/6/params")
    shutil.copytree(run / "checkpoints/4/params", run / "checkpoints/6/params")
    with pytest.raises(jp.InputError, match="embedding does not match its fingerprint"):
        jp.load_pretrained(run)


def test_a_changed_config_a_newer_format_and_a_misfit_are_refused(run):
    shapes = jax.eval_shape(read_module(run / "model").init_params, jax.random.key(0))
    for misfit in (shapes | {"more": shapes["head"]}, shapes | {"head": shapes["head"].update(dtype="bfloat16")}):
        with pytest.raises(jp.InputError, match=r"differs at (more|head)"):
            RunFolder(run).read_like(6, "params", misfit)
    (run / "checkpoints/6/record/metadata").write_text('{"format": 3}')
    with pytest.raises(jp.UnsupportedError, match="has the format 3"):
        jp.load_pretrained(run)
    (config := run / "model/config.json").write_text(json.dumps(json.loads(config.read_text()) | {"rope_theta": 5}))
    with pytest.raises(jp.InputError, match=r"config.json is not the file"):
        jp.load_pretrained(run, step=4)


def test_a_second_writer_and_other_rows_are_refused_but_moved_rows_are_not(finished, run, tmp_path):
    config = finished[0] | {"output_dir": run, "max_steps": 7}
    with recovery.locked(RunFolder(run)), pytest.raises(jp.InputError, match="Another process"):
        jp.train(config)
    with pytest.raises(jp.InputError, match="training rows have changed"):
        jp.train(config, data={"train": ROWS[::-1]})
    jp.train(config, data={"train": write_rows(tmp_path / "moved.jsonl", ROWS)})
    assert RunFolder(run).steps() == [2, 4, 6, 7]


def test_the_last_and_the_best_steps_are_kept(finished, tmp_path, monkeypatch):
    monkeypatch.setattr(
        TASKS["sft"], "evaluate", lambda _, model, state, step, __: Report({"eval/loss": abs(step - 2)}, [])
    )
    jp.train(finished[0], output_dir=tmp_path, save_steps=1, eval_steps=1, save_total_limit=2)
    assert RunFolder(tmp_path).steps() == [2, 5, 6]


def test_ctrl_c_saves_the_step_that_it_comes_in(finished, tmp_path, monkeypatch):
    healthy = TASKS["sft"].step
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell has a background job ignore it.
    with monkeypatch.context() as patch:
        patch.setattr(
            TASKS["sft"], "step", lambda *a: (a[3] == 2 and signal.raise_signal(signal.SIGINT)) or healthy(*a)
        )
        with pytest.raises(KeyboardInterrupt):
            jp.train(finished[0], output_dir=tmp_path)
    assert RunFolder(tmp_path).steps() == [2, 3]
    assert_ends_as_if_never_stopped(finished, tmp_path)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # Orbax leaves writes pending.
def test_a_save_that_finds_no_room_loses_nothing(finished, run):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (8000, limits[1]))
    try:
        with pytest.raises(jp.InputError, match="Step 8 was not saved"):
            jp.train(finished[0], output_dir=run, max_steps=8, save_total_limit=3)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert RunFolder(run).steps() == [2, 4, 6]
    assert recovery.latest_intact_step(RunFolder(run)) == 6


@pytest.mark.parametrize("number", [1, 2])
def test_a_stored_run_of_every_format_verifies_exports_and_resumes(number, command, tmp_path):
    run = shutil.copytree(Path(__file__).parents[1] / f"fixtures/run_format_{number}", tmp_path / "run")
    assert command("checkpoint", "verify", run, "--json")[0] == 0
    assert command("checkpoint", "export", run, tmp_path / "out")[0] == 0
    chex.assert_trees_all_equal(jp.load_pretrained(tmp_path / "out").params, jp.load_pretrained(run).params)
    stored = read_lines(run / "expected.jsonl")
    jp.train(run / "config.yaml", output_dir=run, data={"train": ROWS}, max_steps=4)
    assert [line["loss"] for line in read_lines(run / "metrics.jsonl")[1:]] == pytest.approx(stored, rel=1e-4)
