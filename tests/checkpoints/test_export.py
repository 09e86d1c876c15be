import jax
import numpy as np
import pytest

import jaxprefix as jp
from tests.tiny import normal, tiny_model


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_narrow_export_keeps_a_small_update_on_average_and_an_unchanged_weight_exactly(dtype, tmp_path):
    model = tiny_model(vocab_size=4000)
    base = jax.tree.map(lambda x: np.asarray(x).astype(dtype).astype(np.float32), model.params)
    update = 2e-5 * normal(np.random.default_rng(0), base["head"].shape)
    jp.save_pretrained(model.with_params(base | {"head": base["head"] + update}), tmp_path, dtype=dtype)
    exported = jp.load_pretrained(tmp_path).params
    kept = ((exported["head"] - base["head"]) * update).sum() / (update**2).sum()
    assert kept == pytest.approx(1, abs=0.1)
    np.testing.assert_array_equal(exported["embedding"], base["embedding"])
