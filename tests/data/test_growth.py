"""The quick ways through long inputs, against the plain ones; and the limit on Parquet's size."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import tokenizers

import jaxprefix as jp
from jaxprefix.data import turns
from jaxprefix.data.chat_template import ChatTemplate
from jaxprefix.data.common_prefix import CommonPrefixEncoder
from jaxprefix.data.parquet import parquet_rows
from tests.runs import TEMPLATE, chat, chat_tokenizer

PIECES = ["a", "aa", "ab", " ", "  ", "\n", " the", "1", "23", "é", "語", ".", "<s>"]
LAST_TURN_DIFFERS = TEMPLATE.replace("{{ m.content }}", "{{ '?' if loop.last and m.role != 'user' }}{{ m.content }}")
COUNTS_TURNS = TEMPLATE.replace("{{ m.content }}", "{{ loop.index }}{{ m.content }}")
MARKED = "{% generation %}{{ m.content }}{% endgeneration %}"
MARKS_TURNS = TEMPLATE.replace("{{ m.content }}", "{% if m.role == 'user' %}{{ m.content }}{% else %}@{% endif %}")
MARKS_TURNS = MARKS_TURNS.replace("@", MARKED)


def text_of(random, count):
    return "".join(random.choice(PIECES, count))


def trained_tokenizer(kind):
    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    if kind == "bytes":
        core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel()
    else:
        core.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=kind == "words")
    trainer = tokenizers.trainers.BpeTrainer
    random = np.random.default_rng(0)
    texts = [text_of(random, 100) for _ in range(50)]
    core.train_from_iterator(texts, trainer(vocab_size=120, special_tokens=["<s>"], show_progress=False))
    core.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A <s>", special_tokens=[("<s>", 0)])
    return core


@pytest.mark.parametrize("kind", ["bytes", "whole text", "words"])
def test_a_common_prefix_is_tokenized_once_and_changes_no_token(kind):
    core = trained_tokenizer(kind)
    characters = []
    encode = CommonPrefixEncoder(lambda text: characters.append(len(text)) or core.encode(text).ids)
    random = np.random.default_rng(1)
    prefixes = [text_of(random, 1500) for _ in range(8)] + ["a" * 1001, "1" * 1001]
    texts = [prefix + text_of(random, random.integers(0, 9)) for prefix in prefixes for _ in range(30)]
    for text in texts:
        assert encode(text) == core.encode(text).ids
    assert sum(characters) < 0.35 * sum(map(len, texts))


@pytest.mark.parametrize("template", [TEMPLATE, LAST_TURN_DIFFERS, COUNTS_TURNS, MARKS_TURNS], ids=range(4))
def test_a_long_chat_is_marked_as_it_is_turn_by_turn(template, monkeypatch):
    messages = chat(*(f"turn {n}" for n in range(14)))
    messages[6:6] = [{"role": "tool", "content": "7"}, {"role": "assistant", "content": "so"}]
    got = turns.encode_conversation(chat_tokenizer(template), messages, 2, "here")
    monkeypatch.setattr(turns, "_FEW_TURNS", 99)
    np.testing.assert_equal(got, turns.encode_conversation(chat_tokenizer(template), messages, 2, "here"))


def test_ten_times_the_turns_render_about_ten_times_the_messages(monkeypatch):
    tokenizer = chat_tokenizer()
    rendered = []
    render = ChatTemplate.render
    monkeypatch.setattr(ChatTemplate, "render", lambda t, m, *a, **k: rendered.append(len(m)) or render(t, m, *a, **k))

    def work(count):
        rendered.clear()
        turns.encode_conversation(tokenizer, chat(*["hello"] * 2 * count), 0, "here")
        return sum(rendered)

    assert work(200) < 12 * work(20)


@pytest.mark.parametrize("store_schema", [False, True])
@pytest.mark.parametrize("nested", [False, True])
def test_parquet_is_refused_by_its_size_once_read(nested, store_schema, tmp_path):
    column = pa.DictionaryArray.from_arrays(np.zeros(1000, np.int32), ["x" * 1000])
    if nested:
        column = pa.ListArray.from_arrays(np.arange(1001), pa.StructArray.from_arrays([column], ["content"]))
    pyarrow.parquet.write_table(pa.table({"prompt": column}), tmp_path / "rows.parquet", store_schema=store_schema)
    assert len(parquet_rows(tmp_path / "rows.parquet", max_bytes=1_100_000)) == 1000
    with pytest.raises(jp.UnsupportedError, match="uncompressed it has more than the limit of 900,000 bytes"):
        parquet_rows(tmp_path / "rows.parquet", max_bytes=900_000)
