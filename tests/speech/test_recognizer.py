"""The exact search on scores that are written out by hand, and the scores of recordings of any length."""

import jax
import numpy as np
import pytest

import jaxprefix as jp
from jaxprefix.speech.config import Decoding
from jaxprefix.speech.grammars import Grammar
from jaxprefix.speech.recognizer import Recognizer
from jaxprefix.speech.units import Units, read_lexicon
from tests.speech.written_scores import MODULE, RECOGNIZER, scores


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


def test_a_lexicons_whole_words_stay_whole_and_an_arpa_models_noise_is_left_out(tmp_path, caplog):
    (tmp_path / "lexicon.txt").write_text("UH-HUH A H\n[noise] N\nnoise N O\n")
    units = Units.new([], read_lexicon(tmp_path / "lexicon.txt"), states_per_token=1)
    assert units.words("Uh-huh, [noise] noise-free") == ["uh-huh", "[noise]", "noise", "free"]
    unigrams = "".join(f"-1 {word}\n" for word in ("<s>", "</s>", "noise", "uh-huh", "<SPOKEN_NOISE>"))
    (tmp_path / "a.arpa").write_text(f"\\data\\\nngram 1=5\n\\1-grams:\n{unigrams}\\end\\\n")
    recognizer = Recognizer(MODULE, units).decoding(Decoding(arpa=tmp_path / "a.arpa"))
    assert recognizer.transcribe(scores("AH|NO", units)) == "uh-huh noise"
    assert "Leaving out 1 of 3 words" in caplog.text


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
