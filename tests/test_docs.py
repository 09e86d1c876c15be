import re
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxprefix as jp
from scripts import api_reference, config_reference
from tests.speech.tones import write_example
from tests.tiny import relative_error, tiny_looped, tiny_model

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# The API reference's blocks are signatures.
EXAMPLES = {
    page.name: "\n".join(blocks)
    for page in PAGES
    if page.name != "api.md" and (blocks := re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
}


@pytest.mark.parametrize(
    ("page", "script"), [("api", api_reference), ("config", config_reference)], ids=["api", "config"]
)
def test_a_generated_reference_is_current(page, script):
    remedy = f"Run: python scripts/{page}_reference.py > docs/{page}.md"
    assert (ROOT / f"docs/{page}.md").read_text(encoding="utf-8") == script.reference(), remedy


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    assert not [link for link in re.findall(r"]\(([^)#:]+)[#)]", page.read_text()) if not (page.parent / link).exists()]


# What each page's example must leave behind, given its variables, its output and its folder.
OUTCOMES = {
    "README.md": lambda names, out, folder: (folder / "brief-model/model.safetensors").is_file(),
    "agents.md": lambda names, out, folder: names["multiply"](2, 3) == 6,  # tests/rollouts trains with its examples.
    "binding.md": lambda names, out, folder: "has moved embedding from version 0 to 1" in out,
    "concepts.md": lambda names, out, folder: (
        relative_error(names["tree"], names["grads"].params) < 1e-6 and "has moved embedding from version 0 to 1" in out
    ),
    "data.md": lambda names, out, folder: names["brevity"](["abcde"], prompts=["x"]) == [-0.05],
    "own-tasks.md": lambda names, out, folder: set(map(int, jax.tree.leaves(names["model"].versions))) == {4},
    "speech.md": lambda names, out, folder: names["text"] == "cab bab" and out.startswith("cab 0.08 0.3 "),
}


def has_a_finite_result(names, out, folder):
    """A page with no outcome of its own must compute something, and no NaN."""
    results = [x for x in jax.tree.leaves(list(names.values())) if isinstance(x, jax.Array) and x.dtype == "float32"]
    return results and not any(np.isnan(x).any() for x in results)


@pytest.mark.parametrize("page", EXAMPLES)
def test_a_pages_example_does_what_it_says_on_a_tiny_model(page, chat_model, monkeypatch, tmp_path, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(jp, "load_pretrained", lambda source: tiny_looped("ouro") if "Ouro" in source else tiny_model())
    if page == "speech.md":
        write_example(tmp_path)
        Path("tones.wav").rename("talk.wav")
        Path("facebook").mkdir()
        Path("tones-model").rename("facebook/wav2vec2-base-960h")  # A folder comes before a hub id.
    names = {"__name__": "example"}
    with jax.numpy_dtype_promotion("standard"):  # As for a user: optax's Adam does not run under "strict".
        exec(EXAMPLES[page].replace("HuggingFaceTB/SmolLM2-135M-Instruct", chat_model), names)
    assert OUTCOMES.get(page, has_a_finite_result)(names, capsys.readouterr().out, tmp_path)
