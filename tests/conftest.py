from pathlib import Path

import jax
import pytest

jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_default_matmul_precision", "highest")


@pytest.fixture(scope="session")
def shared_data():
    """The folder of public data sets beside the checkout; a test that asks for it skips without it."""
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the public data sets are not beside the checkout")
    return folder


@pytest.fixture
def compilations():
    """A function that counts the programs compiled since the test began."""
    from jaxprefix.training.logs import counting_compilations

    with counting_compilations() as count:
        yield count
