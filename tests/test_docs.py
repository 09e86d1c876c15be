import re
from pathlib import Path

import pytest

import jaxprefix as jp
from scripts.config_reference import reference
from tests.tiny import tiny_looped, tiny_model

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_config_reference_is_current():
    assert (ROOT / "docs/config.md").read_text() == reference()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    assert not [link for link in re.findall(r"]\(([^)#:]+)[#)]", page.read_text()) if not (page.parent / link).exists()]


@pytest.mark.parametrize("page", ["README.md", "docs/programs.md", "docs/looped-models.md", "docs/automata.md"])
def test_examples_run_on_a_tiny_model(page, monkeypatch):
    monkeypatch.setattr(jp, "load_pretrained", lambda source: tiny_looped("ouro") if "Ouro" in source else tiny_model())
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {})
