import ast
import importlib.metadata
import re
import sys
import tomllib
import types
from pathlib import Path

import pytest

import jaxprefix as jp
from jaxprefix.extras import speech_library, wandb_library

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def names(requirements):
    return {re.match(r"[\w-]+", requirement)[0].lower().replace("_", "-") for requirement in requirements}


def test_every_library_that_the_package_uses_is_declared():
    imported = set()
    optional = set()
    for path in ROOT.glob("jaxprefix/**/*.py"):
        source = path.read_text(encoding="utf-8")
        optional.update(re.findall(r'speech_library\("(\w+)', source))
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import | ast.ImportFrom):
                imported.add((getattr(node, "module", None) or node.names[0].name).partition(".")[0])
    imported -= {"jaxprefix", *sys.stdlib_module_names}
    providers = importlib.metadata.packages_distributions()
    providers.setdefault("flashlight", ["flashlight-text"])  # It has no wheels for some versions of Python.
    for modules, declared in (
        (imported, PROJECT["dependencies"]),
        (optional, PROJECT["optional-dependencies"]["speech"]),
        ({"wandb"}, PROJECT["optional-dependencies"]["wandb"]),
    ):
        assert modules
        assert not [module for module in modules if not names(providers[module]) & names(declared)]


@pytest.mark.parametrize("extra", ["cuda", "tpu"])
def test_an_accelerator_extra_names_one_of_jax(extra):
    (requirement,) = PROJECT["optional-dependencies"][extra]
    assert re.fullmatch(r"jax\[(\w+)]", requirement)[1] in importlib.metadata.metadata("jax").get_all("Provides-Extra")


def test_a_missing_extra_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "soundfile", None)
    with pytest.raises(jp.JaxprefixError, match=r"needs the package soundfile.*pip install '\.\[speech]'"):
        speech_library("soundfile")


def test_a_folder_of_logs_is_not_taken_for_the_wandb_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", types.ModuleType("wandb"))
    with pytest.raises(jp.JaxprefixError, match=r"needs the package wandb.*pip install '\.\[wandb]'"):
        wandb_library()
