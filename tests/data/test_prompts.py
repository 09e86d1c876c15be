import json

import pytest

from jaxprefix import InputError
from jaxprefix.data import DataConfig, load_examples
from jaxprefix.training.config import load_config

ROWS = [
    {"q": "a", "label": "x"},
    {"q": "b", "label": "x"},
    {"q": "{{ c }} [b]", "label": "y"},
    {"q": "d", "label": "y"},
]


def prompts(tmp_path, rows=ROWS, **keys):
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    keys = {"prompt": "Q: {{ q }}\nA:", "answer": "{{ label }}", **keys}
    return [example.prompt for example in load_examples(DataConfig(train=str(tmp_path / "rows.jsonl"), **keys))[0]]


def test_few_shot_rows_are_shown_as_typed_and_not_trained_on(tmp_path):
    block = "Sort.\n\nQ: a\nA: x\n\nQ: {{ c }} [b]\nA: y\n\n"
    got = prompts(tmp_path, few_shot=1, few_shot_per="label", instruction="Sort.")
    assert got == [block + "Q: b\nA:", block + "Q: d\nA:"]


def test_in_a_chat_the_examples_are_earlier_turns(tmp_path):
    chat = prompts(tmp_path, prompt="{{ q }}", few_shot=1, instruction="Sort.", chat=True)[0]
    turns = [(message["role"], message["content"]) for message in chat]
    assert turns == [("system", "Sort."), ("user", "a"), ("assistant", "x"), ("user", "b")]


def test_keep_filters_rows(tmp_path):
    assert prompts(tmp_path, keep={"label": "x"}) == ["Q: a\nA:", "Q: b\nA:"]


@pytest.mark.parametrize(("value", "typed"), [(7.0, "7"), (True, "true"), ("e\u0301 ", "\u00e9")])
def test_keep_finds_a_value_as_a_config_types_it(value, typed, tmp_path):
    assert prompts(tmp_path, [ROWS[0], {"q": "b", "label": value}], keep={"label": typed}) == ["Q: b\nA:"]


def test_keep_tells_of_a_value_that_no_row_has(tmp_path, caplog):
    prompts(tmp_path, keep={"label": ["x", "Y"]})
    assert "no training row has the label 'Y'. Did you mean 'y'?" in caplog.text


def test_a_few_shot_row_needs_an_answer(tmp_path):
    with pytest.raises(InputError, match=r"rows.jsonl:1: data.few_shot shows this row, but it has no answer"):
        prompts(tmp_path, [{"q": "a", "answer": None}] * 2, answer=None, few_shot=1)


def test_a_null_is_never_printed_as_none(tmp_path):
    with pytest.raises(InputError, match=r"rows.jsonl:2: the template data.prompt failed: 'q' is undefined"):
        prompts(tmp_path, [ROWS[0], {"q": None, "label": "x"}])


def test_a_missing_public_file_says_where_to_get_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=r"no file data/banking77/train.csv. Get it from https://github.com/PolyAI"):
        load_examples(load_config("banking77_grpo").data)


def test_the_banking_recipe_keeps_ten_intents_under_one_block(shared_data):
    folder = shared_data / "banking77"
    config = load_config("banking77_grpo", [f"data.train={folder}/train.csv", f"data.eval={folder}/test.csv"])
    train, held_out = load_examples(config.data)
    assert list(config.data.keep["category"]) == json.loads((folder / "categories.json").read_text())[:10]
    assert len(held_out) == 400
    (block,) = {example.prompt.rpartition("Query: ")[0] for example in train + held_out}
    assert block.count("\nIntent: ") == 20
    assert block.count("\nIntent: card arrival\n") == 2
