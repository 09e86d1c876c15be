import jax
import numpy as np
import pytest

from jaxprefix import automata
from tests.automata.references import COLUMNS, random_graph, scored_paths

LENGTHS = [5, 3, 1, 0]


def assert_is_a_best_path(graph, scores, best, b):
    found = list(scored_paths(graph, scores))
    top = max((path[-1] for path in found), default=-np.inf)
    np.testing.assert_allclose(best.score[b], top, atol=1e-5)
    length = len(scores) if found else 0
    assert (best.labels[b, length:] == -1).all()
    assert (best.states[b, length:] == -1).all()
    winners = [[(graph.labels[i], graph.targets[i]) for i in path] for _, path, _, score in found if score > top - 1e-5]
    assert list(zip(best.labels[b, :length], best.states[b, :length], strict=True)) in (winners or [[]])


@pytest.mark.parametrize("kind", ["banded", "arc list", "dense"])
@pytest.mark.parametrize("ties", [False, True])
def test_it_finds_the_best_enumerated_path(kind, ties):
    for seed in range(8):
        graphs = [random_graph(kind, 4 * (seed + b)) for b in range(4)]
        scores = np.random.default_rng(seed).normal(size=(4, 5, COLUMNS))
        if ties:
            graphs = [graph.replace(weights=0 * graph.weights) for graph in graphs]
            scores = scores.round()
        best = jax.device_get(automata.viterbi(automata.stack(graphs), scores, LENGTHS, low_memory=ties))
        for b, length in enumerate(LENGTHS):
            assert_is_a_best_path(graphs[b], scores[b, :length], best, b)
    shared = jax.device_get(automata.viterbi(graphs[0], scores, LENGTHS))
    for b, length in enumerate(LENGTHS):
        assert_is_a_best_path(graphs[0], scores[b, :length], shared, b)


def test_tied_predecessors_give_one_of_the_best_paths():
    best = automata.viterbi(automata.ctc_graph([1, 2]), [[[-1, 0, -1], [0, 0, -5], [-5, -5, 0]]], [3])
    assert best.score[0] == 0
    assert best.labels[0].tolist() in ([1, 0, 2], [1, 1, 2])


def test_segments_outputs_and_the_gradient_follow_the_path():
    frames = [0, 2, 2, 0, 2, 1, 1]
    graph = automata.ctc_graph([2, 2, 1])
    scores = np.float32(np.eye(3)[[[*frames, 0]] * 2])
    best = automata.viterbi(graph, scores, [7, 3])
    assert best.outputs[0].tolist() == [0, 1, 0, 0, 2, 3, 0, 0]
    assert [segment[:4] for segment in best.segments(0)] == [
        (0, 1, 0, 0),
        (1, 3, 2, 1),
        (3, 4, 0, 0),
        (4, 5, 2, 2),
        (5, 7, 1, 3),
    ]
    assert (best.score[1], best.segments(1)) == (-np.inf, [])
    gradient = jax.grad(lambda x: automata.viterbi(graph, x, [7, 3]).score.sum())(scores)
    np.testing.assert_array_equal(gradient[0, :7], scores[0, :7])
    assert gradient.sum() == 7
