import logging

import pyarrow.parquet
import pytest

from jaxprefix import InputError
from jaxprefix.data import files, read_choices, read_rows

ROWS = [{"text": 'Où est, "ma" carte?', "category": "007"}, {"text": "two\nlines {x}", "category": "b"}]
CSV = 'text,category\n"Où est, ""ma"" carte?",007\n"two\nlines {x}",b\n'
JSONL = '{"text": "Où est, \\"ma\\" carte?", "category": "007"}\n{"text": "two\\nlines {x}", "category": "b"}\n'


def read(tmp_path, name, content):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_rows(tmp_path / name, ["text", "category"])


@pytest.mark.parametrize(
    "habit",
    [
        lambda text: text,
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: "\n" + text + "\n  \n",
        lambda text: text.rstrip(),
        lambda text: text.replace("text", " Text ").replace("category", "CATEGORY"),
    ],
)
@pytest.mark.parametrize(("name", "text"), [("my rows.csv", CSV), ("rows.JSONL", JSONL)])
def test_files_as_people_save_them_give_the_same_rows(habit, name, text, tmp_path):
    assert [row.columns for row in read(tmp_path, name, habit(text))] == ROWS


@pytest.mark.parametrize(
    "text", [CSV.replace('",', '";').replace("text,", "text;"), "Queries, March 2026\n\n" + CSV, CSV + ",\n"]
)
def test_spreadsheet_exports_give_the_same_rows(text, tmp_path):
    assert [row.columns for row in read(tmp_path, "rows.csv", text)] == ROWS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", CSV + "one, two,c\n", "a.csv:5: the row has 3 fields"),
        ("a.csv", CSV + "alone\n", "a.csv:5: the row has 1 fields"),
        ("a.csv", CSV + '"never closed,c\n', "a.csv:5: this is not valid CSV"),
        ("a.csv", CSV.replace("category", "categry"), "a.csv:1: there is no column 'category'.*'categry'"),
        ("a.csv", "text,text,category\na,b,c\n", "more than one column is named 'text'"),
        ("a.csv", CSV.encode("cp1252"), "a.csv:2: this is not UTF-8"),
        ("a.csv", "text,category\n", "no rows"),
        ("a.jsonl", JSONL + "{'text': 1}\n", "a.jsonl:3: expected a JSON object"),
        ("a.jsonl", JSONL + '{"text": "a"}\n', "a.jsonl:3: there is no column 'category'"),
        ("a.jsonl", JSONL + '{"text": 1, "text": 2}', "a.jsonl:3: an object has the key 'text' more than once"),
        ("a.jsonl", JSONL + "\ufeff" + JSONL, r"a.jsonl:3: expected a JSON object.*ufeff"),
        ("a.json", '{"text": {"0": "a"}, "category": {"0": "b"}}', 'a.json:1: .*orient="records"'),
        pytest.param("a.json", "[" * 100_000, "a.json: .*recursion", id="deep"),
        pytest.param("a.csv", CSV + "x" * 2**17 + "x,c", "a.csv:5: .*limit of 131,072 characters", id="long field"),
        ("a.csv", "", "a.csv: there are no rows"),
        ("a.xlsx", "PK", "cannot read .xlsx"),
    ],
)
def test_a_fault_is_named_with_its_line(name, content, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read(tmp_path, name, content)


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "big.jsonl").open("wb") as file:
        file.truncate(2**30 + 1)
    with pytest.raises(InputError, match="the limit is 1,073,741,824"):
        read_rows(tmp_path / "big.jsonl", [])


def test_only_quotes_keep_the_spaces_around_a_field(tmp_path):
    rows = read(tmp_path, "a.csv", 'text,category\n"Say ""a"":\n", " b "\n c , d \n')
    assert [list(row.columns.values()) for row in rows] == [['Say "a":\n', " b "], ["c", "d"]]


def test_a_title_is_reported_and_a_repeated_header_is_no_row(tmp_path, caplog):
    with caplog.at_level(logging.INFO, "jaxprefix"):
        rows = read(tmp_path, "a.csv", "Queries\n" + CSV + "\ufeff" + CSV)
    assert [row.columns for row in rows] == ROWS * 2
    assert [row.place.rpartition(":")[2] for row in rows] == ["3", "4", "7", "8"]
    assert "a.csv:2: this is taken as the header" in caplog.text


@pytest.mark.parametrize(
    ("body", "texts"),
    [
        ('"Hi" she said\ta\n', ['"Hi" she said']),
        ('"Opened\ta\nand closed"\tb\n', ['"Opened', 'and closed"']),
        ('"two\nlines"\ta\n"say ""b"""\tb\n', ["two\nlines", 'say "b"']),
    ],
)
def test_a_tsv_file_may_quote_its_fields_or_not(body, texts, tmp_path):
    assert [row.columns["text"] for row in read(tmp_path, "a.tsv", "text\tcategory\n" + body)] == texts


def test_one_column_of_a_tsv_file_may_hold_commas(tmp_path):
    (tmp_path / "a.tsv").write_text("prompt\nHello, you\n")
    assert read_rows(tmp_path / "a.tsv", ["prompt"])[0].columns == {"prompt": "Hello, you"}


def test_a_name_keeps_the_spelling_that_is_asked_for_and_accents_match_in_either_form(tmp_path):
    (tmp_path / "a.csv").write_text("Text,Re\u0301ponse\na,b\n", "utf-8")
    (row,) = read_rows(tmp_path / "a.csv", ["Text", "r\u00e9ponse"], optional=["text"])
    assert row.columns == {"Text": "a", "r\u00e9ponse": "b"}


def test_one_object_over_several_lines_is_one_row(tmp_path):
    (row,) = read(tmp_path, "a.json", '{\n  "text": "a",\n  "category": 7\n}\n')
    assert row.columns == {"text": "a", "category": 7}


def test_parquet_is_measured_uncompressed(tmp_path, monkeypatch):
    rows = [*ROWS, {"text": "x" * 100_000, "category": "c"}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet", compression="zstd")
    assert [row.columns for row in read_rows(tmp_path / "a.parquet", ["text"])] == rows
    monkeypatch.setattr(files, "_MAX_BYTES", 50_000)
    with pytest.raises(InputError, match=r"a.parquet: uncompressed .* the limit of 50,000"):
        read_rows(tmp_path / "a.parquet", ["text"])


def test_a_tilde_is_the_home_folder_or_part_of_a_name(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "~my list.txt").write_bytes("\ufeffcafé \r\n\r\n[b], {c}\r\n".encode())
    assert read_choices("~/~my list.txt") == read_choices("~my list.txt") == ["café", "[b], {c}"]


def test_a_tables_header_never_becomes_a_choice(tmp_path):
    (tmp_path / "a.csv").write_text("label\nyes\nno\n")
    with pytest.raises(InputError, match=r"a.csv: .*Use a .txt file"):
        read_choices(tmp_path / "a.csv")
