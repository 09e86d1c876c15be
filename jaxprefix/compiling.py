"""`jax.jit` for the package's own programs, with a way to walk the host's code without running them.

`jaxprefix estimate` sets a stand-in. It is handed each program with its arguments, and answers with placeholders.
"""

import contextlib
import contextvars
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

__all__ = ["Compiled", "Placeholder", "compiled", "is_rehearsal", "is_traced", "standing_in"]

StandIn = Callable[["Compiled", dict[str, Any]], Any]

_STAND_IN = contextvars.ContextVar[StandIn | None]("stand-in", default=None)


class Placeholder(np.ndarray):
    """Stands for an array on a device that is not there. It reads as one repeated value, and takes no memory."""

    sharding: jax.sharding.Sharding | None = None


@dataclasses.dataclass(eq=False)
class Compiled:
    """A jitted function.

    Attributes:
        static, donated: The names of the arguments that are static, and of those whose memory the results may take.
        gives: What its results are, in a user's words: one phrase for all, or one for each.
        options: XLA's, which hold unless the function is called within another.
    """

    function: Callable[..., Any]
    static: Sequence[str] = ()
    donated: Sequence[str] = ()
    gives: str | Sequence[str] = "other"
    options: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        functools.update_wrapper(self, self.function)
        jit = functools.partial(jax.jit, self.function, static_argnames=self.static, donate_argnames=self.donated)
        self.name = self.function.__name__.lstrip("_")
        self.jitted = jit(compiler_options=self.options)
        self._nested = jit() if self.options else self.jitted

    def __call__(self, *arguments: Any) -> Any:
        stand_in = _STAND_IN.get()
        if (stand_in or self.options) and is_traced(arguments):
            return self._nested(*arguments)
        if stand_in:
            return stand_in(self, inspect.signature(self.function).bind(*arguments).arguments)
        return self.jitted(*arguments)

    def precompile(self, *arguments: Any) -> None:
        """Compile for arguments like these now, so that a later call does not have to."""
        if not is_rehearsal():
            self.jitted.lower(*arguments).compile()

    def eval_shape(self, *arguments: Any) -> Any:
        return self.jitted.eval_shape(*arguments)


def compiled(**fields: Any) -> Callable[[Callable[..., Any]], Compiled]:
    """Decorate a function that reads or makes arrays of a model's size. The `fields` are those of `Compiled`."""
    return functools.partial(Compiled, **fields)


@contextlib.contextmanager
def standing_in(stand_in: StandIn) -> Iterator[None]:
    """Within the block, call `stand_in(program, arguments)` in place of every `compiled` program."""
    token = _STAND_IN.set(stand_in)
    try:
        yield
    finally:
        _STAND_IN.reset(token)


def is_rehearsal() -> bool:
    """Whether a stand-in is set, so that no weights are needed."""
    return _STAND_IN.get() is not None


def is_traced(*trees: PyTree) -> bool:
    """Whether any leaf is abstract, as it is inside a caller's `jax.jit`."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))
