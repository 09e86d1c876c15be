import functools
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxprefix import automata
from jaxprefix.automata import scaled
from jaxprefix.automata.exact import Options
from jaxprefix.errors import InputError
from tests.automata.references import COLUMNS, KINDS, enumerated, random_graph, recursed

LENGTHS = np.array([5, 3, 1, 0])
COTANGENT = np.array([2, -1, 0.5, 3], np.float32)
LOOP = automata.Automaton.from_arcs([(0, 0, 0), (0, 0, 2)], {0: 0}, {0: 0})


@functools.partial(jax.jit, static_argnames=["leak", "low_memory"])
def differentiate(graph, scores, lengths, cotangent, **options):
    """The totals, the posteriors, and the gradients to the scores and to the three kinds of weight."""

    def run(scores, weights, initial, final):
        return automata.forward_backward(
            graph.replace(weights=weights, initial=initial, final=final), scores, lengths, **options
        )

    total, pullback, posteriors = jax.vjp(run, scores, graph.weights, graph.initial, graph.final, has_aux=True)
    return total, posteriors, *pullback(cotangent)


def random_scores(seed, deviation):
    random = np.random.default_rng(seed)
    scores = np.float32(deviation * random.normal(size=(4, 5, COLUMNS)))
    scores[random.random(scores.shape) < 0.1] = -np.inf
    scores[np.arange(5) >= LENGTHS[:, None]] = np.nan
    return scores


def assert_matches(reference, graphs, graph, scores, lengths=LENGTHS, **options):
    cotangent = COTANGENT[: len(lengths)]
    total, posteriors, by_scores, *by_weights = map(
        np.asarray, differentiate(graph, scores, lengths, cotangent, **options)
    )
    expected_weights = [np.zeros((len(lengths), x.shape[-1])) for x in by_weights]
    for b, length in enumerate(lengths):
        expected_total, expected, *parts = reference(graphs[b], scores[b, :length])
        np.testing.assert_allclose(total[b], expected_total, rtol=2e-6, atol=1e-5)
        np.testing.assert_allclose(posteriors[b, :length], expected, atol=1e-5)
        np.testing.assert_allclose(by_scores[b, :length], cotangent[b] * expected, atol=2e-5)
        assert not posteriors[b, length:].any()
        assert not by_scores[b, length:].any()
        for rows, part in zip(expected_weights, parts, strict=True):
            rows[b, : len(part)] = cotangent[b] * part
    for got, rows in zip(by_weights, expected_weights, strict=True):
        np.testing.assert_allclose(got, rows if graph.is_stack else rows.sum(0), rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_a_shared_graph_equals_its_enumerated_paths(kind):
    for seed, deviation in enumerate([1, 3, 30, 1000]):
        graph = random_graph(kind, seed)
        assert f"layout={kind.removesuffix(' by state')}" in repr(graph)
        assert_matches(enumerated, [graph] * 4, graph, random_scores(seed, deviation))


@pytest.mark.parametrize("kinds", [["banded"] * 4, ["banded", "arc list", "dense", "dense by state"]])
def test_a_stack_equals_its_enumerated_paths(kinds):
    for seed in range(12):
        graphs = [random_graph(kind, 16 * seed + 4 * b) for b, kind in enumerate(kinds)]
        assert_matches(enumerated, graphs, automata.stack(graphs), random_scores(seed, [1, 30, 1000][seed % 3]))


@pytest.mark.parametrize(("kind", "low_memory"), [("banded", True), ("dense", False), ("sparse by state", True)])
def test_the_leak_and_low_memory_equal_the_textbook_recursion(kind, low_memory):
    for seed, deviation in enumerate([1, 300]):
        graph = random_graph(kind, 4 + seed)
        scores = np.random.default_rng(seed).normal(0, deviation, (2, 23, COLUMNS))
        reference = functools.partial(recursed, leak=0.1)
        lengths = np.array([23, 10])
        assert_matches(reference, [graph] * 2, graph, np.float32(scores), lengths, leak=0.1, low_memory=low_memory)


@pytest.mark.parametrize("kind", ["banded", "arc list"])
def test_scores_may_have_more_columns_than_the_graph_reads(kind):
    graph = random_graph(kind, 1)
    unread = np.full((4, 5, 20), 50, np.float32)
    assert_matches(enumerated, [graph] * 4, graph, np.concatenate([random_scores(0, 3), unread], -1))


def test_low_memory_grows_with_the_square_root_of_the_frames():
    graph = automata.ctc_graph(np.arange(2000) % 2 + 1)

    def scratch(frames):
        run = jax.jit(lambda x: automata.forward_backward(graph, x, np.array([frames]), low_memory=True))
        return run.lower(jnp.zeros((1, frames, 3))).compile().memory_analysis().temp_size_in_bytes

    assert scratch(10_000) < 11 * scratch(100)


@pytest.mark.parametrize("kind", ["dense", "sparse by state"])
def test_the_scaled_pass_trusts_mild_scores_and_nothing_that_is_wrong(kind):
    graph = random_graph(kind, 0)
    deviations = np.geomspace(1, 300, 24)
    scores = np.float32(np.random.default_rng(0).normal(size=(24, 60, COLUMNS)) * deviations[:, None, None])
    result, trusted = jax.jit(scaled.attempt, static_argnums=3)(graph, scores, np.full(24, 60), Options(0, False))
    errors = np.array(
        [np.abs(got - recursed(graph, x)[1]).max() for got, x in zip(np.asarray(result.scores), scores, strict=True)]
    )
    assert trusted[deviations < 3].all()
    assert errors[np.asarray(trusted)].max() < 1e-5
    assert not (errors < 1e-4).all()


@pytest.mark.parametrize("kind", ["arc list", "sparse by state"])
@pytest.mark.usefixtures("optimized")
def test_long_inputs_stay_accurate(kind):
    graph = random_graph(kind, 0)
    scores = np.float32(np.random.default_rng(0).normal(size=(2, 5000, COLUMNS)) * np.array([2, 1000])[:, None, None])
    result = automata.forward_backward(graph, scores, [5000, 5000])
    for b in range(2):
        total, posteriors, *_ = recursed(graph, scores[b])
        np.testing.assert_allclose(result.log_total[b], total, rtol=1e-5)
        np.testing.assert_allclose(result.posteriors[b], posteriors, atol=1e-4)


@pytest.mark.parametrize("kind", ["banded", "dense"])
def test_vmap_equals_a_loop(kind):
    graph = random_graph(kind, 0)
    scores = np.stack([random_scores(0, 1), random_scores(1, 300)])
    mapped = jax.vmap(differentiate, (None, 0, None, None))(graph, scores, LENGTHS, COTANGENT)
    for i in range(2):
        for got, expected in zip(mapped, differentiate(graph, scores[i], LENGTHS, COTANGENT), strict=True):
            np.testing.assert_allclose(got[i], expected, rtol=1e-5, atol=1e-5)


@pytest.mark.long
def test_a_sharded_batch_gives_the_same_results():
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
    root = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    subprocess.run([sys.executable, "-m", "tests.automata.sharded"], env=environment, cwd=root, check=True)


@pytest.mark.parametrize("kind", ["banded", "arc list", "dense", "sparse"])
@pytest.mark.parametrize("low_memory", [False, True])
def test_every_kernel_lowers_for_accelerators(kind, low_memory):
    @jax.jit
    def run(graph, scores):
        labels = jnp.ones((4, 1), int)
        return (
            differentiate(graph, scores, LENGTHS, COTANGENT, leak=0.1, low_memory=low_memory),
            automata.viterbi(graph, scores, LENGTHS, low_memory=low_memory)[:],
            jax.grad(lambda weights: automata.log_total(graph.replace(weights=weights)))(graph.weights),
            jax.grad(lambda x: automata.ctc_loss(x, jnp.zeros((4, 5)), labels, 0 * labels).sum())(scores),
        )

    exported = jax.export.export(run, platforms=["tpu", "cuda"])(random_graph(kind, 0), random_scores(0, 1))
    assert "stablehlo.while" in exported.mlir_module()
    assert "custom_call" not in exported.mlir_module()


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_half_precision_accumulates_in_float32(dtype):
    total, gradient = jax.value_and_grad(lambda x: automata.forward_backward(LOOP, x, [2000]).log_total[0])(
        jnp.ones((1, 2000, 3), dtype)
    )
    assert (total.dtype, gradient.dtype) == (jnp.float32, dtype)
    np.testing.assert_allclose(total, 2000 * (1 + np.log(2)), rtol=1e-6)


@pytest.mark.parametrize("kind", ["banded", "dense"])
def test_every_kernel_traces_with_64_bit_types_enabled(kind):
    def run(scores):
        graph = random_graph(kind, 0)
        labels = np.ones((4, 1), int)
        each = automata.lfmmi_loss(scores, LENGTHS, graph, graph, leak=0.1) + automata.log_total(
            automata.trie([[1]])[0]
        )
        each += automata.viterbi(graph, scores, LENGTHS).score + automata.ctc_loss(
            scores, np.zeros((4, 5)), labels, 0 * labels
        )
        each += automata.entropy(graph, scores, LENGTHS) + automata.expected_cost(graph, scores, LENGTHS, scores)
        transcripts = np.zeros((4, 5)), labels, 0 * labels
        each += automata.rnnt_joiner_loss(jnp.add, scores, scores[:, :2], *transcripts)
        each += automata.ctc_align(scores, *transcripts).score
        return each.sum()

    with jax.enable_x64():
        value, gradient = jax.eval_shape(jax.value_and_grad(run), np.zeros((4, 5, COLUMNS)))
    assert (value.dtype, gradient.dtype) == (np.float32, np.float64)


def test_posteriors_carry_no_gradient():
    gradient = jax.grad(lambda x: automata.forward_backward(LOOP, x, [2]).posteriors[0, 0, 0])(jnp.zeros((1, 2, 3)))
    assert not gradient.any()


def test_no_frames_and_no_arcs():
    graph = automata.Automaton.from_arcs([], {0: 1.0}, {0: 2.0})
    result = automata.forward_backward(graph, np.zeros((1, 0, 3)), [0])
    assert (result.log_total[0], result.posteriors.shape) == (pytest.approx(3), (1, 0, 3))
    assert automata.forward_backward(graph, np.zeros((1, 2, 3)), [2]).log_total[0] == -np.inf


@pytest.mark.parametrize("run", [automata.forward_backward, automata.viterbi])
@pytest.mark.parametrize(
    ("graph", "shape", "lengths", "message"),
    [
        (LOOP, (2, 4, 3), [4, 5], "Sequence 1 has length 5, but scores has 4 frames"),
        (LOOP, (2, 4, 3), [-1, 4], "Sequence 0 has length -1"),
        (LOOP, (2, 4, 3), [4.0, 4.0], "lengths must be 2 integers"),
        (LOOP, (4, 3), [4], r"\[batch, frames, columns\]"),
        (LOOP, (1, 4, 2), [4], "Arc 1 reads column 2, but scores has columns 0 to 1"),
        (automata.stack([LOOP]), (1, 4, 2), [4], "graph 0, arc 1 reads column 2"),
        (automata.stack([LOOP]), (2, 4, 3), [4, 4], "The stack holds 1 graphs, but scores holds 2"),
        (LOOP.replace(weights=np.array([0, np.nan])), (1, 4, 3), [4], r"graph.weights\[1\] is nan"),
    ],
)
def test_bad_input_is_refused_with_its_place(run, graph, shape, lengths, message):
    with pytest.raises(InputError, match=message):
        run(graph, np.zeros(shape), lengths)


@pytest.mark.parametrize("run", [automata.forward_backward, automata.viterbi])
def test_bad_input_under_jit_spoils_only_its_sequence(run):
    far = automata.Automaton.from_arcs([(0, 0, 2_000_000_000)], {0: 0}, {0: 0})
    graphs = automata.stack([LOOP, LOOP, LOOP, far, LOOP.replace(weights=np.float32([0, np.nan])), LOOP, LOOP])
    scores = np.zeros((7, 4, 3))
    scores[5:, 0, 0] = np.nan, np.inf
    totals = jax.jit(run)(graphs, scores, np.array([4, 5, -1, 4, 4, 4, 4]))[0]
    assert np.isfinite(totals[0])
    assert np.isnan(totals[1:]).all()


def test_a_negative_leak_is_refused():
    with pytest.raises(InputError, match="leak must be"):
        automata.forward_backward(LOOP, np.zeros((1, 4, 3)), [4], leak=-0.1)


def test_importing_needs_no_model_library():
    code = "import sys, jaxprefix.automata; assert not {'flax', 'orbax', 'transformers', 'tokenizers'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", code], check=True)
