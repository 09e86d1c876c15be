import jax
import pytest


@pytest.fixture
def optimized():
    """Turn the compiler's optimisations back on, so that a test of long inputs checks the code that users run."""
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)
