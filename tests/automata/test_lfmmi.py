import json
from pathlib import Path

import jax
import numpy as np
import pytest

from jaxprefix import automata
from tests.automata.references import recursed


@pytest.fixture(scope="module")
def wsj(shared_data):
    return {name: shared_data / "automata" / "wsj_lfmmi" / f"{name}_fsm_wsj.txt" for name in ("num", "den")}


@pytest.mark.parametrize(("name", "expected"), [("den", -7.589755), ("num", -7.839933)])
@pytest.mark.usefixtures("optimized")
def test_the_wsj_graphs_have_their_known_totals(wsj, name, expected):
    total = automata.forward_backward(automata.read_openfst(wsj[name]), np.zeros((1, 300, 84)), [300]).log_total
    np.testing.assert_allclose(total, [expected], atol=2e-5)


@pytest.mark.parametrize(("name", "length"), [("den", 20), ("num", 200)])
def test_openfst_agrees_on_the_wsj_graphs(wsj, name, length):
    fst = pytest.importorskip("pywrapfst")

    def compiled(text, arc_type):
        compiler = fst.Compiler(arc_type=arc_type)
        compiler.write(text)
        return compiler.compile()

    def openfst_total(scores, arc_type):
        frames = "".join(f"{t} {t + 1} {k + 1} {k + 1} {-x:.9g}\n" for (t, k), x in np.ndenumerate(scores))
        lattice = fst.compose(
            compiled(f"{frames}{length}\n", arc_type), compiled(wsj[name].read_text(), arc_type).arcsort()
        )
        return -float(fst.shortestdistance(lattice, delta=1e-12, reverse=True)[lattice.start()])

    graph = automata.read_openfst(wsj[name])
    scores = np.float32(np.random.default_rng(0).normal(size=(2, length, 84)))
    scores[1] *= 30
    for run, arc_type in [(automata.forward_backward, "log64"), (automata.viterbi, "standard")]:
        np.testing.assert_allclose(
            run(graph, scores, [length] * 2)[0], [openfst_total(x, arc_type) for x in scores], rtol=3e-6, atol=2e-5
        )


@pytest.mark.usefixtures("optimized")
def test_an_utterance_too_short_for_its_numerator_drops_out(wsj):
    numerator, denominator = (automata.read_openfst(wsj[name]) for name in ("num", "den"))
    scores = np.float32(np.random.default_rng(0).normal(size=(2, 166, 84)))
    lengths = np.array([165, 166])
    losses, pullback = jax.vjp(lambda x: automata.lfmmi_loss(x, lengths, numerator, denominator), scores)
    (gradient,) = pullback(np.ones(2, np.float32))
    assert losses[0] == np.inf
    assert not gradient[0].any()
    assert (automata.viterbi(numerator, scores, lengths).labels[0] == -1).all()
    everything = recursed(denominator, scores[1])
    accepted = recursed(numerator, scores[1])
    np.testing.assert_allclose(losses[1], everything[0] - accepted[0], rtol=1e-5)
    np.testing.assert_allclose(gradient[1], everything[1] - accepted[1], atol=1e-5)


def test_flashlights_asg_loss_and_its_gradients(shared_data):
    case = json.loads((shared_data / "ctc_known" / "asg.json").read_text())
    scores = np.float32(case["scores"])
    start = 6
    everything = automata.Automaton.from_arcs(
        [(i, j, j) for i in range(7) for j in range(6)], {start: 0}, dict.fromkeys(range(6), 0)
    )
    targets = automata.stack([automata.hmm_graph(labels) for labels in case["labels"]])
    # The label that each arc of a target follows, or the start.
    before = np.array(
        [
            [[start, *labels, *[0] * 8][state] for state in row]
            for labels, row in zip(case["labels"], targets.sources, strict=True)
        ]
    )
    targets = targets.replace(final=np.where(targets.final > -np.inf, 0, -np.inf))

    def loss(scores, transitions):
        numerators = targets.replace(weights=transitions[before, targets.labels])
        losses = automata.lfmmi_loss(scores, [5] * 3, numerators, everything.replace(weights=transitions.ravel()))
        return losses.sum(), losses

    (by_scores, by_transitions), losses = jax.grad(loss, (0, 1), has_aux=True)(scores, np.zeros((7, 6), np.float32))
    np.testing.assert_allclose(losses, case["loss"], atol=2e-4)
    np.testing.assert_allclose(by_scores, case["grad_scores"], atol=1e-4)
    np.testing.assert_allclose(by_transitions[:6].T, case["grad_transitions"], atol=1e-4)


@pytest.mark.parametrize("topology", [automata.ctc_graph, automata.hmm_graph])
def test_restricted_numerators_never_give_a_negative_loss(topology):
    # "a b" can spell x y z in two ways, which must count once.
    lexicon = {"a": [["x"], ["x", "y"]], "b": [["y", "z"], ["z"]]}
    phones = {"x": 1, "y": 2, "z": 3, "sil": 4}
    spoken = [automata.pronounce(words, lexicon, phones, silence="sil") for words in (["a", "b"], ["b"])]
    model = automata.estimate_ngram(spoken, order=3)
    numerators = automata.stack([topology(automata.restrict(model, graph)) for graph in spoken])
    for confidence in [0, 5, 50, 1000]:
        scores = confidence * np.eye(5)[[[1, 1, 2, 3, 3], [4, 2, 2, 3, 4]]] + np.random.default_rng(0).normal(
            size=(2, 5, 5)
        )
        losses = automata.lfmmi_loss(scores, [5, 5], numerators, topology(model))
        assert (losses >= 0).all()
        assert (losses < 1e-3).all() if confidence >= 50 else (losses > 0).all()


def test_the_leak_applies_to_the_denominator_and_zero_infinity_to_the_impossible():
    numerator = automata.hmm_graph([0, 1])
    denominator = automata.hmm_graph(automata.estimate_ngram([[0, 1], [1]]))
    scores = np.random.default_rng(0).normal(size=(2, 6, 2))
    losses = automata.lfmmi_loss(scores, [6, 1], numerator, denominator, zero_infinity=True, leak=0.1)
    expected = recursed(denominator, scores[0], leak=0.1)[0] - recursed(numerator, scores[0])[0]
    np.testing.assert_allclose(losses, [expected, 0], atol=1e-5)


def test_the_manuals_example_runs():
    manual = (Path(__file__).parents[2] / "docs" / "automata.md").read_text("utf-8")
    names = {}
    exec(manual.split("```python\n")[1].split("```")[0], names)
    assert [segment.label for segment in names["best"].segments(0) if segment.label] == [1, 2, 2]
    assert np.isfinite(names["gradient"]).all()
