"""Import the libraries of an optional extra."""

import importlib
from typing import Any

from jaxprefix.errors import JaxprefixError

__all__ = ["speech_library"]


def speech_library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        remedy = "Install jaxprefix with its speech extra: in a checkout, pip install '.[speech]'."
        raise JaxprefixError(f"Speech needs the package {error.name}. {remedy}") from None
