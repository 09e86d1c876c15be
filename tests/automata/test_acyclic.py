import jax
import numpy as np
import pytest

from jaxprefix import automata
from jaxprefix.errors import InputError
from tests.automata.references import enumerated


def random_acyclic(seed):
    random = np.random.default_rng(seed)
    pairs = random.permutation(6)[np.sort([random.choice(6, 2, replace=False) for _ in range(10)])]
    weights = random.normal(0, 1000 if seed % 2 else 1, 10)
    ends = ({state: random.normal() for state in random.choice(6, 2)} for _ in range(2))
    return automata.Automaton.from_arcs(
        [(*pair, 0, weight) for pair, weight in zip(pairs, weights, strict=True)], *ends
    )


def test_totals_and_gradients_equal_the_enumerated_paths():
    graphs = [random_acyclic(seed) for seed in range(30)]
    stack = automata.stack(graphs)
    totals, pullback = jax.vjp(
        lambda w, i, f: automata.log_total(stack.replace(weights=w, initial=i, final=f)),
        stack.weights,
        stack.initial,
        stack.final,
    )
    gradients = jax.device_get(pullback(np.full(30, -2, np.float32)))
    assert 0 < np.isinf(totals).sum() < 15
    for b, graph in enumerate(graphs):
        by_length = [enumerated(graph, np.zeros((length, 1))) for length in range(6)]
        total = np.logaddexp.reduce([result[0] for result in by_length])
        np.testing.assert_allclose(totals[b], total, rtol=1e-6, atol=1e-6)
        for index, gradient in enumerate(gradients, 2):
            expected = sum(np.exp(x[0] - total) * x[index] if x[0] > -np.inf else x[index] for x in by_length)
            np.testing.assert_allclose(
                gradient[b], -2 * np.pad(expected, (0, gradient.shape[1] - len(expected))), atol=1e-5
            )


def test_a_trie_sums_its_distinct_strings_under_jit():
    graph, ends = automata.trie([[5, 6], [5], [5, 7], [], [5, 6]])
    assert (ends, graph.labels.tolist()) == ([2, 1, 3, 0, 2], [5, 6, 7])
    total = jax.jit(automata.log_total)(graph.replace(weights=np.log([0.5, 0.25, 0.125])))
    assert total == pytest.approx(np.log(1 + 0.5 + 0.125 + 0.0625))


def test_a_cycle_is_named_or_under_jit_gives_nan():
    graph = automata.Automaton.from_arcs([(0, 1, 0), (1, 2, 0), (2, 1, 0)], {0: 0}, {2: 0})
    with pytest.raises(InputError, match="the graph has the cycle 1 -> 2 -> 1"):
        automata.log_total(graph)
    assert np.isnan(jax.jit(automata.log_total)(graph))
