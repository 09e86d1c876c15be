"""Wrap `jax.jit` for the package's own programs, so that the host's code can be run without running them.

`jaxprefix estimate` *rehearses* a run in this way. It installs a *stand-in*: a function that is called in place of each
compiled program, with that program and its arguments, and that returns placeholders for the results.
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
    """A device array's substitute in a rehearsal. All of its elements are one repeated value, so it takes no memory."""

    sharding: jax.sharding.Sharding | None = None


@dataclasses.dataclass(eq=False)
class Compiled:
    """A jitted function that a stand-in can replace. It takes only positional arguments.

    Attributes:
        function: The Python function to compile.
        static: The names of the static arguments.
        donated: The names of the arguments whose memory the results may reuse.
        gives: The label of the results in a memory estimate, such as "gradient": one for all, or one for each result.
        options: XLA's compiler options. They do not apply when the function is called inside another jitted function.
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
        # JAX accepts compiler options only on the outermost `jax.jit`.
        self._nested = jit() if self.options else self.jitted

    def __call__(self, *arguments: Any) -> Any:
        stand_in = _STAND_IN.get()
        # Inside another program, this function is only traced, so neither a stand-in nor the options apply. Looking
        # for tracers walks every argument, so it is skipped when the answer would change nothing.
        if (stand_in or self.options) and is_traced(arguments):
            return self._nested(*arguments)
        if stand_in:
            named_arguments = inspect.signature(self.function).bind(*arguments).arguments
            return stand_in(self, named_arguments)
        return self.jitted(*arguments)

    def precompile(self, *arguments: Any) -> None:
        """Compile for arguments like these now, so that a later call does not have to."""
        if not is_rehearsal():
            self.jitted.lower(*arguments).compile()

    def eval_shape(self, *arguments: Any) -> Any:
        """Return the shapes and dtypes of the results, without compiling or running anything."""
        return self.jitted.eval_shape(*arguments)


def compiled(**fields: Any) -> Callable[[Callable[..., Any]], Compiled]:
    """Make a decorator that builds a `Compiled` with these `fields`. Use it for any program on model-sized arrays."""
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
    """Return whether a stand-in is installed, in which case no program runs and no real weights are needed."""
    return _STAND_IN.get() is not None


def is_traced(*trees: PyTree) -> bool:
    """Return whether any leaf is a tracer, as it is inside a caller's `jax.jit`."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))
