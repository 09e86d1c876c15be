"""Decoding and alignment, on scores that are written out by hand."""

import dataclasses
import string

import jax
import numpy as np
import pytest

import jaxprefix as jp
from jaxprefix.data import Row
from jaxprefix.models.acoustic import tdnn
from jaxprefix.speech.audio import Recording
from jaxprefix.speech.config import Decoding
from jaxprefix.speech.grammars import Grammar
from jaxprefix.speech.recognizer import Recognizer
from jaxprefix.speech.units import Units, plain_words, read_lexicon

LETTERS = Units.new([string.ascii_uppercase + "'"], None, None)
MODULE = tdnn.build(
    {"vocab_size": 29, "sampling_rate": 8000, "num_mel_bins": 4, "hidden_size": 8, "num_hidden_layers": 4}
)
RECOGNIZER = Recognizer(MODULE, LETTERS)


def scores(path, units=LETTERS):
    """Nine tenths of each frame on one token; a dot is the blank."""
    columns = [units.tokens["<pad>" if token == "." else token] for token in path]
    return np.log(np.where(np.eye(units.columns)[columns], 0.9, 0.1 / (units.columns - 1)), dtype=np.float32)


def row(text, **more):
    return Recording(Row("rows.jsonl:3", {"audio_filepath": "a.wav", "text": text, **more}), None)


def test_words_lose_their_case_and_punctuation():
    text = "'Twas \u201cill-bred\u201d, don\u2019t - R&D!"
    assert plain_words(text) == ["twas", "ill", "bred", "don't", "r&d"]


def test_a_word_list_mends_the_best_path_and_survives_being_saved(tmp_path):
    heard = scores(".HH.EL.LP||WWURLD.")
    assert RECOGNIZER.transcribe(heard) == "HELLP WURLD"
    (tmp_path / "words.txt").write_text("Hello\nworld\n\nword\n")
    listed = RECOGNIZER.decoding(Decoding(words=str(tmp_path / "words.txt")))
    Grammar.save(listed.grammar, tmp_path)
    given = RECOGNIZER.decoding(
        Decoding(graph=str(tmp_path / "grammar.fst.txt"), words=str(tmp_path / "grammar.words.txt"))
    )
    assert listed.transcribe(heard) == given.transcribe(heard) == "Hello world"


def test_an_arpa_model_chooses_between_words_that_sound_alike(shared_data):
    lexicon = read_lexicon(shared_data / "automata/turtle/turtle.dic")
    units = Units.new([], lexicon, states_per_token=1)
    recognizer = Recognizer(MODULE, units).decoding(Decoding(arpa=str(shared_data / "automata/turtle/turtle.arpa")))
    assert set(lexicon["to"]) & set(lexicon["two"])
    for said, written in (("go forward to meters", "GO FORWARD TWO METERS"), ("go two the lab", "GO TO THE LAB")):
        sounds = {"to": lexicon["two"][0]}
        phones = [phone for word in said.split() for phone in sounds.get(word, lexicon[word][0]) for _ in range(2)]
        assert recognizer.transcribe(scores(["|", *phones, "|"], units)) == written


def test_alignment_gives_back_the_users_words_with_their_frames():
    words = RECOGNIZER.align(row('"Oh," - ill-bred!', offset=10), scores("..OO.H..|.IL.L|BRED...."))
    assert [word[:3] for word in words] == [('"Oh,"', 10.04, 0.08), ("-", 10.12, 0), ("ill-bred!", 10.2, 0.18)]
    assert words[0].confidence == 0.9


def test_a_lexicons_whole_words_stay_whole_and_an_arpa_models_noise_is_left_out(tmp_path, caplog):
    (tmp_path / "lexicon.txt").write_text("UH-HUH A H\n[noise] N\nnoise N O\n")
    units = Units.new([], read_lexicon(tmp_path / "lexicon.txt"), states_per_token=1)
    assert units.words("Uh-huh, [noise] noise-free") == ["uh-huh", "[noise]", "noise", "free"]
    unigrams = "".join(f"-1 {word}\n" for word in ("<s>", "</s>", "noise", "uh-huh", "<SPOKEN_NOISE>"))
    (tmp_path / "a.arpa").write_text(f"\\data\\\nngram 1=5\n\\1-grams:\n{unigrams}\\end\\\n")
    recognizer = Recognizer(MODULE, units).decoding(Decoding(arpa=tmp_path / "a.arpa"))
    assert recognizer.transcribe(scores("AH|NO", units)) == "uh-huh noise"
    assert "Leaving out 1 of 3 words" in caplog.text


def test_words_never_overlap_whatever_the_offset():
    units = Units.new(["abc"], None, states_per_token=1)
    for offset in np.arange(0.0005, 0.2, 0.007).tolist():
        words = Recognizer(MODULE, units).align(row("a b c", offset=offset), scores("aaabbccc", units))
        assert [round(word.start + word.duration, 3) for word in words[:-1]] == [word.start for word in words[1:]]


def test_alignment_picks_a_pronunciation_and_skips_silence():
    units = Units.new([], {"the": [("D", "A"), ("D", "I")], "eye": [("A", "I")]}, states_per_token=1)
    words = Recognizer(MODULE, units).align(row("The eye"), scores("||DDII|||AAI", units))
    assert words == [("The", 0.04, 0.08, 0.9), ("eye", 0.18, 0.06, 0.9)]


@pytest.mark.parametrize(
    ("units", "text", "message"),
    [
        (LETTERS, "café 2", "the model has no character 'é', which the word 'café' needs"),
        (LETTERS, "a|b", r"the model has no character '\|'"),
        (LETTERS, "hello", "the transcript needs 6 frames, and the recording has 5"),
        (LETTERS, None, "text must be the transcript"),
        (
            dataclasses.replace(LETTERS, lexicon={"a": [("A",)]}),
            "A woodcutter",
            "the word 'woodcutter' is not in the lexicon",
        ),
        (dataclasses.replace(LETTERS, lexicon={"a": [("A",)]}), "a a a a", "the transcript is too long"),
    ],
)
def test_a_transcript_that_cannot_be_aligned_is_named_with_its_line(units, text, message):
    with pytest.raises(jp.InputError, match=f"rows.jsonl:3: {message}"):
        Recognizer(MODULE, units).align(row(text), scores("....."))


@pytest.mark.parametrize("length", [77, 5001])
def test_neither_padding_nor_windows_change_the_encoders_scores(length):
    model = jp.Model.create(MODULE, jax.jit(MODULE.init_params)(jax.random.key(0)))
    model = model.with_params(jax.tree.map(lambda x: x + 0.1, model.params))
    inputs = np.random.default_rng(0).normal(size=(length, 4)).astype(np.float32)
    whole = jax.nn.log_softmax(jax.jit(MODULE.logits)(model.params, inputs[None])[0])
    np.testing.assert_allclose(RECOGNIZER.scores(model, inputs), whole, atol=1e-4)


def test_a_listed_word_that_cannot_be_said_is_named_with_its_line(tmp_path):
    (tmp_path / "words.txt").write_text("a\n\na9\n")
    with pytest.raises(jp.InputError, match=r"words.txt:3: .*9"):
        RECOGNIZER.decoding(Decoding(words=str(tmp_path / "words.txt")))
