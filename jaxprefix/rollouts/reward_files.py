"""Find the reward functions that a config names."""

import functools
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from jaxprefix.checkpoints import checksum
from jaxprefix.errors import InputError
from jaxprefix.rollouts import answers
from jaxprefix.settings import suggest
from jaxprefix.text import read_bytes, text_fingerprint, user_path

__all__ = ["RewardFunction", "describe_error", "find_rewards", "function_name", "rewards_fingerprint"]

RewardFunction = Callable[..., Any]

_MAX_BYTES = 2**26


def function_name(function: RewardFunction) -> str:
    """The name under which TRL logs a function."""
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(function, "__name__", type(function).__name__)


def find_rewards(functions: Sequence[str | RewardFunction]) -> list[RewardFunction]:
    """A file is run once, however many of its functions are named."""
    run_file = functools.cache(_run_file)
    return [_find(each, run_file) if isinstance(each, str) else each for each in functions]


def rewards_fingerprint(functions: Sequence[str | RewardFunction]) -> str | None:
    """Of the functions' names and their files' contents; None if none is named by a file that is there."""
    names = [each if isinstance(each, str) else function_name(each) for each in functions]
    parts = [(text_fingerprint(name.rpartition(":")[0]), name.rpartition(":")[2]) for name in names]
    return checksum(parts) if any(content for content, _ in parts) else None


def describe_error(error: Exception) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {error} ({frame.filename}:{frame.lineno})"


def _find(name: str, run_file: Callable[[Path], ModuleType]) -> RewardFunction:
    if name in answers.__all__:
        return getattr(answers, name)
    file, _, attribute = name.rpartition(":")
    if not file.endswith(".py"):
        raise InputError(
            f"reward_funcs: {name!r} is neither of the form file.py:function nor one of "
            f"{', '.join(answers.__all__)}.{suggest(name, answers.__all__)}"
        )
    path = user_path(file)
    if not path.is_file():
        raise InputError(f"reward_funcs: there is no file {file}.")
    module = run_file(path)
    function = getattr(module, attribute, None)
    if not callable(function):
        raise InputError(f"reward_funcs: {file} has no function {attribute!r}.{suggest(attribute, dir(module))}")
    return function


def _run_file(path: Path) -> ModuleType:
    """Run the bytes that are fingerprinted. An import would read the file again, or a stale compiled copy of it."""
    module = ModuleType(f"jaxprefix_rewards_{path.stem}")
    module.__file__ = str(path.absolute())
    sys.modules[module.__name__] = module
    if str(path.parent.resolve()) not in sys.path:
        sys.path.append(str(path.parent.resolve()))  # So that it can import its neighbours, as a script can.
    try:
        exec(compile(read_bytes(path, _MAX_BYTES), module.__file__, "exec"), vars(module))
    except Exception as error:
        raise InputError(f"reward_funcs: running {path} raised {describe_error(error)}") from error
    return module
