"""What a run may write over, and that what it saves can be read wherever it lies."""

import shutil

import chex
import pytest

import jaxprefix as jp
from jaxprefix.checkpoints import RunFolder, run
from tests.runs import TINY, snapshot

ROWS = [{"prompt": f"{n}+1=", "completion": str(n + 1)} for n in range(6)]
CONFIG = {
    "task": "sft",
    "model": TINY,
    "data": {"train": ROWS},
    "per_device_train_batch_size": 2,
    "token_budget": 32,
    "learning_rate": 0.01,
    "lr_scheduler_type": "constant",
    "max_steps": 2,
}


def write(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("mine")


@pytest.mark.parametrize(
    "names",
    [
        ["config.yaml", "metrics.jsonl", "model/model.safetensors", "checkpoints/best-tmp/weights.pt"],
        ["checkpoints/500/record/metadata", "model/config.json"],
        ["notes.txt"],
        [".lock"],
    ],
)
def test_a_folder_that_is_not_a_run_is_refused_and_left_as_it_was(names, tmp_path, command):
    write(tmp_path, *names)
    before = snapshot(tmp_path)
    with pytest.raises(jp.InputError, match="neither empty nor a run folder"):
        jp.train(CONFIG, output_dir=tmp_path)
    assert command("checkpoint", "restore", tmp_path, "--step", 500, "--delete-later")[0] == 1
    assert snapshot(tmp_path) == before


def test_a_run_that_cannot_start_leaves_an_empty_folder_empty_and_makes_no_new_one(tmp_path):
    for folder in (tmp_path, tmp_path / "new"):
        with pytest.raises(jp.InputError, match="there is no file"):
            jp.train(CONFIG, output_dir=folder, data={"train": "missing.jsonl"})
    assert list(tmp_path.iterdir()) == []


def test_a_users_files_within_a_run_are_kept(tmp_path):
    jp.train(CONFIG, output_dir=tmp_path)
    write(tmp_path, "checkpoints/best-tmp/weights.pt", "notes.txt")
    jp.train(CONFIG, output_dir=tmp_path, max_steps=3, save_total_limit=1)
    assert (tmp_path / "checkpoints/best-tmp/weights.pt").read_text() == "mine"


def test_a_run_under_square_brackets_loads_resumes_and_moves(tmp_path, command):
    first = tmp_path / "layers=[1,2]" / "try lr=2e-2 50% #1"
    keys = CONFIG | {"use_peft": True}
    trained = jp.train(keys, output_dir=first)
    chex.assert_trees_all_equal(jp.load_pretrained(first).params, trained.params)
    jp.train(keys, output_dir=first, max_steps=3)
    assert not [path for path, content in snapshot(first).items() if content and str(tmp_path).encode() in content]

    moved = shutil.move(first, tmp_path / "moved")
    resumed = jp.train(moved / "config.yaml", data={"train": ROWS}, max_steps=4)
    assert RunFolder(moved).steps() == [2, 3, 4]
    assert not first.exists()
    assert command("checkpoint", "export", moved, tmp_path / "adapter", "--adapter")[0] == 0
    again = shutil.move(moved, tmp_path / "again[0]")
    chex.assert_trees_all_equal(jp.load_pretrained(again).params, resumed.params)


def test_a_first_save_that_cannot_be_read_stops_the_run_there(tmp_path, monkeypatch):
    def damaging(folder):
        shutil.rmtree(folder / "params")
        run.write_checksums(folder)

    monkeypatch.setattr("jaxprefix.checkpoints.saver.write_checksums", damaging)
    with pytest.raises(jp.InputError, match=r"Step 1 was not saved.*cannot be read"):
        jp.train(CONFIG, output_dir=tmp_path, max_steps=50, save_steps=1)
    assert RunFolder(tmp_path).steps() == [1]


def test_a_step_is_checked_in_parts(tmp_path, monkeypatch):
    jp.train(CONFIG, output_dir=tmp_path)
    monkeypatch.setattr(run, "_BYTES_AT_ONCE", 6000)
    parts = list(run._in_parts(RunFolder(tmp_path).record(2)["leaves"]["params"]))
    assert len(parts) > 1
    assert [list(RunFolder(tmp_path).read(2, "params", names)) for names in parts] == [sorted(part) for part in parts]
