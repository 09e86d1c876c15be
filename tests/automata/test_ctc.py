import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxprefix import automata
from jaxprefix.errors import InputError
from tests.marks import long


def fused(logits, labels):
    labels = np.array([[*labels, -1, -1][:2]])
    return automata.ctc_loss(logits[None], np.zeros((1, len(logits))), labels, labels < 0)[0]


def general(logits, labels):
    """The second graph is the largest, which gives all cases one shape."""
    graph = automata.stack([automata.ctc_graph(labels), automata.ctc_graph([1, 2])])
    scores = jnp.stack([jax.nn.log_softmax(logits.astype(jnp.float32))] * 2)
    return -automata.forward_backward(graph, scores, [len(logits)] * 2).log_total[0]


def loss_and_gradient(loss, logits, *args):
    return jax.value_and_grad(lambda x: loss(x, *args))(jnp.asarray(logits))


def test_published_losses_and_gradients(shared_data):
    cases = json.loads((shared_data / "ctc_known" / "ctc.json").read_text())
    assert len(cases) == 8
    frames, classes = np.max([np.shape(case["inputs"]) for case in cases], 0)
    for case in cases:
        # Padded to one shape, which compiles once.
        length, width = np.shape(case["inputs"])
        count = len(case["labels"])
        logits = np.full((1, frames, classes), -np.inf, np.float32)
        with np.errstate(divide="ignore"):
            logits[0, :length, :width] = np.log(case["inputs"]) if case["input_kind"] == "probs" else case["inputs"]
        labels = np.pad([case["labels"]], [(0, 0), (0, frames - count)], constant_values=-1)
        args = np.arange(frames)[None] >= length, labels, labels < 0, case["blank"]
        value, gradient = loss_and_gradient(lambda *args: automata.ctc_loss(*args)[0], logits, *args)
        graph = automata.stack([automata.ctc_graph(case["labels"], case["blank"])], min_states=32, min_arcs=64)
        total = automata.forward_backward(graph, jax.nn.log_softmax(logits), [length]).log_total[0]
        np.testing.assert_allclose([value, -total], case["loss"], atol=1e-5, err_msg=case["name"])
        if case["grad_logits"]:
            np.testing.assert_allclose(gradient[0, :length, :width], case["grad_logits"], atol=2e-6)


@pytest.mark.parametrize(("classes", "blank_id"), [(4, 0), (40, 39)])
def test_it_is_a_drop_in_for_optax(classes, blank_id):
    random = np.random.default_rng(0)
    logits = np.float32(random.normal(size=(16, 30, classes)))
    weights = np.float32(random.normal(size=16))
    logit_paddings = np.float32(random.random((16, 30)) < 0.2)
    labels = random.integers(1, 4, (16, 6))
    label_paddings = np.float32(np.arange(6) >= random.integers(7, size=(16, 1)))

    def run(loss):
        return loss_and_gradient(
            lambda x: weights @ loss(x, logit_paddings, labels, label_paddings, blank_id=blank_id), logits
        )

    for got, expected in zip(run(automata.ctc_loss), run(optax.ctc_loss), strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-5, atol=5e-5)


def hard_case(frames=500, length=150, deviation=1, blank=0, peak=0, spare=None):
    random = np.random.default_rng(0)
    labels = random.integers(1, 32, length)
    logits = random.normal(0, deviation, (frames, 32))
    logits[:, 0] += blank
    if peak:
        aligned = np.zeros(frames, int)
        aligned[1 : 3 * length : 3] = np.where(random.random(length) < 0.1, random.integers(1, 32, length), labels)
        logits[np.arange(frames), aligned] += peak
    present = frames if spare is None else length + np.count_nonzero(np.diff(labels) == 0) + spare
    return np.float32(logits), np.float32(np.arange(frames) >= present), labels


HARD_CASES = {
    "ordinary": {},
    "deviation 5": {"deviation": 5},
    "deviation 50": {"deviation": 50},
    "deviation 1000": {"deviation": 1000},
    "blank +5": {"blank": 5},
    "blank +10": {"blank": 10},
    "peaks of 50": {"peak": 50},
    "peaks of 1000": {"peak": 1000},
    "2 spare frames": {"spare": 2},
    "T5000 U150": {"frames": 5000},
    "T5000 U1500": {"frames": 5000, "length": 1500},
}


@jax.jit
@jax.value_and_grad
def optax_in_float64(logits, paddings, labels):
    return optax.ctc_loss(logits, paddings, labels, jnp.zeros(labels.shape), log_epsilon=-1e12)[0]


@pytest.mark.parametrize("name", [long(name) if name == "T5000 U1500" else name for name in HARD_CASES])
@pytest.mark.usefixtures("optimized")
def test_gradients_are_within_1e_4_of_float64(name):
    logits, paddings, labels = (x[None] for x in hard_case(**HARD_CASES[name]))
    with jax.enable_x64(), jax.numpy_dtype_promotion("standard"):
        expected_loss, expected = map(np.asarray, optax_in_float64(np.float64(logits), np.float64(paddings), labels))
    loss, gradient = jax.value_and_grad(lambda x: automata.ctc_loss(x, paddings, labels, 0 * labels)[0])(logits)
    np.testing.assert_allclose(loss, expected_loss, rtol=2e-6)
    np.testing.assert_allclose(gradient, expected, rtol=0, atol=1e-4)

    is_frame = paddings == 0
    posteriors = automata.forward_backward(automata.ctc_graph(labels[0]), logits, is_frame.sum(1)).posteriors
    np.testing.assert_allclose((jax.nn.softmax(logits) - posteriors)[is_frame], expected[is_frame], rtol=0, atol=1e-4)


@pytest.mark.parametrize("zero_infinity", [False, True])
def test_an_impossible_alignment_has_no_gradient_and_leaves_the_others_alone(zero_infinity):
    paddings = np.array([[0, 0, 1], [0, 0, 0]])
    labels = np.array([[1, 2, 1], [1, 2, -100]])
    losses, pullback = jax.vjp(
        lambda x: automata.ctc_loss(x, paddings, labels, labels < 0, 0, zero_infinity), jnp.zeros((2, 3, 3))
    )
    np.testing.assert_allclose(losses, [0 if zero_infinity else np.inf, 1.686399], rtol=1e-6)
    (gradient,) = pullback(jnp.ones(2))
    assert not gradient[0].any()
    np.testing.assert_allclose(gradient[1], loss_and_gradient(fused, np.zeros((3, 3)), [1, 2])[1], atol=1e-6)


@pytest.mark.parametrize("loss", [fused, general])
@pytest.mark.parametrize(
    ("logits", "labels", "expected", "per_frame"),
    [
        pytest.param([[0, 0, 0]] * 2, [1, 1], np.inf, [0, 0, 0], id="a repeat needs a blank"),
        pytest.param(
            [[0, 0, 0]] * 3, [1, 1], 3.295837, np.float32([[1, -2, 1], [-2, 1, 1], [1, -2, 1]]) / 3, id="repeat"
        ),
        pytest.param([[0, 0, 0]] * 2, [], 2.197225, [-2 / 3, 1 / 3, 1 / 3], id="no labels"),
        pytest.param([], [], 0, 0, id="no frames and no labels"),
        pytest.param([], [1], np.inf, 0, id="no frames"),
        pytest.param([[0, 0, -np.inf]] * 2, [1], 0.287682, [1 / 6, -1 / 6, 0], id="a logit of -inf"),
        pytest.param([[-np.inf, 0, 0]] * 2, [1], 1.386294, [0, -0.5, 0.5], id="a blank of -inf"),
        pytest.param([[0, -np.inf, 0]] * 2, [1], np.inf, 0, id="a label of -inf"),
    ],
)
def test_edge_cases(loss, logits, labels, expected, per_frame):
    value, gradient = loss_and_gradient(loss, np.float32(logits).reshape(-1, 3), labels)
    np.testing.assert_allclose(value, expected, atol=1e-6)
    np.testing.assert_allclose(gradient, np.broadcast_to(per_frame, gradient.shape), atol=1e-6)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
@pytest.mark.usefixtures("optimized")
def test_half_precision_has_float32_accuracy(dtype):
    value, gradient = loss_and_gradient(fused, jnp.zeros((2000, 32), dtype), [1])
    np.testing.assert_allclose(value, 2000 * np.log(32) - np.log(2000 * 2001 / 2), rtol=5e-7)
    assert gradient.dtype == dtype
    assert jnp.isfinite(gradient).all()


def test_a_confident_loss_does_not_round_below_zero():
    for confidence in [17, 30, 1000]:
        assert 0 <= fused(np.float32([[0, confidence], [0, confidence]]), [1]) < 1e-6


def test_the_gradient_to_log_probabilities_assumes_no_softmax():
    graph = automata.ctc_graph([1])
    value, gradient = loss_and_gradient(
        lambda x: -automata.forward_backward(graph, x, [2]).log_total[0], np.full((1, 2, 3), -np.log(3))
    )
    np.testing.assert_allclose(value, 1.098612, rtol=1e-6)
    np.testing.assert_allclose(gradient[0], [[-1 / 3, -2 / 3, 0]] * 2, atol=1e-6)


def test_cotangents_scale_the_gradient_and_nan_padding_is_ignored():
    logits = np.float32(np.random.default_rng(0).normal(size=(2, 5, 3)))
    paddings = np.array([[0, 0, 0, 1, 1]] * 2)
    labels = np.array([[1, 2]] * 2)
    logits[:, 3:] = np.nan
    losses, pullback = jax.vjp(lambda x: automata.ctc_loss(x, paddings, labels, 0 * labels), logits)
    (gradient,) = pullback(jnp.array([2.0, -1.0]))
    assert not gradient[:, 3:].any()
    for b, weight in enumerate([2, -1]):
        value, expected = loss_and_gradient(fused, logits[b, :3], [1, 2])
        np.testing.assert_allclose(losses[b], value, rtol=1e-6)
        np.testing.assert_allclose(gradient[b, :3], weight * expected, atol=1e-6)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_an_overflowed_logit_is_not_hidden_by_zero_infinity(bad):
    logits = np.zeros((3, 4, 3), np.float32)
    labels = np.array([[1]] * 3)
    logits[1, 0, 1] = logits[2, 0, 2] = bad
    losses = automata.ctc_loss(logits, np.zeros((3, 4)), labels, 0 * labels, zero_infinity=True)
    np.testing.assert_array_equal(np.isnan(losses), [False, True, True])


@pytest.mark.parametrize(
    ("labels", "paddings", "message"),
    [
        ([1, 3], [0, 0], "position 1: label 3 is not among the classes 0 to 2"),
        ([-1, 1], [0, 0], "position 0: label -1 is not among"),
        ([1, 0], [0, 0], "position 1: label 0 is the blank"),
        ([1, 2], [1, 0], "position 1: label 2 follows padding"),
    ],
)
def test_a_bad_label_is_named_or_under_jit_gives_nan(labels, paddings, message):
    args = np.zeros((2, 4, 3)), np.zeros((2, 4)), np.array([[1, 2], labels]), np.array([[0, 0], paddings])
    with pytest.raises(InputError, match=f"sequence 1, {message}"):
        automata.ctc_loss(*args)
    np.testing.assert_array_equal(np.isnan(jax.jit(automata.ctc_loss)(*args)), [False, True])
