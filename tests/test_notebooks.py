import importlib.machinery
import importlib.util
import re
from pathlib import Path
from unittest import mock

import nbclient
import nbformat
import pytest
from IPython.core.inputtransformer2 import TransformerManager

import jaxprefix as jp

ROOT = Path(__file__).parents[1]
# What must hold in each notebook's kernel once it has run.
CLAIMS = {
    "agents": """
_, returns = curve("eval/reward")
assert returns[0] < 0.6 and returns[-1] == 3, returns
assert len(episode["turns"]) == len(episode["messages"]) // 2
assert "<mark" in page
""",
    "automata": """
assert all(history[-1, 1] < 0.2 for history in histories.values()), histories
edges = np.flatnonzero(np.diff(truth[0, : lengths[0]] > 0)) + 1
assert [word for word, _, _ in words] == sentences[0], words
assert np.abs(np.ravel([span for _, *span in words]) - edges).max() <= 1, (words, edges)
""",
    "grpo": """
accuracies = [row["eval/accuracy"] for row in metrics if "eval/accuracy" in row]
assert accuracies[0] < 0.3 and accuracies[-1] > 0.8, accuracies
assert before != after

def correct(completions, **columns):  # An edit under the same name must start a new run.
    return [0.5] * len(completions)

rewards = [correct]
assert [row["eval/reward"] for row in train(0)[2]] == [0.5]
""",
    "looped_models": "assert accuracy[3] > max(0.7, accuracy[0] + 0.1), accuracy",
    "shared_prefixes": """
assert tokens_run == len({tuple(row[:n]) for row in rows for n in range(1, len(row))}) < tokens_apart / 5
assert difference < 1e-4, difference
""",
}


def code_cells(name):
    notebook = nbformat.read(ROOT / f"notebooks/{name}.ipynb", as_version=4)
    nbformat.validate(notebook)
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Run source in one offline kernel, and give what it showed: pictures, values and standard output."""
    # XLA_FLAGS is inherited from conftest.py.
    settings = {"JAX_DISABLE_MOST_OPTIMIZATIONS": 1, "HF_HUB_OFFLINE": 1, "PYTHONPATH": ROOT}
    for name, value in (settings | {"TMPDIR": tmp_path, "IPYTHONDIR": tmp_path}).items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.delenv("MPLBACKEND", raising=False)
    client = nbclient.NotebookClient(nbformat.v4.new_notebook(), timeout=300)

    def run(source):
        client.nb.cells = [nbformat.v4.new_code_cell(source)]
        outputs = client.execute_cell(client.nb.cells[0], 0).outputs
        printed = "".join(output.text for output in outputs if output.get("name") == "stdout")
        return [output.data for output in outputs if "data" in output], printed

    with client.setup_kernel(cwd=tmp_path):
        yield run


@pytest.mark.parametrize("name", CLAIMS)
@pytest.mark.long
def test_a_notebook_shows_its_claims_and_its_cells_can_be_rerun_in_reverse(name, run):
    cells = code_cells(name)
    with pytest.raises(nbclient.exceptions.CellExecutionError, match="is not defined"):
        run(cells[-1].source)

    shown = [run(cell.source) for cell in cells]
    assert any("image/png" in data for displays, _ in shown for data in displays)
    if name == "shared_prefixes":
        assert shown[-1][1].startswith("BindingError:")

    # A cell that trains is too slow to repeat, and one that is timed never shows the same twice.
    for cell, first in reversed(list(zip(cells, shown, strict=True))):
        if "trains" not in (tags := cell.metadata.get("tags", [])):
            assert run(cell.source) == first or "timed" in tags, cell.source
    run(CLAIMS[name])


def test_every_notebook_is_tested():
    assert {path.stem for path in ROOT.glob("notebooks/*.ipynb")} == set(CLAIMS)


@pytest.mark.parametrize("name", CLAIMS)
def test_a_notebook_has_no_outputs_the_one_install_cell_and_only_public_names(name):
    cells = code_cells(name)
    assert not any(cell.outputs or cell.execution_count for cell in cells)
    assert cells[0].source == code_cells("grpo")[0].source
    source = "\n".join(cell.source for cell in cells)
    assert not re.search(r"(from|import) jaxprefix\.", source)
    assert set(re.findall(r"\bjp\.(\w+)", source)) <= set(jp.__all__)
    assert set(re.findall(r"\bautomata\.(\w+)", source)) <= set(jp.automata.__all__)


def install(source, found):
    """The calls to pip that the first cell makes, where Python finds the module spec `found`."""
    cell = code_cells("grpo")[0].source.replace('SOURCE = ""', f"SOURCE = {source!r}")
    code = TransformerManager().transform_cell(cell)
    shell = mock.Mock()
    with mock.patch.object(importlib.util, "find_spec", return_value=found):
        exec(code, names := {"get_ipython": lambda: shell})
    return [" ".join(call.args).format(**names) for call in shell.run_line_magic.call_args_list]


@pytest.mark.parametrize(
    ("source", "url"),
    [
        ("https://example.org/jaxprefix.git", "git+https://example.org/jaxprefix.git"),
        ("git+file:///my/clone", "git+file:///my/clone"),
        ("/my drive/jaxprefix", "file:///my%20drive/jaxprefix"),
    ],
)
def test_the_first_cell_installs_from_a_git_url_or_a_folder(source, url):
    mere_folder = importlib.machinery.ModuleSpec("jaxprefix", None, is_package=True)
    assert install(source, None) == install(source, mere_folder) == [f'pip install -q "jaxprefix[speech] @ {url}"']
    assert install(source, jp.__spec__) == []


def test_the_first_cell_asks_for_a_source():
    with pytest.raises(ValueError, match="Set SOURCE"):
        install("", None)
