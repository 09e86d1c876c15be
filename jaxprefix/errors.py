"""The exceptions that jaxprefix raises for mistakes a user can mend."""

__all__ = ["BindingError", "InputError", "JaxprefixError", "UnsupportedError"]


class JaxprefixError(Exception):
    """The base of every named exception; the command line prints these without a traceback."""


class BindingError(JaxprefixError, RuntimeError):
    """Saved work met a model other than the one it was computed with."""


class InputError(JaxprefixError, ValueError):
    """A file, config or argument is malformed; the message gives the place and the cause."""


class UnsupportedError(InputError):
    """The input is well formed, but asks for an option that is not implemented or exceeds a stated limit."""
