import jax.numpy as jnp
import numpy as np
import pytest

from jaxprefix.binding import fingerprints

X = np.random.default_rng(0).normal(size=(3, 4, 5)).astype(np.float32)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_edits_that_defeat_a_linear_sum_change_both_words(dtype):
    two_signs = X * np.where(np.arange(60).reshape(X.shape) < 2, -1, 1)
    edits = [X, -X, 2 * X, two_signs, X[::-1], X[:, ::-1], X[..., ::-1], X.reshape(3, 5, 4), 0 * X, np.ones_like(X)]
    words = np.asarray(fingerprints([jnp.asarray(x, dtype) for x in edits]))
    assert len(set(words.ravel())) == words.size


def test_the_hash_that_checkpoints_store_is_the_documented_one():
    def mix(x):
        for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
            x %= 2**32
            x = (x ^ x >> shift) * factor
        return x

    first = second = 0
    for (row, column), bits in np.ndenumerate(X.reshape(12, 5).view(np.uint32)):
        place = mix(mix(row + 0x9E3779B9) + column)
        first += mix(int(bits) ^ place)
        second += mix((int(bits) + 0x7F4A7C15) * 0x9E3779B1 + place)
    assert fingerprints(X).tolist() == [[first % 2**32, second % 2**32]]
