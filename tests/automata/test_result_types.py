"""The examples of the types that public functions return, but that the API reference does not list."""

import doctest
from pathlib import Path

import numpy as np
import pytest

from jaxprefix import automata
from jaxprefix.automata.arcs import Arc
from jaxprefix.automata.best_path import Segment
from jaxprefix.automata.drawing import Drawing


@pytest.mark.parametrize("kind", [Arc, Segment, Drawing])
def test_an_example_gives_what_it_shows(kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"automata": automata, "np": np, "Path": Path}
    example = doctest.DocTestParser().get_doctest(kind.__doc__, names, kind.__name__, filename=None, lineno=0)
    result = doctest.DocTestRunner().run(example)
    assert result.attempted
    assert not result.failed
