"""Check a loss's options, so that a mistyped one is not taken for the default."""

import dataclasses
from typing import Any, Literal, get_args, get_origin

from jaxprefix.errors import InputError

__all__ = ["check_choices"]


def check_choices(loss: Any) -> None:
    """Refuse any field of the dataclass `loss` whose value its `Literal` type does not list."""
    for field in dataclasses.fields(loss):
        value = getattr(loss, field.name)
        if get_origin(field.type) is Literal and value not in get_args(field.type):
            raise InputError(f"{field.name} must be one of {', '.join(get_args(field.type))}, got {value!r}.")
