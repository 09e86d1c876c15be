"""Alignment, on scores that are written out by hand."""

import dataclasses

import numpy as np
import pytest

import jaxprefix as jp
from jaxprefix import automata
from jaxprefix.speech.alignment import Transcript
from jaxprefix.speech.config import Decoding
from jaxprefix.speech.formats import ctm_names
from jaxprefix.speech.grammars import Grammar, best_path
from jaxprefix.speech.units import Units
from tests.speech.written_scores import LETTERS, scores

PAUSE = "|" + "." * 16


def align(text, path, units=LETTERS, offset=0, frame_seconds=1, wildcards=True, skip=True, certainty=0.9):
    transcript = Transcript.spell(units, text, "rows.jsonl:3", wildcards)
    return transcript.align(scores(path, units, certainty), offset, frame_seconds, skip)


def spans(words):
    return [(word.start, word.start + word.duration) for word in words]


def test_alignment_gives_back_the_users_words_with_their_frames():
    words = align('"Oh," - ill-bred!', "..OO.H..|.IL.L|BRED....", offset=10, frame_seconds=0.02)
    assert [word[:3] for word in words] == [('"Oh,"', 10.04, 0.08), ("-", 10.12, 0), ("ill-bred!", 10.2, 0.18)]
    assert words[0].confidence == 0.9


def test_words_never_overlap_whatever_the_offset():
    units = Units.new(["abc"], None, states_per_token=1)
    for offset in np.arange(0.0005, 0.2, 0.007).tolist():
        words = align("a b c", "aaabbccc", units, offset, frame_seconds=0.02)
        assert [round(word.start + word.duration, 3) for word in words[:-1]] == [word.start for word in words[1:]]


def test_alignment_picks_a_pronunciation_and_skips_silence():
    units = Units.new([], {"the": [("D", "A"), ("D", "I")], "eye": [("A", "I")]}, states_per_token=1)
    words = align("The eye", "||DDII|||AAI", units)
    assert words == [("The", 2, 4, 0.9, False), ("eye", 9, 3, 0.9, False)]


@pytest.mark.parametrize("odd", ["2", "twó", "%", "t|o"])
def test_a_word_that_cannot_be_spelled_is_timed_and_flagged(odd):
    words = align(f"gate {odd} now", ".GATE|.TWO.|NOW..")
    assert words == [("gate", 1, 4, 0.9, False), (odd, 7, 3, 0, True), ("now", 12, 3, 0.9, False)]


def test_wildcards_take_all_the_words_of_a_numeral_and_one_word_each_in_a_row():
    assert spans(align("in 1455 or", "IN|FOURTEN|FIFTY|FIVE|OR")) == [(0, 2), (3, 21), (22, 24)]
    assert spans(align("1 2", ".ONE|.TWO.")) == [(1, 4), (6, 9)]


def test_a_word_outside_the_lexicon_is_a_wildcard_of_an_hmm():
    units = Units.new([], {"the": [("D", "A")], "eye": [("A", "I")]}, states_per_token=2)
    words = align("the red eye", "|DA|IDI|AI", units)
    assert spans(words) == [(2, 6), (8, 14), (16, 20)]
    assert [word.wildcard for word in words] == [False, True, False]


def test_a_model_of_phones_needs_no_delimiter():
    units = Units({"<pad>": 0, "D": 1, "A": 2, "I": 3}, None, "<pad>", lexicon={"the": [("D", "A")], "i": [("I",)]})
    assert spans(align("The I", ".DA..I.", units)) == [(1, 3), (5, 6)]
    with pytest.raises(jp.UnsupportedError, match="no word_delimiter_token"):
        Grammar.of_words(units, ["the"], "words.txt", Decoding())


def test_other_speech_is_skipped_before_between_and_after_the_words():
    # The other speech holds words of the transcript, which are heard more clearly there than in their own place.
    path = "SO|HE|SAID|HA|WENT|ON|AND|ON|I|SAY|A|LEFT|OUT"
    words = align("He went. I say, left", path, certainty=0.999)
    assert [word.start for word in words] == [11, 14, 29, 31, 37]
    assert align("He went", path, skip=False, certainty=0.999)[0].start != 11


def test_a_wildcard_leaves_the_sentence_before_it_to_a_skip():
    path = f"SOME|OTHER|SENTENCE{PAUSE}TWO|MEN"
    assert spans(align("2 men", path)) == [(36, 39), (40, 43)]


@pytest.mark.parametrize(
    ("text", "path"),
    [("he", "OTHER"), ("has", "WAS"), ("has", "H|A|S"), ("has", "......")],
    ids=["inside a word", "on another word", "over several words", "in silence"],
)
def test_a_misplaced_word_has_a_low_confidence(text, path):
    (word,) = align(text, path, certainty=0.99)
    assert word.confidence < 0.3


def test_words_that_were_heard_as_one_are_certain_only_if_all_their_letters_match():
    assert [word.confidence for word in align("in - to", "|IN.TO|", certainty=0.99)] == [0.99, 1, 0.99]
    first, _ = align("he was", "|HE.ART|", certainty=0.99)
    assert first.start == 1
    assert first.confidence < 0.3


@pytest.mark.parametrize("states_per_token", [None, 1])
def test_without_skips_the_path_is_the_best_one_of_the_training_graph(states_per_token):
    lexicon = {"x": [("a", "a"), ("b",)], "y": [("a", "b", "c")]}
    units = Units.new([], lexicon, states_per_token)
    words = ["x", "y", "x"]
    graph = automata.stack([units.over_frames(units.transcript(words, ""))])
    for seed in range(10):
        frames = 3 * np.random.default_rng(seed).normal(size=(20, units.columns)).astype(np.float32)
        if units.blank:
            frames[:, units.tokens["|"]] = -99  # A pause may hold several delimiters, and the training graph only one.
        expected = np.flatnonzero(best_path(graph, frames).outputs)
        aligned = Transcript.spell(units, " ".join(words), "", wildcards=False).align(frames, 0, 1, skip=False)
        assert [word.start for word in aligned] == expected.tolist()


def test_an_empty_transcript_has_no_words():
    assert align("", "SPEECH") == []
    assert spans(align("...", "SPEECH")) == [(0, 0)]


def test_a_long_transcript_of_letters_keeps_the_fastest_layout():
    graph, _ = Transcript.spell(LETTERS, "All 12 of a 3 4 too.", "", wildcards=True)._graph(skip=True)
    assert len(graph.layout.arcs) == 3


def test_a_transcript_in_another_alphabet_gets_a_warning(caplog):
    align("ένα δύο", "ONE|TWO")
    assert "rows.jsonl:3: the model cannot spell 2 of the 2 words" in caplog.text


@pytest.mark.parametrize(
    ("lexicon", "text", "message"),
    [
        (None, "café 2", "the model has no character 'é', which the word 'café' needs"),
        (None, "a|b", r"the model has no character '\|'"),
        (None, "hello", "the transcript needs 6 frames, and the recording has 5"),
        ({"a": [("A",)]}, "A woodcutter", "the word 'woodcutter' is not in the lexicon"),
        ({"a": [("A",)]}, "a a a a", "the transcript is too long"),
    ],
)
def test_a_transcript_that_cannot_be_aligned_is_named_with_its_line(lexicon, text, message):
    with pytest.raises(jp.InputError, match=f"rows.jsonl:3: {message}"):
        align(text, ".....", dataclasses.replace(LETTERS, lexicon=lexicon), wildcards=False)


def test_ctm_gives_each_file_a_name_of_its_own():
    paths = ["one/001.wav", "two/001.wav", "./two/001.wav", "my clip.wav", "a b.wav", "a_b.wav"]
    expected = ["one/001.wav", "two/001.wav", "two/001.wav", "my_clip", "a_b.wav", "a_b.wav_"]
    assert list(ctm_names(paths).values()) == expected
