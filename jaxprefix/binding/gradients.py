"""Gradients that remember the weights they were taken at."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PyTree

from jaxprefix.binding.model import Model
from jaxprefix.binding.seal import opened, sealed
from jaxprefix.binding.stamp import Identity, Stamp
from jaxprefix.compiling import is_traced
from jaxprefix.errors import InputError

__all__ = ["Gradients"]


@dataclasses.dataclass(frozen=True)
class _Structure:
    """The static part of a `Gradients` pytree.

    Attributes:
        origin: The stamp of the gradient that was flattened, for a map that erases the seal. It is not compared, so it
            causes no compilation. A jitted function may so be handed an old one, and must never read it.
    """

    identity: Identity
    origin: Stamp | None = dataclasses.field(compare=False, repr=False)


@dataclasses.dataclass(frozen=True, eq=False)
class _Sealed:
    """The binding of a gradient that was rebuilt from leaves. They may be anything, such as shapes."""

    structure: _Structure
    seal: Any


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, eq=False)
class Gradients:
    """A gradient, bound to the model state that it was taken at.

    It can be added, subtracted, scaled and passed to `sum`, `jax.tree.map`, `optax.global_norm` and `jax.jit`, and it
    keeps its binding. Combining the gradients of two model states raises `BindingError`: at once with `+` and `-`, and
    at the update with `jax.tree.map`. As a pytree it has one leaf after its parameters, which holds the binding in
    numbers too small to count in a norm. Under `jax.jit` a `jax.tree.map` may only scale, clip and add; use `map` for
    anything else there.

    Attributes:
        params: A tree of arrays, shaped like the model's `params`.

    Example:
        >>> replay = jp.score(actor, np.array([[1, 9, 4]]), np.array([[False, True, True]]))
        >>> first = replay.backward(actor, np.array([[0.0, 1.0, 0.0]]))
        >>> second = replay.backward(actor, np.array([[0.0, 0.0, 1.0]]))
        >>> mean = (first + second) / 2
        >>> bool(optax.tree.norm(mean) == optax.tree.norm(mean.params))
        True
    """

    params: PyTree[Float[Array, "..."]]
    _binding: Stamp | _Sealed = dataclasses.field(repr=False)

    __array_ufunc__ = None  # A NumPy scalar on the left then leaves the product to `__rmul__`.

    @classmethod
    def of(cls, model: Model, params: PyTree) -> Self:
        """Bind a plain tree, such as `jax.grad` gives, to `model` as it is now. You vouch that it was taken there."""
        try:
            chex.assert_trees_all_equal_shapes(model.params, params)
        except AssertionError as error:
            raise InputError(f"The gradient is not shaped like the model's parameters. {error}") from None
        return cls(params, Stamp.of(model))

    def map(self, function: Callable[[Array], Array]) -> Self:
        """Apply `function` to the gradient of each parameter."""
        return self.replace(params=jax.tree.map(function, self.params))

    def replace(self, **changes: Any) -> Self:
        """Give the same binding other `params`."""
        return dataclasses.replace(self, **changes)

    def __add__(self, other: Self | int) -> Self:
        if isinstance(other, int) and other == 0:  # `sum` starts from 0.
            return self
        return self._combined(jnp.add, other)

    __radd__ = __add__

    def __sub__(self, other: Self) -> Self:
        return self._combined(jnp.subtract, other)

    def __neg__(self) -> Self:
        return self.map(jnp.negative)

    def __mul__(self, factor: ArrayLike) -> Self:
        return self._scaled(jnp.multiply, factor)

    __rmul__ = __mul__

    def __truediv__(self, divisor: ArrayLike) -> Self:
        return self._scaled(jnp.divide, divisor)

    def _combined(self, operation: Callable[[Array, Array], Array], other: object) -> Self:
        if not isinstance(other, Gradients):
            raise InputError(
                f"A gradient can be combined only with another jp.Gradients, not with a {type(other).__name__}. "
                "Bind a plain tree with jp.Gradients.of(model, tree)."
            )
        stamp = self._stamp.check(other._stamp, "gradient")
        return type(self)(stamp.poison(jax.tree.map(operation, self.params, other.params)), stamp)

    def _scaled(self, operation: Callable[[Array, Array], Array], number: ArrayLike) -> Self:
        if isinstance(number, Gradients) or np.ndim(number):
            raise InputError("A gradient can be multiplied or divided only by a single number.")
        return self.map(lambda x: operation(x, jnp.asarray(number).astype(x.dtype)))

    @property
    def _stamp(self) -> Stamp:
        if isinstance(self._binding, Stamp):
            return self._binding
        structure = self._binding.structure
        stamp, is_erased = opened(structure.identity, self._binding.seal)
        if structure.origin is not None and not is_traced(is_erased) and is_erased:
            return structure.origin
        return stamp

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], _Structure]:
        binding = self._binding
        if isinstance(binding, Stamp):
            binding = _Sealed(_Structure(binding.identity, binding), sealed(binding))
        structure = binding.structure
        if is_traced(binding.seal, structure.origin):
            structure = _Structure(structure.identity, None)
        elif binding is self._binding and _is_one_seal(binding.seal):
            # The seal may have come from another gradient than the origin did, as in `zeros + gradient`.
            with jax.ensure_compile_time_eval():
                structure = _Structure(structure.identity, self._stamp)
        key = jax.tree_util.GetAttrKey
        return [(key("params"), self.params), (key("_binding"), binding.seal)], structure

    @classmethod
    def tree_unflatten(cls, structure: _Structure, children: tuple[Any, Any]) -> Self:
        params, seal = children
        return cls(params, _Sealed(structure, seal))


def _is_one_seal(leaf: object) -> bool:
    """A map may have put anything in the seal's place: its norm, its shape, or a stack of several."""
    return isinstance(leaf, jax.Array) and leaf.ndim == 1 and not leaf.is_deleted()
