"""Intersection, and the maps through which a built graph's weights follow those of its originals."""

import jax
import numpy as np
import pytest

from jaxprefix import automata
from jaxprefix.automata import Automaton
from jaxprefix.errors import InputError
from tests.automata.references import enumerated, language, random_graph

MODEL = automata.estimate_ngram([[1, 2, 2], [2, 1], [1]], order=2)
BUILDERS = {
    "ctc": lambda one, other: automata.ctc_graph(automata.intersect(one, other), blank_id=3),
    "hmm": lambda one, other: automata.hmm_graph(automata.intersect(automata.restrict(one, [0, 1]), other), 2, 0.25),
    "nested": lambda one, other: automata.intersect(automata.hmm_graph(one), automata.hmm_graph(other, 1, 0.1)),
}


def weights_of(graph):
    return np.concatenate([graph.weights, graph.initial, graph.final], axis=-1)


def redrawn(graph, seed):
    """The graph with other weights, and with every state final."""
    random = np.random.default_rng(seed)
    weights, initial, final = (random.normal(size=x.shape) for x in (graph.weights, graph.initial, graph.final))
    return graph.replace(weights=weights, initial=graph.initial + initial, final=final)


@pytest.mark.parametrize("seed", range(0, 32, 4))
def test_an_intersection_multiplies_the_weights_of_each_label_sequence(seed):
    first = random_graph("dense", seed)
    second = random_graph("arc list", seed + 100)
    other = language(second, 3)
    expected = {labels: weight + other[labels] for labels, weight in language(first, 3).items() if labels in other}
    both = automata.intersect(first, second)
    assert language(both, 3) == pytest.approx(expected, abs=1e-5)
    is_arc = both.labels >= 0
    for graph, arcs in zip([first, second], both.origins.arcs, strict=True):
        np.testing.assert_array_equal(graph.labels[arcs[is_arc]], both.labels[is_arc])


def test_graphs_with_nothing_in_common_have_an_empty_intersection():
    one = automata.trie([[1]])[0]
    for other in (automata.trie([[2]])[0], Automaton.from_arcs([(0, 1, 1)], {}, {1: 0})):
        assert not language(automata.hmm_graph(automata.intersect(one, other)), 2)


@pytest.mark.parametrize("build", BUILDERS.values(), ids=BUILDERS)
def test_reweighting_equals_building_again(build):
    pairs = [(random_graph("dense", 4 * seed), random_graph("dense", 4 * seed + 40)) for seed in range(6)]
    changed = [(redrawn(one, seed), redrawn(other, seed + 10)) for seed, (one, other) in enumerate(pairs)]
    graphs = [build(*pair) for pair in pairs]
    expected = [build(*pair) for pair in changed]
    for graph, pair, rebuilt in zip(graphs, changed, expected, strict=True):
        np.testing.assert_allclose(weights_of(graph.reweighted(*pair)), weights_of(rebuilt), atol=1e-5)
    originals = [automata.stack(each) for each in zip(*changed, strict=True)]
    reweighted = automata.stack(graphs).reweighted(*originals)
    np.testing.assert_allclose(weights_of(reweighted), weights_of(automata.stack(expected)), atol=1e-5)


def test_a_language_model_is_trained_through_lfmmi():
    transcripts = [[1, 2], [2, 1]]
    scores = np.float32(np.random.default_rng(0).normal(size=(2, 4, 3)))

    def build(model):
        numerators = [automata.ctc_graph(automata.restrict(model, tokens)) for tokens in transcripts]
        return numerators, automata.ctc_graph(model)

    def exact_loss(weights):
        numerators, denominator = build(MODEL.replace(weights=weights))
        totals = [enumerated(denominator, x)[0] - enumerated(g, x)[0] for g, x in zip(numerators, scores, strict=True)]
        return sum(totals)

    def through_the_maps(weights, numerators, denominator):
        model = MODEL.replace(weights=weights)
        return automata.lfmmi_loss(scores, [4, 4], numerators.reweighted(model), denominator.reweighted(model)).sum()

    def through_the_builders(weights):
        numerators, denominator = build(MODEL.replace(weights=weights))
        return automata.lfmmi_loss(scores, [4, 4], automata.stack(numerators), denominator).sum()

    steps = 0.01 * np.eye(len(MODEL.weights))
    expected = [(exact_loss(MODEL.weights + step) - exact_loss(MODEL.weights - step)) / 0.02 for step in steps]
    numerators, denominator = build(MODEL)
    gradient = jax.jit(jax.grad(through_the_maps))(MODEL.weights, automata.stack(numerators), denominator)
    np.testing.assert_allclose(gradient, expected, atol=1e-4)
    with jax.checking_leaks():
        np.testing.assert_allclose(jax.jit(jax.grad(through_the_builders))(MODEL.weights), expected, atol=1e-4)


def test_replacing_weights_makes_an_original_and_keeps_the_pytree():
    graph = automata.restrict(MODEL, [1, 2])
    scaled = graph.replace(weights=graph.weights / 2)
    assert jax.tree.structure(scaled) == jax.tree.structure(graph)
    reweighted = automata.ctc_graph(scaled).reweighted(graph)
    np.testing.assert_array_equal(weights_of(reweighted), weights_of(automata.ctc_graph(graph)))
    with pytest.raises(InputError, match="weights were replaced"):
        scaled.reweighted(MODEL)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: MODEL.reweighted(MODEL), "was not built from other graphs"),
        (lambda: automata.intersect(MODEL, MODEL).reweighted(MODEL), "has 2 originals, but 1 were given"),
        (lambda: automata.ctc_graph(MODEL).reweighted(automata.ctc_graph([1, 2])), "Original 0 had 5 arcs and 3 st"),
        (lambda: automata.ctc_graph(MODEL).reweighted(automata.stack([MODEL])), "Original 0 is a stack of 1"),
        (lambda: automata.intersect(MODEL, automata.stack([MODEL])), "A single graph is needed"),
        (lambda: jax.jit(automata.ctc_graph)(MODEL), "Build the graph outside jax.jit"),
        (lambda: jax.jit(lambda x: automata.restrict(MODEL, MODEL.replace(final=x)))(MODEL.final), "are traced"),
    ],
)
def test_a_mistake_is_named(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_the_wrong_original_under_jit_gives_nan():
    graph = jax.jit(Automaton.reweighted)(automata.ctc_graph(MODEL), automata.ctc_graph([1, 2]))
    assert np.isnan(graph.weights).all()
