"""The softmax of CTC and the transducer, as the optimising compiler builds it for large inputs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxprefix import automata
from jaxprefix.automata.softmax import softmax_parts


@pytest.mark.usefixtures("optimized")
def test_the_parts_equal_those_in_float64_and_keep_an_overflow_visible():
    random = np.random.default_rng(0)
    logits = np.float32(random.uniform(-120, 0, (1024, 128)))
    logits[:, 0] = 0
    logits[:, 1] = -np.inf
    logits[0, 5] = np.nan
    logits[1, 5] = np.inf
    logits[2] = -np.inf
    softmax = jax.jit(softmax_parts)(logits, np.ones(1024, bool))
    expected = np.exp(np.float64(logits[3:]))
    np.testing.assert_allclose(softmax.exponentials[3:], expected, rtol=2e-7, atol=2e-38)
    np.testing.assert_allclose(softmax.norms[3:], expected.sum(-1), rtol=1e-6)
    np.testing.assert_array_equal(softmax.norms[:3], [np.nan, np.nan, 1])
    assert not softmax.exponentials[:, 1].any()


@pytest.mark.usefixtures("optimized")
@pytest.mark.parametrize(("loss", "cells"), [(automata.ctc_loss, (4, 64)), (automata.rnnt_loss, (4, 64, 16))])
def test_the_gradient_of_a_heads_logits_is_computed_once(loss, cells):
    labels = np.ones((4, 15), int)
    classes = 1024

    def objective(matrix, hidden):
        return loss(hidden @ matrix, np.zeros(cells[:2]), labels, 0 * labels).sum()

    compiled = jax.jit(jax.grad(objective, (0, 1))).lower(jnp.zeros((8, classes)), jnp.zeros((*cells, 8))).compile()

    # Computed twice, the gradient and its transpose are both held beside the exponentials that they come from.
    logit_bytes = 4 * np.prod(cells) * classes
    assert compiled.memory_analysis().temp_size_in_bytes < 2.5 * logit_bytes
