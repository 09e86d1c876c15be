import jax
import pytest


@pytest.fixture(autouse=True)
def quick_compilation(request):
    """Most tests run a tiny input once, so optimising its program would take nearly all of their time.

    Tests of long inputs ask for `optimized`, and check the code that users run.
    """
    jax.config.update("jax_disable_most_optimizations", "optimized" not in request.fixturenames)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture
def optimized():
    """Ask for this to keep the compiler's optimisations on."""
