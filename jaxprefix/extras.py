"""Import the libraries of an optional extra."""

import importlib
from typing import Any

from jaxprefix.errors import JaxprefixError

__all__ = ["datasets_library", "speech_library", "wandb_library"]


def datasets_library(needed_by: str) -> Any:
    """Import Hugging Face's `datasets`. If it is missing, the error begins with `needed_by`."""
    return _import_from_extra("datasets", "datasets", needed_by=needed_by)


def speech_library(name: str) -> Any:
    """Import a module of the `speech` extra."""
    return _import_from_extra(name, "speech", needed_by="Speech")


def wandb_library() -> Any:
    """Import the client of Weights & Biases."""
    return _import_from_extra("wandb", "wandb", needed_by="report_to=wandb")


def _import_from_extra(name: str, extra: str, *, needed_by: str) -> Any:
    try:
        module = importlib.import_module(name)
    except ModuleNotFoundError as error:
        missing = error.name
    else:
        # Python imports any plain folder of this name, such as the `wandb/` that holds logs, as an empty package.
        if getattr(module, "__file__", None):
            return module
        missing = name
    raise JaxprefixError(
        f"{needed_by} needs the package {missing}. Install jaxprefix with its {extra} extra: "
        f"pip install '.[{extra}]' in a checkout, or else pip install 'jaxprefix[{extra}] @ URL', "
        "with the git+ or file: URL that it came from."
    )
