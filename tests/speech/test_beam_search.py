"""The beam search, against the exact search and against every sentence in turn."""

import itertools

import numpy as np
import pytest

import jaxprefix as jp
from jaxprefix import automata
from jaxprefix.speech import beam_search
from jaxprefix.speech.beam_search import BeamSearch
from jaxprefix.speech.config import Decoding
from jaxprefix.speech.grammars import Grammar, best_path
from jaxprefix.speech.searches import load_search, named_search, save_search
from jaxprefix.speech.units import Units
from tests.speech.written_scores import LETTERS, scores

pytest.importorskip("flashlight.lib.text.decoder")

WORDS = ["a", "ab", "abb", "ca"]
LEXICON = {"a": [("a",)], "ab": [("a", "b"), ("c", "c")], "abb": [("a", "b", "b")], "ca": [("c", "a")]}
UNITS = {
    "letters": Units.new(WORDS, None, None),
    "phones": Units.new([], LEXICON, None),
    "hmm": Units.new([], LEXICON, states_per_token=2),
}


def write_arpa(path, ngrams):
    """`ngrams` holds the line of each n-gram, as `(log10 probability, words, back-off)`."""
    orders = sorted({len(words) for _, words, _ in ngrams})
    lines = ["\\data\\"]
    for order in orders:
        lines.append(f"ngram {order}={sum(len(words) == order for _, words, _ in ngrams)}")
    for order in orders:
        lines.append(f"\\{order}-grams:")
        lines += [f"{p} {' '.join(words)} {backoff}" for p, words, backoff in ngrams if len(words) == order]
    path.write_text("\n".join([*lines, "\\end\\"]))
    return str(path)


@pytest.fixture(scope="module")
def trigram(tmp_path_factory):
    """A random model. Backing off often scores more than a listed n-gram, and some n-grams' prefixes are missing."""
    random = np.random.default_rng(0)
    listed = [(word,) for word in ["<s>", "</s>", *WORDS]]
    for middle in ([], [WORDS]):
        candidates = itertools.product(["<s>", *WORDS], *middle, [*WORDS, "</s>"])
        listed += [words for words in candidates if random.random() < 0.3]
    ngrams = [(-random.uniform(0, 2), words, -random.uniform(0, 1)) for words in listed]
    return write_arpa(tmp_path_factory.mktemp("arpa") / "model.arpa", ngrams)


def noisy_speech(units, seed):
    """Random words with a pause after each, under enough noise that the language model has choices to make."""
    random = np.random.default_rng(seed)
    path = "|".join(random.choice(WORDS, size=4)).replace("bb", "b.b" if units.blank else "bb") + "|"
    clean = scores("".join(2 * token for token in path) if units.blank else path, units)
    return clean + random.normal(size=clean.shape).astype(np.float32)


@pytest.mark.parametrize("kind", UNITS)
def test_a_wide_beam_finds_the_words_and_the_score_of_viterbi(kind, trigram):
    units = UNITS[kind]
    weights = {"arpa": trigram, "lm_weight": 1.5, "word_bonus": 0.7}
    exact = named_search(units, Decoding(**weights))
    beam = named_search(units, Decoding(**weights, beam=2000))
    assert isinstance(exact, Grammar)
    for seed in range(20):
        frames = noisy_speech(units, seed)
        (found,) = beam.n_best(frames, 1)
        transitions = 0 if units.blank else len(frames) * np.log(0.5)
        assert found.text == exact.transcribe(frames)
        assert found.score + transitions == pytest.approx(best_path(exact.graph, frames).score, abs=1e-3)


def test_an_n_best_list_holds_the_best_of_all_sentences(trigram):
    units = UNITS["hmm"]
    search = named_search(units, Decoding(arpa=trigram, beam=5000))
    frames = np.random.default_rng(0).normal(size=(6, units.columns)).astype(np.float32)

    def acoustic_score(tokens):
        columns = units.columns_of(units.tokens[token] for token in tokens)
        if not 0 < len(columns) <= len(frames):
            return -np.inf
        cuts = itertools.combinations(range(1, len(frames)), len(columns) - 1)
        paths = [np.repeat(columns, np.diff([0, *cut, len(frames)])) for cut in cuts]
        return max(frames[np.arange(len(frames)), path].sum() for path in paths)

    totals = {}
    for length in range(4):
        for sentence in itertools.product(WORDS, repeat=length):
            choices = [["", "|"]]
            for word in sentence:
                choices += [["".join(phones) for phones in LEXICON[word]], ["", "|"]]
            spoken = ["".join(parts) for parts in itertools.product(*choices)]
            if not sentence:
                spoken += ["||", "|||"]
            spoken += [tokens.replace("|", "||") for tokens in spoken]
            said = ("<s>", *sentence, "</s>")
            language = sum(search.model.weight(said[:end][-2:], said[end]) for end in range(1, len(said)))
            totals[" ".join(sentence)] = language + max(map(acoustic_score, spoken))
    expected = sorted(totals, key=totals.get, reverse=True)[:5]
    found = search.n_best(frames, 5)
    assert [hypothesis.text for hypothesis in found] == expected
    assert [hypothesis.score for hypothesis in found] == pytest.approx([totals[text] for text in expected], abs=1e-3)


def test_a_held_letter_is_not_a_doubled_one(tmp_path):
    (tmp_path / "words.txt").write_text("to too")
    search = named_search(LETTERS, Decoding(words=str(tmp_path / "words.txt"), beam=10))
    assert search.transcribe(scores("TOO|TO.O|TOOO")) == "to too to"


def test_none_of_many_homophones_is_lost(tmp_path):
    words = [f"w{number}" for number in range(15)]
    units = Units.new([], {word: [("a", "b")] for word in words}, None)
    (tmp_path / "words.txt").write_text(" ".join(words))
    search = named_search(units, Decoding(words=str(tmp_path / "words.txt"), beam=200))
    assert {hypothesis.text for hypothesis in search.n_best(scores("ab|", units), 15)} == set(words)


def test_a_large_model_gets_a_beam_and_survives_being_saved(tmp_path):
    words = ["".join(letters) for letters in itertools.islice(itertools.product("abcdefgh", repeat=4), 4000)]
    ngrams = [(-3.6, (word,), -0.3) for word in ["<s>", "</s>", *words]]
    ngrams += [(-0.3, pair, 0) for pair in itertools.pairwise(words)]
    path = write_arpa(tmp_path / "large.arpa", ngrams)
    search = named_search(LETTERS, Decoding(arpa=path, lm_weight=0.5))
    heard = scores("ABCD|ABCX|HGAB")
    assert search.transcribe(heard) == "abcd abce hgab"

    save_search(search, tmp_path)
    assert load_search(LETTERS, tmp_path).n_best(heard, 3) == search.n_best(heard, 3)
    save_search(None, tmp_path)
    assert load_search(LETTERS, tmp_path) is None
    with pytest.raises(jp.UnsupportedError, match="the limit is 10,000,000"):
        named_search(LETTERS, Decoding(arpa=path, beam=0))


def test_a_long_recording_is_cut_between_words(trigram, monkeypatch):
    monkeypatch.setattr(beam_search, "_MAX_PIECE_FRAMES", 80)
    units = UNITS["letters"]
    search = named_search(units, Decoding(arpa=trigram, beam=50))
    first, second = search.n_best(scores(("ccaa|aabb|" + "." * 17) * 9, units, certainty=0.9999), 2)
    assert first.text == " ".join(["ca ab"] * 9)
    assert first.score >= second.score


def test_a_real_lexicon_and_language_model_decode_as_under_the_exact_search(shared_data):
    folder = shared_data / "automata/turtle"
    lexicon = {word.lower(): phones for word, phones in automata.read_lexicon(folder / "turtle.dic").items()}
    units = Units.new([], lexicon, states_per_token=1)
    search = named_search(units, Decoding(arpa=str(folder / "turtle.arpa"), beam=100))
    phones = [phone for word in ["go", "forward", "two", "meters"] for phone in lexicon[word][0] for _ in range(2)]
    assert isinstance(search, BeamSearch)
    assert search.transcribe(scores(["|", *phones, "|"], units)) == "GO FORWARD TWO METERS"
