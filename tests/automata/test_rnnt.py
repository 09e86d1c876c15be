import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

from jaxprefix import automata
from jaxprefix.errors import InputError
from tests.automata.test_derivatives import assert_close, forward_over_reverse, reverse_over_reverse

BLANK = 2
PADDINGS = np.array([[0, 0, 0, 0, 0], [0, 1, 0, 0, 1], [0, 1, 1, 1, 1], [0, 0, 0, 1, 1], [1] * 5, [1] * 5], bool)
NUM_LABELS = np.array([3, 2, 3, 0, 0, 1])
LABEL_PADDINGS = np.arange(3) >= NUM_LABELS[:, None]
IS_CELL = ~PADDINGS[..., None] & (np.arange(4) <= NUM_LABELS[:, None, None])
COTANGENT = np.float32([2, -1, 0.5, 3, 1, 1])


def enumerated(logits, labels):
    """The loss and its gradient in float64, an alignment at a time."""
    frames = len(logits)
    if frames == 0:
        return np.inf if len(labels) else 0, np.zeros(logits.shape)
    logprobs = scipy.special.log_softmax(np.float64(logits), axis=-1)
    counts = []
    for times in itertools.combinations_with_replacement(range(frames), len(labels)):
        count = np.zeros(logits.shape)
        count[list(times), np.arange(len(labels)), labels] = 1
        count[np.arange(frames), np.searchsorted(times, np.arange(frames), side="right"), BLANK] = 1
        counts.append(count)
    path_scores = np.array([logprobs[count > 0].sum() for count in counts])
    total = np.logaddexp.reduce(path_scores)
    if total == -np.inf:
        return np.inf, np.zeros(logits.shape)
    posteriors = np.tensordot(np.exp(path_scores - total), counts, 1)
    return -total, np.exp(logprobs) * posteriors.sum(-1, keepdims=True) - posteriors


def expected_for(logits, labels):
    losses = np.zeros(len(logits))
    gradient = np.zeros(logits.shape)
    for b, count in enumerate(NUM_LABELS):
        cells = b, ~PADDINGS[b], slice(count + 1)
        losses[b], gradient[cells] = enumerated(logits[cells], labels[b, :count])
    return losses, gradient * COTANGENT[:, None, None, None]


def random_case(seed, deviation=1):
    random = np.random.default_rng(seed)
    logits = np.float32(deviation * random.normal(size=(6, 5, 4, 4)))
    logits[..., 1:][random.random((6, 5, 4, 3)) < 0.1] = -np.inf
    logits[~IS_CELL] = np.nan
    return logits, np.where(LABEL_PADDINGS, -100, random.choice([0, 1, 3], (6, 3)))


@jax.jit
def losses_and_gradient(logits, labels, zero_infinity=False):
    losses, pullback = jax.vjp(
        lambda x: automata.rnnt_loss(x, PADDINGS, labels, LABEL_PADDINGS, BLANK, zero_infinity), logits
    )
    return losses, *pullback(COTANGENT)


def test_the_loss_and_its_gradient_equal_the_enumerated_alignments():
    for seed in range(12):
        logits, labels = random_case(seed, deviation=[1, 30, 1000][seed % 3])
        losses, gradient = expected_for(logits, labels)
        got = losses_and_gradient(logits, labels, False)
        np.testing.assert_allclose(got[0], losses, rtol=2e-6, atol=1e-5)
        np.testing.assert_allclose(got[1], gradient, atol=2e-5)
    assert losses[5] == np.inf
    assert losses_and_gradient(logits, labels, True)[0][5] == 0


def test_an_overflowed_logit_or_a_traced_bad_label_spoils_only_its_sequence():
    logits, labels = random_case(0)
    logits[0, 4, 3, 0] = np.inf
    logits[1, 0, 0, 1] = np.nan
    labels[2, 1] = BLANK
    losses, gradient = losses_and_gradient(logits, labels, True)
    np.testing.assert_array_equal(np.isnan(losses), [True, True, True, False, False, False])
    np.testing.assert_array_equal(np.isnan(gradient).any(axis=(1, 2, 3)), np.isnan(losses))


@pytest.mark.long
@pytest.mark.parametrize("mode", [forward_over_reverse, reverse_over_reverse])
def test_hessian_products_equal_differences_in_float64(mode):
    logits, labels = random_case(1)
    direction = np.float32(np.random.default_rng(0).normal(size=logits.shape))
    up, down = (expected_for(np.float64(logits) + step * direction, labels)[1] for step in np.array([1e-5, -1e-5]))

    def loss(x):
        return automata.rnnt_loss(x, PADDINGS, labels, LABEL_PADDINGS, BLANK, zero_infinity=True) @ COTANGENT

    assert_close([jax.jit(functools.partial(mode, loss))(logits, direction)], [(up - down) / 2e-5])


@pytest.mark.long
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.usefixtures("optimized")
def test_a_long_uniform_lattice_has_its_binomial_total(dtype):
    frames, count = 2000, 300
    labels = np.ones((1, count), int)
    loss, gradient = jax.value_and_grad(lambda x: automata.rnnt_loss(x, np.zeros((1, frames)), labels, 0 * labels)[0])(
        jnp.zeros((1, frames, count + 1, 3), dtype)
    )
    log_paths = -scipy.special.betaln(frames, count + 1) - np.log(frames + count)
    np.testing.assert_allclose(loss, (frames + count) * np.log(3) - log_paths, rtol=2e-6)
    assert gradient.dtype == dtype
    np.testing.assert_allclose(np.float64(gradient)[..., 2].sum(), (frames + count) / 3, rtol=1e-3)


@pytest.mark.long
def test_no_frames_and_no_labels():
    assert automata.rnnt_loss(np.zeros((1, 0, 2, 3)), np.zeros((1, 0)), [[1]], [[0]])[0] == np.inf
    nothing = np.zeros((1, 0), int)
    assert automata.rnnt_loss(np.zeros((1, 2, 1, 3)), [[0, 0]], nothing, nothing)[0] == pytest.approx(2 * np.log(3))
    assert automata.rnnt_joiner_loss(jnp.add, np.zeros((1, 0, 3)), np.zeros((1, 1, 3)), *[nothing] * 3)[0] == 0


def test_the_joiner_form_has_the_loss_and_the_gradients_of_the_whole_logits():
    random = np.random.default_rng(0)
    inputs = [np.float32(random.normal(size=shape)) for shape in [(3, 4), (6, 5, 3), (6, 4, 3)]]
    _, labels = random_case(0)

    def join(matrix, encoded, predicted):
        return jnp.tanh(encoded + predicted) @ matrix

    @jax.jit
    def chain_rule(inputs, cotangent):
        logits, pullback = jax.vjp(lambda matrix, x, y: join(matrix, x[:, :, None], y[:, None]), *inputs)
        return logits, pullback(cotangent)

    def loss(matrix, encoded, predicted):
        joiner = functools.partial(join, matrix)
        encoded = jnp.where(PADDINGS[..., None], jnp.nan, encoded)
        predicted = jnp.where(IS_CELL.any(1)[..., None] | PADDINGS.all(1)[:, None, None], predicted, jnp.nan)
        transcripts = PADDINGS, labels, LABEL_PADDINGS
        losses = automata.rnnt_joiner_loss(joiner, encoded, predicted, *transcripts, BLANK, frames_per_block=2)
        return losses[:5] @ COTANGENT[:5], losses

    logits, _ = chain_rule(inputs, np.zeros((6, 5, 4, 4), np.float32))
    losses, by_logits = expected_for(np.asarray(logits), labels)
    gradients, got = jax.jit(jax.grad(loss, (0, 1, 2), has_aux=True))(*inputs)
    assert_close([got, *gradients], [losses, *chain_rule(inputs, np.float32(by_logits))[1]], tolerance=1e-5)


@pytest.mark.long
def test_the_joiner_form_holds_a_fraction_of_the_logits():
    labels = np.ones((8, 80), int)

    def loss(encoded, predicted):
        return automata.rnnt_joiner_loss(jnp.add, encoded, predicted, np.zeros((8, 400)), labels, 0 * labels).sum()

    compiled = jax.jit(jax.grad(loss, (0, 1))).lower(jnp.zeros((8, 400, 1024)), jnp.zeros((8, 81, 1024))).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * 8 * 400 * 81 * 1024 / 8


def joined(joiner=jnp.add, encoded=(1, 2, 3), predicted=(1, 2, 3), **options):
    return automata.rnnt_joiner_loss(joiner, np.zeros(encoded), np.zeros(predicted), [[0, 0]], [[1]], [[0]], **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: automata.rnnt_loss(np.zeros((1, 2, 3)), [[0, 0]], [[1]], [[0]]), r"\[batch, frames, labels \+ 1, cl"),
        (lambda: automata.rnnt_loss(np.zeros((1, 2, 1, 3)), [[0, 0]], [[1]], [[0]]), "2 positions, but logits has 1"),
        (lambda: automata.rnnt_loss(np.zeros((1, 2, 2, 3)), [[0, 0]], [[0]], [[0]]), "label 0 is the blank"),
        (lambda: joined(predicted=(1, 1, 3)), "2 positions, but predicted has 1"),
        (lambda: joined(encoded=(2, 3)), "encoded and predicted must have shapes"),
        (lambda: joined(lambda encoded, _: encoded), r"cells of shape \(1, 8, 2\), but it returned shape \(1, 8, 1, 3"),
        (lambda: joined(frames_per_block=0), "frames_per_block must be at least 1"),
    ],
)
def test_a_mistake_is_named(call, message):
    with pytest.raises(InputError, match=message):
        call()
