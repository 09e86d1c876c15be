import pytest

from jaxprefix import InputError
from jaxprefix.data import read_rows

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
