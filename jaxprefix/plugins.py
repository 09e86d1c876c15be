"""Find the user's own code that a config names: a task, an optimizer or a reward function."""

import functools
import os
import pkgutil
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from jaxprefix.errors import InputError
from jaxprefix.settings import suggest
from jaxprefix.text import read_bytes, text_fingerprint, user_path

__all__ = [
    "Finder",
    "Found",
    "code_fingerprint",
    "describe_error",
    "file_of",
    "name_of",
    "passed_in_python",
    "short_name",
]

_MAX_BYTES = 2**26
_IN_PYTHON = "<passed in Python: "


class Found(NamedTuple):
    """An object that a config names, and the fingerprint of the file that it came from, if any."""

    value: Any
    fingerprint: str | None = None


class Finder:
    """Looks up the names under one config `key`. A file is run once, however many of its names are asked for."""

    def __init__(self, key: str) -> None:
        self._key = key
        self._modules: dict[Path, ModuleType] = {}

    def function(self, key: str, given: Any) -> Any:
        """The function or class that is `given`, or named, under another `key`. The keys share the files' modules."""
        if not isinstance(given, str):
            return given
        if short_name(given) == given or given.endswith(".py"):
            raise InputError(f"{key}: {given!r} is not of the form file.py:name, or an import path.")
        if file_of(given) is None and os.getcwd() not in sys.path:
            sys.path.append(os.getcwd())  # TRL's command line looks for an import path in the working directory too.
        finder = Finder(key)
        finder._modules = self._modules
        function = finder(given)
        if not callable(function):
            raise InputError(f"{key}: {given} must be a function, but it is a {type(function).__name__}.")
        return function

    def __call__(self, name: str) -> Any:
        """The object that `name` stands for, which is `file.py:name` or an import path such as `package.name`."""
        if name.startswith(_IN_PYTHON):
            raise InputError(
                f"{self._key}: this run was given {short_name(name)} in Python, so only Python can give it again. "
                f"Pass it to jp.train, or set {self._key} to a name of the form file.py:name."
            )
        file = file_of(name)
        if file is None:
            return self._imported(name)
        module = self._module(file)
        attribute = short_name(name)
        if not hasattr(module, attribute):
            raise InputError(f"{self._key}: {file} does not define {attribute!r}.{suggest(attribute, dir(module))}")
        return getattr(module, attribute)

    def _imported(self, name: str) -> Any:
        try:
            return pkgutil.resolve_name(name)
        except Exception as error:
            raise InputError(f"{self._key}: importing {name} raised {describe_error(error)}") from error

    def _module(self, file: str) -> ModuleType:
        path = user_path(file)
        if not path.is_file():
            raise InputError(f"{self._key}: there is no file {file}.")
        if path not in self._modules:
            self._modules[path] = self._run(path)
        return self._modules[path]

    def _run(self, path: Path) -> ModuleType:
        """Run the bytes that are fingerprinted. An import would read the file again, or a stale compiled copy of it."""
        module = ModuleType(f"jaxprefix_{self._key}_{path.stem}")
        module.__file__ = str(path.absolute())
        sys.modules[module.__name__] = module
        folder = str(path.parent.resolve())
        if folder not in sys.path:
            sys.path.append(folder)  # The file can then import its neighbours, as a script can.
        try:
            exec(compile(read_bytes(path, _MAX_BYTES), module.__file__, "exec"), vars(module))
        except Exception as error:
            raise InputError(f"{self._key}: running {path} raised {describe_error(error)}") from error
        return module


def file_of(name: str) -> str | None:
    """The file in a name of the form `file.py:name`, or None for a name of any other form."""
    file = name.rpartition(":")[0]
    return file if file.endswith(".py") else None


def short_name(name: str) -> str:
    """The object's own name, without the file or the package that holds it."""
    bare = name.removeprefix(_IN_PYTHON).removesuffix(">")
    return bare.rpartition(":")[2].rpartition(".")[2]


def name_of(code: object) -> str:
    """The name of a function or a class, as TRL logs it."""
    while isinstance(code, functools.partial):
        code = code.func
    return getattr(code, "__name__", type(code).__name__)


def passed_in_python(code: object) -> str:
    """What a stored config says in place of an object that no file names."""
    return f"{_IN_PYTHON}{name_of(code)}>"


def code_fingerprint(name: object) -> str | None:
    """The fingerprint of a `file.py:name`, wherever the file lies. Anything else, and a file that is gone, has None."""
    if not isinstance(name, str):
        return None
    contents = text_fingerprint(file_of(name))
    return contents and f"{contents}:{short_name(name)}"


def describe_error(error: Exception) -> str:
    """The error's type and message, and the line that raised it."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {error} ({frame.filename}:{frame.lineno})"
