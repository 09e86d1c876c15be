"""Second derivatives, expected costs and entropies, against the moments of enumerated paths."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxprefix import automata
from jaxprefix.errors import InputError
from tests.automata.references import COLUMNS, path_counts, random_graph, recursed
from tests.automata.test_acyclic import random_acyclic
from tests.automata.test_full_sum import COTANGENT, LENGTHS, LOOP, random_scores

long = functools.partial(pytest.param, marks=pytest.mark.long)


def inner(first, second):
    return sum(jnp.vdot(x, y) for x, y in zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True))


def forward_over_reverse(function, point, direction):
    return jax.jvp(jax.grad(function), (point,), (direction,))[1]


def reverse_over_reverse(function, point, direction):
    return jax.grad(lambda point: inner(jax.grad(function)(point), direction))(point)


def reverse_over_forward(function, point, direction):
    return jax.grad(lambda point: jax.jvp(function, (point,), (direction,))[1])(point)


def inside_a_scan(function, point, direction):
    """JAX drops custom derivative rules from a scan that it has differentiated once."""

    def scanned(point):
        return jax.lax.map(lambda scale: function(jax.tree.map(lambda x: scale * x, point)), jnp.ones(1))[0]

    return forward_over_reverse(scanned, point, direction)


def terms_of(graph, scores):
    return scores, graph.weights, graph.initial, graph.final


def weighted(graph, terms):
    return graph.replace(weights=terms[-3], initial=terms[-2], final=terms[-1])


def random_like(terms, seed):
    random = np.random.default_rng(seed)
    return tuple(np.float32(random.normal(size=x.shape)) for x in terms)


def moments(graph, scores, value_of):
    """Each sequence's mean of a path's value, and its covariance with each term's count, weighted by COTANGENT."""
    means = np.zeros(len(scores))
    covariances = [np.zeros(x.shape) for x in terms_of(graph, scores)]
    for b, length in enumerate(LENGTHS):
        logprobs, counts = path_counts(graph, scores[b], length)
        values = value_of(b, logprobs, counts)
        means[b] = np.exp(logprobs) @ values
        deviations = COTANGENT[b] * np.exp(logprobs) * (values - means[b])
        for total, count in zip([covariances[0][b], *covariances[1:]], counts, strict=True):
            total += np.tensordot(deviations, count, 1)
    return means, covariances


def along(direction, b, logprobs, counts):
    rows = direction[0][b], *direction[1:]
    return sum(np.tensordot(count, row, row.ndim) for count, row in zip(counts, rows, strict=False))


def assert_close(got, expected, tolerance=1e-4):
    for x, y in zip(got, expected, strict=True):
        np.testing.assert_allclose(x, y, rtol=tolerance, atol=tolerance, equal_nan=False)


@functools.partial(jax.jit, static_argnames=["mode", "leak", "low_memory"])
def hessian_product(graph, scores, lengths, direction, mode, **options):
    def total(terms):
        totals = automata.forward_backward(weighted(graph, terms), terms[0], lengths, **options).log_total
        return jnp.where(totals > -jnp.inf, totals, 0) @ COTANGENT[: len(lengths)]

    return mode(total, terms_of(graph, scores), direction)


@pytest.mark.parametrize(
    ("kind", "mode"),
    [
        ("banded", forward_over_reverse),
        ("dense", reverse_over_reverse),
        long("banded", reverse_over_reverse),
        long("arc list", reverse_over_forward),
        long("arc list", inside_a_scan),
        long("dense by state", inside_a_scan),
        long("sparse", forward_over_reverse),
        long("sparse by state", reverse_over_reverse),
    ],
)
def test_the_hessian_of_the_total_is_the_covariance_of_the_paths(kind, mode):
    for seed, deviation in enumerate([1, 10, 30, 1000]):
        graph = random_graph(kind, seed)
        scores = random_scores(seed, deviation)
        direction = random_like(terms_of(graph, scores), seed)
        _, expected = moments(graph, scores, functools.partial(along, direction))
        assert_close(hessian_product(graph, scores, LENGTHS, direction, mode), expected)


@pytest.mark.long
@pytest.mark.parametrize("kind", ["banded", "sparse by state"])
@pytest.mark.parametrize("mode", [forward_over_reverse, reverse_over_reverse])
def test_second_derivatives_with_the_leak_and_low_memory_equal_differences_in_float64(kind, mode):
    for seed, deviation in enumerate([1, 15, 300]):
        graph = random_graph(kind, 4 + seed)
        scores = np.float32(np.random.default_rng(seed).normal(0, deviation, (1, 60, COLUMNS)))
        terms = terms_of(graph, scores)
        direction = random_like(terms, seed)
        gradients = []
        for step in (1e-5, -1e-5):
            moved = [np.float64(x) + step * np.float64(v) for x, v in zip(terms, direction, strict=True)]
            gradients.append(recursed(weighted(graph, moved), moved[0][0], leak=0.1)[1:])
        expected = [COTANGENT[0] * (up - down) / 2e-5 for up, down in zip(*gradients, strict=True)]
        got = hessian_product(graph, scores, np.array([60]), direction, mode, leak=0.1, low_memory=True)
        assert_close([got[0][0], *got[1:]], expected, tolerance=5e-4)


@pytest.mark.parametrize(
    ("mode", "classes"),
    [(forward_over_reverse, 4), long(reverse_over_reverse, 40), long(reverse_over_forward, 4), long(inside_a_scan, 4)],
)
def test_hessian_products_of_ctc_agree_with_optax(mode, classes):
    random = np.random.default_rng(0)
    logits, direction = np.float32(random.normal(size=(2, 4, 70, classes)))
    logits[1] *= 5
    logits[2] = -0.001 * np.arange(classes)  # Mantissas grow fastest where all paths are nearly alike.
    paddings = random.random((4, 70)) < 0.1
    paddings[3, 2:] = True  # No alignment fits.
    labels = random.integers(1, 4, (4, 23))

    def ours(x):
        return automata.ctc_loss(x, paddings, labels, 0 * labels, zero_infinity=True) @ COTANGENT

    def theirs(x):
        return optax.ctc_loss(x, np.float32(paddings), labels, np.zeros(labels.shape))[:3] @ COTANGENT[:3]

    expected = jax.jit(functools.partial(forward_over_reverse, theirs))(logits, direction)
    logits = np.where(paddings[..., None], np.nan, logits)
    assert_close([jax.jit(functools.partial(mode, ours))(logits, direction)], [expected], tolerance=3e-4)


@pytest.mark.long
def test_lfmmi_has_the_second_derivative_of_its_two_totals():
    denominator = random_graph("dense", 0)
    numerator = automata.ctc_graph([1, 2])
    scores = np.float32(np.random.default_rng(0).normal(size=(4, 5, COLUMNS)))
    direction = random_like([scores], 0)

    def loss(x):
        return automata.lfmmi_loss(x, LENGTHS, numerator, denominator, zero_infinity=True)[:2] @ COTANGENT[:2]

    everything, accepted = (
        moments(g, scores, functools.partial(along, direction))[1] for g in (denominator, numerator)
    )
    got = jax.jit(functools.partial(forward_over_reverse, loss))(scores, direction[0])
    assert np.abs(accepted[0][:2]).max() > 0.01
    assert_close([got[:2]], [(everything[0] - accepted[0])[:2]])


@pytest.mark.parametrize("mode", [reverse_over_reverse, long(forward_over_reverse), long(inside_a_scan)])
def test_the_hessian_of_an_acyclic_total_is_the_covariance_of_its_paths(mode):
    graphs = [random_acyclic(seed) for seed in range(30)]
    stack = automata.stack(graphs)
    terms = stack.weights, stack.initial, stack.final
    direction = random_like(terms, 0)
    got = jax.jit(functools.partial(mode, lambda x: automata.log_total(weighted(stack, x)).sum()))(terms, direction)
    for b, graph in enumerate(graphs):
        by_length = [path_counts(graph, np.zeros((5, 1)), length)[1][1:] for length in range(6)]
        counts = np.concatenate([np.concatenate(parts, axis=1) for parts in by_length])
        sizes = len(graph.weights), graph.num_states, graph.num_states
        point, step, product = (
            np.concatenate([np.asarray(x)[b, :size] for x, size in zip(each, sizes, strict=True)])
            for each in (terms, direction, got)
        )
        path_scores = counts @ np.nan_to_num(point, neginf=0)
        probabilities = np.exp(path_scores - np.logaddexp.reduce(path_scores, initial=-np.inf))
        values = counts @ step
        assert_close([product], [(probabilities * (values - probabilities @ values)) @ counts])


@functools.partial(jax.jit, static_argnames="function")
def values_and_gradients(function, graph, scores, *costs):
    def run(terms, *costs):
        return function(weighted(graph, terms), terms[0], LENGTHS, *costs)

    values, pullback = jax.vjp(run, terms_of(graph, scores), *costs)
    return values, *pullback(COTANGENT)


@pytest.mark.parametrize("kind", ["arc list", long("banded"), long("dense"), long("sparse by state")])
def test_an_expected_cost_and_its_gradients_equal_the_enumerated_paths(kind):
    for seed, deviation in enumerate([1, 10, 30, 1000]):
        graph = random_graph(kind, seed)
        scores = random_scores(seed, deviation)
        (costs,) = random_like([scores], seed)
        means, covariances = moments(graph, scores, functools.partial(along, [costs]))
        costs[~np.isfinite(scores)] = np.nan
        values, gradients, by_costs = values_and_gradients(automata.expected_cost, graph, scores, costs)
        assert_close([values, *gradients], [means, *covariances])
        for b, length in enumerate(LENGTHS):
            logprobs, counts = path_counts(graph, scores[b], length)
            assert_close([by_costs[b]], [COTANGENT[b] * np.tensordot(np.exp(logprobs), counts[0], 1)])


@pytest.mark.parametrize("kind", ["banded", long("arc list"), long("dense by state"), long("sparse")])
def test_the_entropy_and_its_gradients_equal_the_enumerated_paths(kind):
    for seed, deviation in enumerate([1, 10, 30, 1000]):
        graph = random_graph(kind, seed)
        scores = random_scores(seed, deviation)
        means, covariances = moments(graph, scores, lambda b, logprobs, counts: -logprobs)
        values, gradients = values_and_gradients(automata.entropy, graph, scores)
        assert_close([values, *gradients], [means, *covariances])


@pytest.mark.long
@pytest.mark.parametrize("function", ["entropy", "expected_cost"])
@pytest.mark.usefixtures("optimized")
def test_long_inputs_with_a_large_offset_stay_accurate(function):
    """On a loop the frames are independent, so the softmax of each gives the answer and its derivatives."""
    scores, costs, direction = np.float32(np.random.default_rng(0).normal(size=(3, 1, 3000, 3)))
    scores += 1000
    costs += 1000

    def ours(x):
        if function == "entropy":
            return automata.entropy(LOOP, x, [3000], low_memory=True)[0]
        return automata.expected_cost(LOOP, x, [3000], costs, low_memory=True)[0] - 3e6

    def plain(x):
        logprobs = jax.nn.log_softmax(x[..., ::2])
        return jnp.sum(jnp.exp(logprobs) * (-logprobs if function == "entropy" else costs[..., ::2] - 1000))

    value, gradient = jax.value_and_grad(ours)(scores)
    np.testing.assert_allclose(value, plain(scores), atol=0.01 if function == "entropy" else 1e-5 * 3e6)
    assert_close([gradient], [jax.grad(plain)(scores)])
    second = forward_over_reverse(ours, scores, direction)
    assert_close([second], [forward_over_reverse(plain, scores, direction)])


def test_costs_of_another_shape_are_refused():
    with pytest.raises(InputError, match=r"costs must have the shape of scores, \(1, 2, 3\)"):
        automata.expected_cost(LOOP, np.zeros((1, 2, 3)), [2], np.zeros((1, 2)))


@pytest.mark.long
def test_a_third_derivative_of_ctc_agrees_with_optax():
    random = np.random.default_rng(0)
    logits, direction = np.float32(random.normal(size=(2, 2, 48, 4)))
    logits[1] = -0.001 * np.arange(4)  # Mantissas grow fastest where all paths are nearly alike.
    labels = random.integers(1, 4, (2, 15))

    def third_derivative(loss):
        def total(x):
            return loss(x, np.zeros((2, 48)), labels, np.zeros(labels.shape)).sum()

        def hessian_product(x):
            return forward_over_reverse(total, x, direction)

        return jax.jit(lambda x: jax.jvp(hessian_product, (x,), (direction,))[1])(logits)

    assert_close([third_derivative(automata.ctc_loss)], [third_derivative(optax.ctc_loss)], tolerance=1e-3)
