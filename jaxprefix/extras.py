"""Import the libraries of an optional extra."""

import importlib
from typing import Any

from jaxprefix.errors import JaxprefixError

__all__ = ["speech_library"]


def speech_library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        remedy = "Install jaxprefix with its speech extra: pip install '.[speech]' in a checkout, or else "
        remedy += "pip install 'jaxprefix[speech] @ URL', with the git+ or file: URL that it came from."
        raise JaxprefixError(f"Speech needs the package {error.name}. {remedy}") from None
