"""Where a run reports its metrics. Weights & Biases is the real client, which runs offline."""

import json
import shutil
import struct
import sys

import jax
import pytest

import jaxprefix as jp
from jaxprefix.training.config import load_config
from jaxprefix.training.logs import Logs
from tests.runs import grpo_config, read_lines, snapshot


@pytest.fixture
def wandb(tmp_path, monkeypatch):
    """The client, which keeps all of its files in `tmp_path / "client"`."""
    (tmp_path / "client").mkdir()
    for name in ("DIR", "DATA_DIR", "CACHE_DIR", "CONFIG_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path / "client"))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_SILENT", "true")
    client = pytest.importorskip("wandb")
    yield client
    client.teardown()


def recorded(folder):
    """The records of each session that the client has kept below `folder`, oldest first."""
    from wandb.proto.wandb_internal_pb2 import Record

    files = sorted(folder.glob("**/offline-run-*/*.wandb"), key=lambda file: file.stat().st_mtime)
    return [[Record.FromString(data) for data in leveldb_records(file.read_bytes())] for file in files]


def leveldb_records(log, header=7, block=32768):
    """A record is cut into chunks that do not cross blocks. The kinds 1 and 4 mark a record's last chunk."""
    position = header
    record = b""
    while position + header <= len(log):
        if -position % block in range(1, header):
            position += -position % block
            continue
        _, length, kind = struct.unpack_from("<IHB", log, position)
        position += header + length
        record += log[position - length : position]
        if kind in (1, 4):
            yield record
            record = b""


def of_kind(records, kind):
    return [getattr(record, kind) for record in records if record.HasField(kind)]


def as_dict(items):
    return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}


def test_a_run_that_is_moved_and_resumed_continues_its_wandb_run(wandb, tmp_path):
    config = grpo_config(tmp_path, report_to="wandb", run_name="first try")
    jp.train(config, max_steps=2)
    own_path = str(tmp_path / "run").encode()
    assert not [path for path, content in snapshot(tmp_path / "run").items() if content and own_path in content]
    moved = shutil.move(tmp_path / "run", tmp_path / "moved")
    jp.train(config, output_dir=moved)
    assert not (moved / "tensorboard").exists()

    first, second = recorded(tmp_path / "client")
    started, resumed = (of_kind(records, "run")[0] for records in (first, second))
    assert (started.project, started.display_name) == ("jaxprefix", "first try")
    assert (resumed.project, resumed.run_id) == (started.project, started.run_id)
    assert as_dict(of_kind(second, "config")[0].update)["max_steps"] == 3
    history = [as_dict(row.item) for row in of_kind(first + second, "history")]
    for row, line in zip(history, read_lines(moved / "metrics.jsonl"), strict=True):
        assert {name: row[name] for name in line} == line


def test_a_wandb_run_of_the_caller_is_used_and_left_open(wandb, tmp_path):
    with wandb.init(project="mine") as run:
        with Logs(tmp_path, 0, load_config(grpo_config(tmp_path, report_to="wandb"))) as logs:
            logs.metrics(1, {"loss": 0.5})
        assert wandb.run is run
    (records,) = recorded(tmp_path / "client")
    assert as_dict(of_kind(records, "history")[0].item)["loss"] == 0.5


def test_a_failed_run_is_marked_and_the_client_writes_nothing_into_the_run_folder(wandb, tmp_path, monkeypatch):
    (tmp_path / "run").mkdir()
    monkeypatch.chdir(tmp_path / "run")
    monkeypatch.delenv("WANDB_DIR")
    monkeypatch.setattr("platformdirs.user_data_path", lambda *_, **__: tmp_path / "client")
    with pytest.raises(KeyError), Logs(tmp_path / "run", 0, load_config(grpo_config(tmp_path, report_to="wandb"))):
        raise KeyError
    assert [path.name for path in (tmp_path / "run").iterdir()] == ["wandb-run.json"]
    (records,) = recorded(tmp_path / "client")
    assert of_kind(records, "run")[0].display_name == "run"
    assert of_kind(records, "exit")[0].exit_code == 1


def test_only_the_first_process_reports_to_wandb(wandb, tmp_path, monkeypatch):
    monkeypatch.setattr(jax, "process_index", lambda: 1)
    with Logs(tmp_path, 0, load_config(grpo_config(tmp_path, report_to="wandb"))) as logs:
        logs.metrics(1, {"loss": 0.5})
    assert not recorded(tmp_path / "client")


def test_a_missing_client_stops_the_run_before_its_first_step(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(jp.JaxprefixError, match=r"report_to=wandb needs the package wandb.*'\.\[wandb]'"):
        jp.train(grpo_config(tmp_path, report_to=["tensorboard", "wandb"]))
    assert not list(tmp_path.glob("run/checkpoints/*"))


def test_a_run_without_trackers_keeps_its_files_and_logs_samples_at_a_share_of_the_run(tmp_path):
    jp.train(grpo_config(tmp_path, report_to="none", logging_steps=0.5, max_steps=5))
    assert not (tmp_path / "run/tensorboard").exists()
    assert len(read_lines(tmp_path / "run/metrics.jsonl")) == 6
    assert {line["step"] for line in read_lines(tmp_path / "run/completions.jsonl")} == {1, 3}
