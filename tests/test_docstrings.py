"""Every public name documents its arguments, and has an example that gives what it shows."""

import doctest
import inspect
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxprefix as jp
from jaxprefix import automata, numerics
from scripts.api_reference import public_names
from tests.speech.tones import write_example
from tests.tiny import tiny_model

PUBLIC = {name: value for section in public_names().values() for name, value in section.items()}


@pytest.mark.parametrize("name", [name for name, value in PUBLIC.items() if inspect.isfunction(inspect.unwrap(value))])
def test_a_function_describes_each_argument(name):
    entries = re.findall(r"^    (\w+(?:, \w+)*): ", inspect.getdoc(PUBLIC[name]), re.MULTILINE)
    described = {argument for entry in entries for argument in entry.split(", ")}
    assert not inspect.signature(PUBLIC[name]).parameters.keys() - described


@pytest.mark.parametrize("name", PUBLIC)
def test_an_example_gives_what_it_shows(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if name in jp.speech.__all__:
        write_example(tmp_path)
    if name == "Hypothesis":
        pytest.importorskip("flashlight.lib.text.decoder")
    libraries = {"jax": jax, "jnp": jnp, "np": np, "optax": optax, "Path": Path}
    names = libraries | {"jp": jp, "automata": automata, "numerics": numerics, "actor": tiny_model()}
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
    for example in doctest.DocTestFinder().find(PUBLIC[name], name, module=False, globs=names):
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):  # As for a user.
            runner.run(example)
    assert runner.tries
    assert not runner.failures
