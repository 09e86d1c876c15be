import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxprefix import numerics
from jaxprefix.errors import InputError

REDUCTIONS = {
    "reduceLogSum": numerics.reduce_log_sum,
    "reduceLogSumExp": numerics.reduce_log_sum_exp,
    "reduceSumSquare": numerics.reduce_sum_square,
}


def test_all_webnn_conformance_vectors(shared_data):
    cases = json.loads((shared_data / "webnn" / "vectors.json").read_text())
    assert len(cases) == 145
    for case in cases:
        x = np.array(case["input"], case["dtype"]).reshape(case["shape"])
        options = case["options"]
        if case["op"] == "transpose":
            run = functools.partial(numerics.permute, permutation=options.get("permutation"))
        else:
            keepdims = options.get("keepDimensions", False)
            run = functools.partial(REDUCTIONS[case["op"]], axes=options.get("axes"), keepdims=keepdims)
        got = jax.jit(run)(x)  # This compiles one program for each case, instead of one for each operation.
        assert (got.dtype, list(got.shape)) == (x.dtype, case["expected_shape"]), case["name"]
        tolerance = {"float32": 1e-6, "float16": 1e-3}[case["dtype"]]
        np.testing.assert_allclose(np.ravel(got), case["expected"], rtol=tolerance, err_msg=case["name"])


@pytest.mark.parametrize("axes", [None, (), (0, 2), -1])
@pytest.mark.parametrize("keepdims", [False, True])
def test_reductions_equal_their_decompositions(axes, keepdims):
    x = np.random.default_rng(0).uniform(1, 5, (2, 3, 4))
    expected = {
        "reduceLogSum": np.log(x.sum(axes, keepdims=keepdims)),
        "reduceLogSumExp": np.log(np.exp(x).sum(axes, keepdims=keepdims)),
        "reduceSumSquare": (x * x).sum(axes, keepdims=keepdims),
    }
    for name, reduce in REDUCTIONS.items():
        np.testing.assert_allclose(reduce(x, axes, keepdims), expected[name], rtol=2e-6, atol=1e-7)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_half_precision_neither_overflows_nor_stalls(dtype):
    x = jnp.full(100_000, 16, dtype)
    assert float(numerics.reduce_log_sum(x)) == pytest.approx(np.log(1.6e6), rel=4e-3)
    assert float(numerics.reduce_log_sum_exp(x)) == pytest.approx(16 + np.log(1e5), rel=4e-3)
    assert float(numerics.reduce_sum_square(jnp.full_like(x, 2**-13))) == pytest.approx(1e5 / 2**26, rel=4e-3)


def test_gradients_are_finite_at_minus_infinity():
    x = jnp.array([[-jnp.inf, -jnp.inf], [-jnp.inf, 3.0]])
    value, pullback = jax.vjp(lambda x: numerics.reduce_log_sum_exp(x, 1), x)
    np.testing.assert_array_equal(value, [-np.inf, 3])
    np.testing.assert_array_equal(pullback(jnp.ones(2))[0], [[0, 0], [0, 1]])
    value, gradient = jax.value_and_grad(numerics.reduce_log_sum)(jnp.zeros(2))
    assert (value, gradient.tolist()) == (-np.inf, [0, 0])


def test_log_sum_exp_of_nothing_infinity_and_nan():
    assert numerics.reduce_log_sum_exp(jnp.zeros(0)) == -np.inf
    assert numerics.reduce_log_sum_exp(jnp.array([np.inf, 0])) == np.inf
    assert np.isnan(numerics.reduce_log_sum_exp(jnp.array([np.nan, 0])))


@pytest.mark.parametrize("axes", [(0, 0), (1, -1), (2,), -3])
def test_repeated_or_absent_axes_are_refused(axes):
    with pytest.raises(InputError, match="distinct axes of an array with 2 dimensions"):
        numerics.reduce_sum_square(jnp.ones((2, 3)), axes)


@pytest.mark.parametrize("permutation", [(0,), (0, 0), (0, 2), (-1, 0)])
def test_a_permutation_names_every_axis_once(permutation):
    with pytest.raises(InputError, match="each of the axes"):
        numerics.permute(jnp.ones((2, 3)), permutation)
