"""The exceptions that jaxprefix raises for mistakes a user can mend."""

import contextlib
from collections.abc import Iterator

__all__ = [
    "BindingError",
    "ChangedInputError",
    "InputError",
    "JaxprefixError",
    "RewardError",
    "UnsupportedError",
    "explaining_out_of_memory",
    "is_out_of_memory",
]


class JaxprefixError(Exception):
    """The base of every named exception; the command line prints these without a traceback.

    Example:
        >>> try:
        ...     jp.prefix_program(actor, [])
        ... except jp.JaxprefixError as error:
        ...     print(type(error).__name__)
        InputError
    """


class BindingError(JaxprefixError, RuntimeError):
    """Saved work met a model other than the one it was computed with. The message names what differs.

    Example:
        >>> program = jp.prefix_program(actor, [1, 9, 4])
        >>> program.extend(actor.with_role("reference"), [7])
        Traceback (most recent call last):
        jaxprefix.errors.BindingError: This program is bound to another model state: it was made for the role 'actor'...
    """


class InputError(JaxprefixError, ValueError):
    """A file, config or argument is malformed; the message gives the place and the cause.

    Example:
        >>> jp.score(actor, np.array([[1, 9]]), np.array([[True, True]]))
        Traceback (most recent call last):
        jaxprefix.errors.InputError: Row 0 scores position 0, which has nothing before it to be predicted from.
    """


class UnsupportedError(InputError):
    """The input is well formed, but asks for an option that is not implemented or exceeds a stated limit.

    Example:
        >>> actor.logits(np.array([[1, 9]]), depth=2)
        Traceback (most recent call last):
        jaxprefix.errors.UnsupportedError: depth=2 needs a looped model...
    """


class RewardError(InputError):
    """A reward function raised, took too long or gave no rewards. All of a run's processes raise this together."""


class ChangedInputError(BindingError, InputError):
    """A stored run or adapter met an input other than the one that it was trained with."""


def is_out_of_memory(error: Exception) -> bool:
    """XLA has no exception of its own for a device that is full. It says so in a `RuntimeError` or a `ValueError`."""
    return (
        not isinstance(error, JaxprefixError) and "RESOURCE_EXHAUSTED" in str(error) and "memory" in str(error).lower()
    )


@contextlib.contextmanager
def explaining_out_of_memory(remedy: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise JaxprefixError(f"The device ran out of memory. {remedy}") from error
