"""A profile names the parts of the model."""

import re

import jax
import numpy as np
import pytest

import jaxprefix as jp
from tests.tiny import tiny_model

TOKENS = np.arange(12).reshape(2, 6)
SCOPES = ("embedding", "attention", "mlp", "readout")


@pytest.fixture(autouse=True)
def names_in_cache_key():
    """The compilation cache ignores names by default, and might hold the same program under other names."""
    before = jax.config.jax_compilation_cache_include_metadata_in_key
    jax.config.update("jax_compilation_cache_include_metadata_in_key", True)
    yield
    jax.config.update("jax_compilation_cache_include_metadata_in_key", before)


def operation_names(function, model):
    text = jax.jit(function).lower(model).compile().as_text()
    return set(re.findall(r'op_name="([^"]*)"', text))


def missing_scopes(names):
    return [scope for scope in SCOPES if not any(re.search(rf"[/(]{scope}[/)]", name) for name in names)]


def test_the_scopes_reach_the_compiled_dense_model():
    assert not missing_scopes(operation_names(lambda model: model.logits(TOKENS), tiny_model()))


def test_the_scopes_reach_both_directions_of_a_compiled_gradient():
    def gradient(model):
        return jp.score(model, TOKENS, TOKENS % 6 > 0).backward(model, np.ones((2, 6))).params

    names = operation_names(gradient, tiny_model())
    backward = {name for name in names if "transpose(" in name}
    assert not missing_scopes(backward)
    assert not missing_scopes(names - backward)
