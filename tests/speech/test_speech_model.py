"""`jp.speech.load`, and the commands' options that it shares."""

import json

import numpy as np
import pytest
import soundfile

import jaxprefix as jp
from tests.runs import write_rows
from tests.speech.tones import LETTER, PAUSE, RATE, say, write_example


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tones")
    write_example(folder)
    (folder / "words.txt").write_text("cab bab ab")
    write_rows(folder / "rows.jsonl", [{"audio_filepath": "tones.wav", "text": "cab 2"}])
    return folder


@pytest.fixture(scope="module")
def speech(folder):
    return jp.speech.load(folder / "tones-model")


def test_an_array_of_any_type_and_rate_is_heard_like_its_file(speech, folder):
    expected = speech.scores(folder / "tones.wav")
    for dtype in ("float64", "int16", "int32"):
        samples, rate = soundfile.read(folder / "tones.wav", dtype=dtype)
        np.testing.assert_allclose(speech.scores(samples[None], sampling_rate=rate), expected, atol=1e-4)
    assert speech.transcribe(say("cab bab", rate=11_025), sampling_rate=11_025) == "cab bab"


def test_alignment_passes_over_other_speech_unless_told_not_to(speech, folder):
    (word,) = speech.align(folder / "tones.wav", "bab")
    assert word.start == pytest.approx(2 * PAUSE + 3 * LETTER, abs=0.021)
    assert word.confidence > 0.9
    with pytest.raises(jp.InputError, match="text: the model has no character '2'"):
        speech.align(folder / "tones.wav", "cab 2", wildcards=False)


@pytest.mark.parametrize(
    ("audio", "rate", "message"),
    [
        (np.zeros(800), None, "An array needs its sampling_rate"),
        (np.zeros((2, 800)), RATE, r"one channel .* of shape \(2, 800\)"),
        ([1, 2, 3], RATE, "it is int64"),
        (np.full(800, np.nan), RATE, "not finite"),
        (np.zeros(0), RATE, "too short for a single frame"),
        ("missing.wav", None, "there is no file missing.wav"),
        ("missing.wav", RATE, "sampling_rate is only for an array"),
    ],
)
def test_bad_audio_is_refused(speech, audio, rate, message):
    with pytest.raises(jp.InputError, match=message):
        speech.scores(audio, sampling_rate=rate)


def test_the_command_and_the_object_give_the_same_n_best_list(folder, command):
    pytest.importorskip("flashlight.lib.text.decoder")
    model = folder / "tones-model"
    hypotheses = jp.speech.load(model, words=folder / "words.txt", word_bonus=1).n_best(folder / "tones.wav", 3)
    options = ["--words", folder / "words.txt", "--word-bonus", "1", "--n-best", "3"]
    status, (result,), _ = command("transcribe", model, folder / "rows.jsonl", *options)
    assert (status, result["text"]) == (0, "cab bab")
    assert result["hypotheses"] == [hypothesis._asdict() for hypothesis in hypotheses]
    assert len({hypothesis.text for hypothesis in hypotheses}) == 3


@pytest.mark.parametrize("options", [["--n-best", "2"], ["--beam", "5"], ["--word-bonus", "1"]])
def test_an_option_of_a_grammar_is_refused_without_one(folder, command, options):
    status, _, errors = command("transcribe", folder / "tones-model", folder / "rows.jsonl", *options)
    assert status == 1
    assert "need --words, --arpa or --lexicon" in errors


def test_the_command_flags_a_wildcard_unless_told_to_refuse_it(folder, command):
    arguments = ["align", folder / "tones-model", folder / "rows.jsonl"]
    _, (result,), _ = command(*arguments)
    assert [word["wildcard"] for word in result["words"]] == [False, True]
    assert "rows.jsonl:1: the model has no character '2'" in command(*arguments, "--no-wildcards", "--no-skip")[2]


def test_the_feature_extractor_of_a_processors_config_comes_first(tmp_path):
    write_example(tmp_path)
    file = tmp_path / "tones-model/processor_config.json"
    file.write_text(json.dumps({"feature_extractor": {"do_normalize": False}}))
    assert not jp.speech.load(file.parent)._recognizer.normalize
    file.write_text(json.dumps({"feature_extractor": {"sampling_rate": 44_100}}))
    with pytest.raises(jp.UnsupportedError, match=r"/processor_config.json: sampling_rate=44100"):
        jp.speech.load(file.parent)
