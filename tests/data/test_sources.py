"""The forms that `data.train` and `data.eval` take."""

import gzip
import json
import sys

import numpy as np
import pyarrow.parquet
import pytest
import yaml

import jaxprefix as jp
from jaxprefix.data import DataConfig, files, load_examples
from jaxprefix.data.sources import eval_fingerprint
from jaxprefix.training.config import load_config
from tests.runs import config_for, write_rows

ROWS = [{"prompt": f"café {number}", "completion": str(number)} for number in range(12)]
OTHERS = [{"prompt": "held out", "completion": "0"}]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def datasets():
    return pytest.importorskip("datasets")


def write(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    else:
        write_rows(path, rows)
    if path.suffix == ".gz":
        path.write_bytes(gzip.compress(path.read_bytes()))


def write_shards(folder, name):
    for number, row in enumerate(ROWS):
        write(folder / name.format(number), [row])


def loaded(train, held_out=None):
    splits = load_examples(DataConfig.parse({"train": train, "eval": held_out}, {}))
    return [[{"prompt": example.prompt, **example.columns} for example in split] for split in splits]


@pytest.mark.parametrize("suffix", ["jsonl", "JSONL.gz", "parquet"])
def test_shards_are_read_in_the_order_of_their_numbers(suffix, tmp_path):
    write_shards(tmp_path / "my shards", "part-{}." + suffix)
    for name in ("README.md", "._part-0.jsonl", "_SUCCESS", "dataset_info.json"):
        (tmp_path / "my shards" / name).write_text("not data")
    listed = [tmp_path / f"my shards/part-{number}.{suffix}" for number in range(12)]
    for source in ("my shards", "my shards/part-*", "**/part-*", listed, [*listed[:10], "my shards/part-1?.*"]):
        assert loaded(source)[0] == ROWS


@pytest.mark.parametrize("layout", ["data/{}-00000-of-00001.parquet", "{}/0.jsonl", "sums_{}.jsonl"])
def test_a_folder_never_mixes_its_splits(layout, tmp_path):
    write(tmp_path / "sums" / layout.format("train"), ROWS)
    write(tmp_path / "sums" / layout.format("test"), OTHERS)
    write(tmp_path / "sums" / layout.format("validation"), ROWS[:1])
    assert loaded("sums", "sums") == [ROWS, OTHERS]
    assert loaded("sums:test", "sums:validation") == [OTHERS, ROWS[:1]]


@pytest.mark.parametrize(
    ("names", "source", "message"),
    [
        (["d/test.jsonl"], "d", r"no file is named after the split 'train'.*\['test'].* d:SPLIT"),
        (["d/a.jsonl"], "d:test", "no file is named after the split 'test'"),
        (["d/train_test.jsonl"], "d", r"names the splits \['train', 'test']"),
        (["d/a.jsonl", "d/a.parquet"], "d", r"do not look like shards.*d/\*.jsonl"),
        (["d/en/train.jsonl", "d/fr/train.jsonl"], "d", "do not look like shards"),
        (["d/notes.txt"], "d", "holds no data file"),
        (["d/a.jsonl"], "d/*.csv", r"data.train: there is no file d/\*.csv"),
        (["d/a.jsonl"], ["d/a.jsonl", "d/b.jsonl"], "there is no file d/b.jsonl"),
        (["d/a.jsonl"], "d/shards", "there is no file d/shards"),
        ([], "d/a.jsonl", "there is no file d/a.jsonl"),
        ([], {"train": ROWS}, "Pass one of its splits"),
        ([], "<passed in Python: 3 rows>", "Pass them to jp.train"),
    ],
)
def test_a_source_that_is_missing_or_ambiguous_is_refused(names, source, message, tmp_path):
    for name in names:
        write(tmp_path / name, ROWS)
    with pytest.raises(jp.InputError, match=message):
        loaded(source)


def test_a_name_with_brackets_or_a_colon_is_a_file_if_it_exists(tmp_path):
    write(tmp_path / "rows [1] 10:30.jsonl", ROWS)
    assert loaded("rows [1] 10:30.jsonl")[0] == ROWS


def test_a_fault_in_a_compressed_shard_is_named_with_its_line(tmp_path, monkeypatch):
    write(tmp_path / "a.jsonl.gz", ROWS)
    write(tmp_path / "b.jsonl.gz", [ROWS[0], {"question": "?"}])
    with pytest.raises(jp.InputError, match=r"b.jsonl.gz:2: there is no column 'prompt'"):
        loaded("*.gz")
    (tmp_path / "b.jsonl.gz").write_bytes((tmp_path / "a.jsonl.gz").read_bytes()[:-9])
    with pytest.raises(jp.InputError, match=r"b.jsonl.gz: this cannot be read as gzip"):
        loaded("*.gz")
    monkeypatch.setattr(files, "_MAX_BYTES", 300)
    with pytest.raises(jp.InputError, match=r"a.jsonl.gz: uncompressed it has more than the limit of 300"):
        loaded("*.gz")


class Indexed:
    """This has only what a torch data set has."""

    def __len__(self):
        return len(ROWS)

    def __getitem__(self, index):
        return ROWS[index % len(ROWS)]


def test_any_sequence_of_rows_is_read():
    for rows in (tuple(ROWS), iter(ROWS), Indexed(), pyarrow.Table.from_pylist(ROWS), np.array(ROWS)):
        assert loaded(rows)[0] == ROWS
    assert json.dumps(loaded([{"prompt": "a", "ids": np.arange(2)}])[0]) == '[{"prompt": "a", "ids": [0, 1]}]'


def test_the_objects_and_folders_of_datasets_are_read(datasets):
    dataset = datasets.Dataset.from_list(ROWS)
    dataset.save_to_disk("one")
    datasets.DatasetDict(train=dataset, test=datasets.Dataset.from_list(OTHERS)).save_to_disk("both")
    for source in (dataset, dataset.with_format("numpy"), dataset.to_iterable_dataset(), dataset.to_pandas(), "one"):
        assert loaded(source)[0] == ROWS
    assert loaded("both", "both") == [ROWS, OTHERS]
    assert eval_fingerprint("both:train") == eval_fingerprint("one") != eval_fingerprint("both")
    with pytest.raises(jp.InputError, match=r"no split 'dev' among \['train', 'test']"):
        loaded("both:dev")


def test_a_hub_id_names_its_revision_subset_and_split(datasets, monkeypatch):
    published = {("lab/sums", None, "train", None): ROWS, ("lab/sums", "hard", "dev[:1]", "v2"): OTHERS}

    def load_dataset(path, name=None, *, split, revision):
        if (path, name, split, revision) not in published:
            raise ValueError(f"Unknown split {split}.")
        return datasets.Dataset.from_list(published[path, name, split, revision])

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert loaded("lab/sums", "lab/sums@v2:hard/dev[:1]") == [ROWS, OTHERS]
    with pytest.raises(jp.InputError, match=r"lab/sums:SUBSET/SPLIT.*Unknown split test"):
        loaded("lab/sums", "lab/sums")


def test_a_hub_id_without_the_extra_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(jp.JaxprefixError, match=r"lab/sums is not a file.*'\.\[datasets]'"):
        loaded("lab/sums")


def test_a_config_stores_the_names_of_its_shards_and_fingerprints_their_contents(tmp_path):
    write_shards(tmp_path, "{}.jsonl")
    data = {"train": ["0.jsonl", "1.jsonl"], "eval": ["2.jsonl", "1?.jsonl"]}
    config = load_config(config_for("sft", "unused", ROWS, data=data))
    assert data.items() <= config.model_dump(mode="json")["data"].items()
    before = config.fingerprints()
    write(tmp_path / "11.jsonl", OTHERS)
    assert [key for key, value in config.fingerprints().items() if value != before[key]] == ["data.eval"]


@pytest.mark.long
def test_a_run_on_shards_resumes_from_its_stored_config_and_notices_an_edited_shard(chat_model, tmp_path):
    rows = [{"prompt": "one, two", "completion": word} for word in ("three", "four")]
    for split in ("first", "second"):
        for number, row in enumerate(rows):
            write(tmp_path / f"{split}/{number}.jsonl.gz", [row])
    data = {"train": ["first/0.jsonl.gz", "first/1.*"], "eval": ["second"]}
    steady = {"max_steps": 1, "lr_scheduler_type": "constant"}
    jp.train(config_for("sft", chat_model, rows, output_dir="run", data=data, **steady))
    assert data.items() <= yaml.safe_load((tmp_path / "run/config.yaml").read_text())["data"].items()
    jp.train("run/config.yaml", max_steps=2)

    for key, folder in (("data.train", "first"), ("data.eval", "second")):
        write(tmp_path / folder / "1.jsonl.gz", rows[:1])
        with pytest.raises(jp.BindingError, match=rf"{key}: .* changed"):
            jp.train("run/config.yaml", max_steps=3)
