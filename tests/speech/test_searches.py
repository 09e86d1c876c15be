"""The choice of a search where flashlight-text is missing, as it is under Python 3.13."""

import sys
import types

import pytest

import jaxprefix as jp
from jaxprefix.speech import beam_search, searches
from jaxprefix.speech.config import Decoding
from jaxprefix.speech.grammars import Grammar
from tests.speech.written_scores import LETTERS


@pytest.fixture
def arpa(tmp_path, monkeypatch):
    """A model that would get a beam by default."""
    monkeypatch.setitem(sys.modules, "flashlight", None)
    monkeypatch.setattr(beam_search, "sys", types.SimpleNamespace(version_info=(3, 13)))
    monkeypatch.setattr(searches, "_MAX_EXACT_WORD_ARCS", 0)
    path = tmp_path / "model.arpa"
    path.write_text("\\data\\\nngram 1=3\n\\1-grams:\n-99 <s>\n-1 </s>\n-1 yes\n\\end\\")
    return str(path)


def test_a_model_that_fits_a_graph_is_searched_exactly(arpa):
    assert isinstance(searches.named_search(LETTERS, Decoding(arpa=arpa)), Grammar)


@pytest.mark.parametrize("beam", [None, 10])
def test_a_beam_search_names_the_versions_of_python_that_have_it(arpa, beam, monkeypatch):
    monkeypatch.setattr(searches, "MAX_ARCS", 0)
    with pytest.raises(jp.UnsupportedError, match=r"flashlight-text.* under Python 3\.11 or 3\.12"):
        searches.named_search(LETTERS, Decoding(arpa=arpa, beam=beam))
