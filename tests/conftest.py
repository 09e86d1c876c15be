import gc
import json
import logging
import os
import sys
import tempfile
import time
from pathlib import Path

import jax
import pytest

from jaxprefix.cli.main import main

jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_default_matmul_precision", "highest")
# The models are tiny, so the time goes to tracing, lowering and compiling, about a third to each.
jax.config.update("jax_disable_most_optimizations", True)
jax.config.update("jax_traceback_in_locations_limit", 0)  # Lowering would write a traceback for every operation.
if jax.__version_info__ < (0, 11):
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1")
gc.set_threshold(20_000, 10, 100)  # Tracing makes so many objects that full collections would take a tenth of the time.


def pytest_configure(config):
    """Let the workers, and every process that a test starts, share what they compile."""
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        config.add_cleanup((folder := tempfile.TemporaryDirectory(ignore_cleanup_errors=True)).cleanup)
        os.environ.update(JAX_COMPILATION_CACHE_DIR=folder.name, JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0")
        jax.config.update("jax_compilation_cache_dir", folder.name)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def pytest_collection_modifyitems(items):
    """The longest tests start first, so that no worker is left to run one alone."""
    items.sort(key=lambda item: item.path.name not in ("test_devices.py", "test_benchmarks.py", "test_estimate.py"))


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


@pytest.fixture(autouse=True)
def _compile_only_what_runs(request, monkeypatch):
    """Do not compile ahead for sizes that only a long run would need. A test that counts compilations keeps that."""
    if "compilations" not in request.fixturenames:
        monkeypatch.setattr("jaxprefix.compiling.Compiled.precompile", lambda *_: None)


@pytest.fixture(autouse=True)
def _unload_old_programs():
    """Each compiled program stays mapped into memory, and XLA crashes at Linux's usual limit of 65,530 mappings."""
    start = time.monotonic()
    yield
    may_have_compiled = time.monotonic() - start > 0.5  # Counting after every test would take too long.
    if sys.platform == "linux" and may_have_compiled and Path("/proc/self/maps").read_text().count("\n") > 50_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    """The folder of a tiny model with a token for each printable character, and a chat template."""
    from tests.runs import save_chat_model

    return save_chat_model(tmp_path_factory.mktemp("chat_model"))


@pytest.fixture(scope="session")
def teacher_model(tmp_path_factory):
    """The folder of a wider model with the vocabulary of `chat_model`."""
    from tests.runs import save_chat_model

    return save_chat_model(tmp_path_factory.mktemp("teacher_model"), seed=1, hidden_size=24)


@pytest.fixture
def command(capsys, monkeypatch):
    """Run a command, and give its exit status, the objects on standard output, and standard error."""
    for name in ("handlers", "propagate", "level"):
        monkeypatch.setattr(logger := logging.getLogger("jaxprefix"), name, getattr(logger, name))

    def run(*arguments, parse=json.loads):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main(list(map(str, arguments)))
        out, err = capsys.readouterr()
        return stop.value.code, list(map(parse, out.splitlines())), err

    return run
