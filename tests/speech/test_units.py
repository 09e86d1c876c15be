"""From a transcript to its tokens."""

import json

import pytest

from jaxprefix.speech.evaluation import word_error_rate
from jaxprefix.speech.normalizing import is_turkish_text, plain_words
from jaxprefix.speech.units import Units

# ruff: noqa: RUF001


def pretrained(folder, letters, **tokenizer):
    vocabulary = {token: number for number, token in enumerate(["<pad>", "<unk>", "|", *letters])}
    (folder / "vocab.json").write_text(json.dumps(vocabulary))
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer))
    return Units.load(folder)


def spelled(units, text):
    names = list(units.tokens)
    return "".join(names[token] for token in units.spelled(units.words(text), "row 1"))


def test_words_lose_their_case_and_punctuation():
    text = "'Twas \u201cill-bred\u201d, don\u2019t - R&D!"
    assert plain_words(text) == ["twas", "ill", "bred", "don't", "r&d"]


@pytest.mark.parametrize(
    ("text", "more_tokens", "options"),
    [
        ("SabAH sabah", "", {}),
        ("Hi, there. 'Tis - so", "hts", {}),
        ("peut-être col·legi", "", {}),
        ("Işık İki ışık iki", "", {}),
        ("\u095b e\u0301", "é", {}),
        ("Some words", "SOMEWRD", {"do_lower_case": True}),
        ("achc b[noise]a", ["ch", "[noise]"], {}),
    ],
)
def test_targets_are_those_of_the_models_own_tokenizer(text, more_tokens, options, tmp_path):
    transformers = pytest.importorskip("transformers")
    units = pretrained(tmp_path, sorted({*text, *more_tokens} - {" "}), **options)
    tokenizer = transformers.Wav2Vec2CTCTokenizer.from_pretrained(tmp_path)
    assert units.spelled(units.words(text), "row 1") == tokenizer(text).input_ids
    units.save(tmp_path)
    assert Units.load(tmp_path) == units


@pytest.mark.parametrize(
    ("letters", "text", "expected"),
    [
        ("DILNOT'", "“Ill-lit,” don\u2019t!", "ILL|LIT|DON'T"),
        ("ikışç", "Işık İki", "ışık|iki"),
        ("IKİŞÇ", "ışık iki", "IŞIK|İKİ"),
        ("itıéøñßж", "It", "it"),
        ("aéb", "E\u0301", "é"),
    ],
    ids=["capitals", "Turkish", "Turkish capitals", "a stray dotless i", "a decomposed accent"],
)
def test_a_character_that_the_model_lacks_takes_the_form_that_it_has(letters, text, expected, tmp_path):
    assert spelled(pretrained(tmp_path, letters), text) == expected


def test_a_run_that_was_trained_on_plain_words_keeps_them(tmp_path):
    pretrained(tmp_path, "Hhi,")
    (tmp_path / "units.json").write_text(json.dumps({"states_per_token": 1, "lexicon": None}))
    assert spelled(Units.load(tmp_path), "Hi,") == "hi"


def test_turkish_capitals_count_as_their_small_letters():
    assert is_turkish_text(["Işık iki"])
    assert not is_turkish_text(["I think it is in this list, with its initial visit to Aydın"])
    assert word_error_rate([{"reference": "Işık İki", "text": "ışık iki"}], turkish=True) == 0
    units = Units.new([], {"ışık": [("a",)], "iki": [("b",)]}, None)
    assert units.words("IŞIK İKİ") == ["ışık", "iki"]
