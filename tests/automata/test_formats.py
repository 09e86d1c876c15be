import functools
import gzip
import random
import shutil
from xml.etree import ElementTree

import jax
import numpy as np
import pytest

from jaxprefix import automata
from jaxprefix.errors import InputError, UnsupportedError
from tests.automata.references import language, random_graph

FST = "2 0 1 5 0.5\n2 1 0 0 1\n1 0 2 0\n0 1.5\n"
K2 = "0 1 0 0.5\n0 1 2\n1 2 -1 0.25\n2\n"
ARPA = (
    "\\data\\\nngram 1=4\nngram 2=2\n\\1-grams:\n-99 <s> -0.5\n-1 </s>\n-0.25 a -0.125\n-2 b\n"
    "\\2-grams:\n-0.75 <s> a\n-1.5 a b\n\\end\\\n"
)
LEXICON = ";;; a comment\nread R EH D\nread(2) R IY D # present\nread R EH D\n(1) W AH N\n"
read_arpa = functools.partial(automata.read_arpa, tokens={"a": 0, "b": 1})
SAMPLES = [
    (automata.read_openfst, FST),
    (automata.read_k2, K2),
    (read_arpa, ARPA),
    (automata.read_lexicon, LEXICON),
    (automata.read_symbols, "<eps> 0\né 1\n"),
]


@pytest.fixture
def saved(tmp_path):
    def save(text):
        (tmp_path / "file.txt").write_bytes(text.encode() if isinstance(text, str) else text)
        return tmp_path / "file.txt"

    return save


def contents(result):
    return result.to_arcs() if isinstance(result, automata.Automaton) else result


def test_the_samples_mean_what_their_formats_say(saved):
    assert language(automata.read_openfst(saved(FST)), 2) == {(0,): -2.0, (1,): -2.5}
    assert language(automata.read_k2(saved(K2)), 2) == {(0,): 0.75, (2,): 0.25}
    assert automata.read_lexicon(saved(LEXICON)) == {
        "read": [("R", "EH", "D"), ("R", "IY", "D")],
        "(1)": [("W", "AH", "N")],
    }
    sentences = language(read_arpa(saved(ARPA)), 2)
    log10 = {(): -1.5, (0,): -1.875, (1,): -3.5, (0, 1): -3.25, (0, 0): -2.25, (1, 0): -3.875, (1, 1): -5.5}
    assert sentences == pytest.approx({words: np.log(10) * value for words, value in log10.items()})


@pytest.mark.parametrize(("read", "text"), SAMPLES)
def test_a_file_as_people_save_it_reads_like_the_clean_one(saved, read, text):
    expected = contents(read(saved(text)))
    for variant in [
        "\ufeff" + text,
        text.replace("\n", "\r\n"),
        text.replace("\n", " \n\n  "),
        text.replace(" ", "\t "),
        text.rstrip(),
    ]:
        assert contents(read(saved(variant))) == expected


@pytest.mark.parametrize(("read", "text"), SAMPLES)
def test_a_damaged_file_is_read_or_refused_by_name(saved, read, text):
    pieces = [
        "",
        "\n",
        " ",
        "-",
        "-1",
        "0",
        "nan",
        "inf",
        "-inf",
        "1e999",
        "1e38",
        "9" * 5000,
        "4000000000",
        "²",
        "\0",
        "\\",
    ]
    generator = random.Random(0)
    refusals = []
    for _ in range(300):
        damaged = text
        for _ in range(generator.randint(1, 3)):
            at = generator.randint(0, len(damaged))
            damaged = damaged[:at] + generator.choice(pieces) + damaged[at + generator.randint(0, 4) :]
        try:
            result = read(saved(damaged))
        except InputError as error:
            refusals.append(str(error))
        else:
            assert not isinstance(result, automata.Automaton) or (result.weights < np.inf).all()
    assert refusals
    assert all("file.txt" in message for message in refusals)


@pytest.mark.parametrize(
    ("read", "text", "message"),
    [
        (
            automata.read_openfst,
            "0 1 1 1\n\n1 2 3\n",
            ":3: an arc has 4 or 5 fields, but this line has 3.*acceptor=True",
        ),
        (automata.read_openfst, "0 1 1 0.5\n", ":1: the output label.*acceptor=True"),
        (automata.read_openfst, "0 1 a a\n", ":1: the input label.*input_symbols"),
        (automata.read_openfst, "0 -1 1 1\n", ":1: the state must be an integer"),
        (automata.read_openfst, "0 1 1 1 nan\n", ":1: the weight must be a finite"),
        (automata.read_openfst, "0 1 1 1 0,5\n", ":1: the weight must be a finite"),
        (automata.read_openfst, "0 1 1 1\n1 -Infinity\n", ":2: the weight must be a finite"),
        (
            automata.read_openfst,
            "0 1 0 0\n1 2 0 0\n2 0 0 0\n",
            "epsilon arcs form a cycle through states 0 -> 1 -> 2 -> 0",
        ),
        (
            automata.read_openfst,
            "0 1 0 5\n1 2 1 6\n2\n",
            "output label 5 on an epsilon path from state 0.*keep_outputs",
        ),
        (automata.read_openfst, "\n", "the file is empty"),
        (automata.read_lexicon, "", "the file is empty"),
        (automata.read_symbols, "a\u00a01\n", r":1: expected a symbol and its id.*U\+00A0"),
        (automata.read_openfst, b"\xd6\xfd\xb2\x7e", "not UTF-8 text"),
        (automata.read_k2, "0 1 1\n1 2 -1\n", "the last line must hold the final state"),
        (automata.read_k2, "0 1 1\n1\n", ":2: the final state must be the highest"),
        (automata.read_k2, "0 1 -1\n2\n", ":1: label -1 must lead"),
        (automata.read_k2, "0 1 -1\n1\n0 1 -1\n", ":3: nothing may follow"),
        (automata.read_symbols, "a 1\na 2\n", ":2: symbol 'a' already has the id 1"),
        (automata.read_lexicon, "yes Y\nno\n", ":2: the word 'no' has no phones"),
        (automata.read_lexicon, "yes 1.0 Y\n", ":1: pronunciation probabilities"),
        (automata.read_lexicon, "yes 1 Y\nno 1 N\n", ":1: pronunciation probabilities"),
        (automata.read_lexicon, "yes [YES] 0.5 Y\n", ":1: pronunciation probabilities"),
        (automata.read_lexicon, "yes 1e-05 Y\n", ":1: pronunciation probabilities"),
        (automata.read_lexicon, "yes yes Y\nno no N\n", ":1: each word is given twice"),
        (automata.read_lexicon, "yes Y\ncaf\\303\\251 K\n", ":2: the word caf.* has HTK's octal escapes"),
        (automata.read_lexicon, "yes;Y EH S\nno;N OW\n", ":1: spaces or tabs must separate a word"),
        (automata.read_lexicon, "no\tN OW\nnew york\tN UW Y\n", ":2: 'new york', before the tab, is more than one"),
        (read_arpa, ARPA.replace("\\end\\", ""), "cut short"),
        (read_arpa, ARPA.replace("2=2", "2=3"), ":12: the header declares 3 2-grams, but the file has 2"),
        (read_arpa, ARPA.replace(" b", " c"), ":8: the word 'c' has no column in tokens"),
        (read_arpa, ARPA.replace("-2 b", "-2 c"), ":11: the word 'b' is not among the unigrams"),
        pytest.param(automata.read_openfst, "0\n" * 10_000_001, "the limit is 10,000,000 lines", id="too long"),
    ],
)
def test_a_mistake_is_named_with_its_place(saved, read, text, message):
    with pytest.raises(InputError, match=f"file.txt.*{message}"):
        read(saved(text))


def test_a_lexicon_may_have_no_break_spaces_and_decomposed_accents(saved):
    lexicon = automata.read_lexicon(saved("cafe\u0301\u00a0K\u00a0EY\n"))
    assert lexicon == {"caf\u00e9": [("K", "EY")]}
    for word in ("caf\u00e9", "cafe\u0301"):
        assert automata.pronounce([word], lexicon, {"K": 0, "EY": 1}).labels.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("TEA [TEA] t iy\n\\'EM [] m\nAH aa\n", {"TEA": [("t", "iy")], "'EM": [("m",)], "AH": [("aa",)]}),
        ("TEA t iy #1\nTEE t iy #2\n", {"TEA": [("t", "iy")], "TEE": [("t", "iy")]}),
        ("cough [noise]\nahem [noise] m\n", {"cough": [("[noise]",)], "ahem": [("[noise]", "m")]}),
        ("yes 1 2\nyet 1 3\n", {"yes": [("1", "2")], "yet": [("1", "3")]}),
    ],
    ids=["HTK", "Kaldi", "a phone in brackets", "numbered phones"],
)
def test_only_a_lexicons_phones_are_read_as_phones(saved, text, expected):
    assert automata.read_lexicon(saved(text)) == expected


def test_a_hash_begins_a_comment_unless_phones_follow_it(saved):
    lexicon = automata.read_lexicon(saved("# My words\n#\nash AE SH\n# AE SH\n#tag SH\n"))
    assert lexicon == {"ash": [("AE", "SH")], "#": [("AE", "SH")], "#tag": [("SH",)]}


def test_arpa_headings_may_be_in_capitals(saved):
    capitals = ARPA.replace("data", "DATA").replace("gram", "GRAM").replace("end", "END")
    assert contents(read_arpa(saved(capitals))) == contents(read_arpa(saved(ARPA)))


def test_an_arpa_file_may_be_compressed(saved, tmp_path):
    (tmp_path / "model.arpa.gz").write_bytes(gzip.compress(ARPA.encode()))
    assert contents(read_arpa(tmp_path / "model.arpa.gz")) == contents(read_arpa(saved(ARPA)))


def test_a_large_arpa_model_is_refused_before_its_bigrams_are_parsed(saved):
    unigrams = "".join(f"-4 w{n} -1\n" for n in range(3200))
    with pytest.raises(UnsupportedError, match=r"file.txt: a model of 3,201 histories and 3,200 words"):
        read_arpa(saved(f"\\data\\\nngram 1=3200\nngram 2=1\n\\1-grams:\n{unigrams}\\2-grams:\nnot parsed\n"))


def test_files_are_written_under_a_tilde(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    automata.write_symbols({"a": 1}, "~/my symbols")
    automata.write_openfst(DRAWN, "~/my graph")
    assert automata.read_symbols(tmp_path / "my symbols") == {"a": 1}
    assert automata.read_openfst(tmp_path / "my graph").to_arcs() == DRAWN.to_arcs()


def test_huge_state_numbers_take_no_room(saved):
    graph = automata.read_openfst(saved("9000000000 4000000000 1 1\n4000000000\n"))
    assert (graph.num_states, language(graph, 1)) == (2, {(0,): 0})


def test_parallel_epsilons_add_up(saved):
    graph = automata.read_openfst(saved("0 1 0 7 0.5\n0 1 0 8 0.5\n1 2 1 9 0.25\n2\n"), keep_outputs=False)
    assert automata.log_total(graph) == pytest.approx(-0.0569, abs=1e-4)


@pytest.mark.parametrize("acceptor", [False, True])
@pytest.mark.parametrize("seed", range(8))
def test_openfst_text_round_trips(tmp_path, acceptor, seed):
    symbols = {"<eps>": 0, "é": 1, '"': 2, "a\u00a0b": 3}
    automata.write_symbols(symbols, tmp_path / "symbols")
    assert automata.read_symbols(tmp_path / "symbols") == symbols
    graph = random_graph("arc list", seed)
    automata.write_openfst(graph, tmp_path / "graph", acceptor, input_symbols=symbols)
    again = automata.read_openfst(tmp_path / "graph", acceptor, input_symbols=symbols)
    assert language(again, 3) == pytest.approx(language(graph, 3), abs=1e-5)


def test_openfst_compiles_what_is_written(tmp_path):
    compiler = pytest.importorskip("pywrapfst").Compiler()
    graph = automata.ctc_graph([2, 1]).replace(initial=np.float32([-np.inf, 0.5, 0.25, -np.inf, -np.inf]))
    automata.write_openfst(graph, tmp_path / "ours")
    compiler.write((tmp_path / "ours").read_text())
    (tmp_path / "theirs").write_text(compiler.compile().print())
    assert language(automata.read_openfst(tmp_path / "theirs"), 3) == pytest.approx(language(graph, 3))


def test_options_that_cannot_be_honoured_are_refused_by_name(tmp_path):
    with pytest.raises(UnsupportedError, match="output_symbols"):
        automata.read_openfst(tmp_path / "graph", acceptor=True, output_symbols={})
    with pytest.raises(UnsupportedError, match="acceptor=True"):
        automata.write_openfst(automata.ctc_graph([5]), tmp_path / "graph", acceptor=True)
    with pytest.raises(InputError, match="'a b' cannot be written"):
        automata.write_symbols({"a b": 1}, tmp_path / "symbols")


def test_the_openfst_tutorial_keeps_its_output_symbols(shared_data):
    folder = shared_data / "automata" / "openfst_tutorial"
    inputs = automata.read_symbols(folder / "isyms.txt")
    outputs = automata.read_symbols(folder / "osyms.txt")
    graph = automata.read_openfst(folder / "text.fst.txt", input_symbols=inputs, output_symbols=outputs)
    best = automata.viterbi(graph, np.zeros((1, 2, 3)), [2])
    assert (best.score[0], best.outputs[0].tolist()) == (-6.5, [outputs["x"], outputs["z"]])


def test_k2s_published_totals_and_gradients(shared_data):
    assert automata.log_total(automata.read_k2(shared_data / "automata" / "k2" / "simple.fsa.txt")) == pytest.approx(
        0.3
    )
    graph = automata.read_k2(shared_data / "automata" / "k2" / "two_paths.fsa.txt")

    def tropical(graph):
        return automata.viterbi(graph, np.zeros((1, 1, 21)), [1]).score[0]

    assert (tropical(graph), automata.log_total(graph)) == pytest.approx((0.2, 0.8444), abs=1e-4)
    graph = graph.replace(weights=np.float32([0.1, 1]), final=np.float32([-np.inf, 0.2, 0.5]))
    for total, expected in [(tropical, [0, 1, 0, 1]), (automata.log_total, [0.2315, 0.7685] * 2)]:
        gradient = jax.grad(total, allow_int=True)(graph)
        np.testing.assert_allclose([*gradient.weights, *gradient.final[1:]], expected, atol=1e-4)


def test_kaldis_arpa_models_give_its_sentence_costs(shared_data):
    folder = shared_data / "automata" / "kaldi_lm"
    sentences = language(read_arpa(folder / "input.arpa"), 4)
    assert (sentences[0, 1], sentences[1, 1, 1, 0]) == pytest.approx((-4.36082, -59.2649), rel=1e-5)
    for name in ["missing_backoffs.arpa", "unused_backoffs.arpa"]:
        assert language(read_arpa(folder / name), 2)[0, 1] == pytest.approx(-4.36082, rel=1e-5)


def test_a_real_lexicon_and_trigram_fit_together(shared_data):
    lexicon = automata.read_lexicon(shared_data / "automata" / "turtle" / "turtle.dic")
    assert lexicon["and"] == [("AE", "N", "T"), ("AH", "N", "T")]
    words = {word.upper(): index for index, word in enumerate(lexicon)}
    model = automata.read_arpa(shared_data / "automata" / "turtle" / "turtle.arpa", words)
    likely, unlikely = (
        automata.log_total(automata.restrict(model, [words[word] for word in text.split()]))
        for text in ("GO FORWARD TEN METERS", "METERS TEN FORWARD GO")
    )
    assert -np.inf < unlikely < likely < 0


I6 = {
    "num_states": [3, 2],
    "edges": [[0, 0, 3], [1, 2, 4], [0, 1, 2], [0, 0, 1]],
    "weights": [0.5, 1.0, 2.0],
    "start_states": [0, 3],
    "end_states": [1, 2, 4],
    "end_state_offsets": [0, 2],
    "weights_are": "costs",
}


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, [np.logaddexp(-0.5, -1), -2]),
        ({"end_state_offsets": [0, 2, 3], "num_states": 5}, [np.logaddexp(-0.5, -1), -2]),
        ({"edges": I6["edges"][:3], "num_edges": [2, 1], "weights_are": "scores"}, [np.logaddexp(0.5, 1), 2]),
        ({"end_states": [2, 4], "end_state_offsets": None}, [-1, -2]),
        ({"end_states": [2, 4], "end_state_offsets": []}, [-1, -2]),
    ],
)
def test_i6_arrays_in_each_of_their_forms(changes, expected):
    totals = automata.forward_backward(automata.from_i6(**I6 | changes), np.zeros((2, 1, 3)), [1, 1]).log_total
    np.testing.assert_allclose(totals, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"end_state_offsets": None}, "3 end states for 2 sequences need end_state_offsets"),
        ({"end_state_offsets": [0, 1, 2]}, "end_state_offsets must be"),
        ({"end_state_offsets": [0, 1]}, "Sequence 1: state 2 is outside its states, 3 to 4"),
        ({"num_states": 4}, "Sequence 1: state 4 is outside"),
        ({"weights": [0, 0, np.nan]}, "Sequence 1: arc 0: the weight must be finite"),
        ({"edges": I6["edges"][:3]}, "need num_edges"),
        ({"num_edges": [1, 2]}, "num_edges disagrees"),
        ({"weights_are": "logs"}, "weights_are must be"),
    ],
)
def test_bad_i6_arrays_are_named(changes, message):
    with pytest.raises(InputError, match=message):
        automata.from_i6(**I6 | changes)


NAME = 'a"\\N&lt;<b>\\'
DRAWN = automata.Automaton.from_arcs([(0, 1, 0, -0.5, 2)], {0: 0}, {1: 1.5})


def test_a_drawing_escapes_names():
    lines = automata.draw(DRAWN, {NAME: 0}, {"word": 2}).splitlines()
    assert r'  0 -> 1 [label="a\"\\N&amp;lt;<b>\\:word/-0.5"]' in lines
    assert '  1 [label="1/1.5", shape=doublecircle]' in lines
    assert r'label="\\x1b[1m\\x00{a}:2' in automata.draw(DRAWN, {"\x1b[1m\0{a}": 0})


@pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")
def test_a_notebook_shows_names_as_they_are():
    picture = ElementTree.fromstring(automata.draw(DRAWN, {NAME: 0})._repr_svg_())
    assert f"{NAME}:2/-0.5" in picture.itertext()
