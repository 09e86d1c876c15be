"""Let `jax.grad` pass through a replay.

The forward pass runs on weights whose gradient is stopped, just as it does without `jax.grad`, so the host still plans
it and a stale program still raises. Its readouts are then tied to the caller's weights by a function that changes
nothing, and whose backward rule is `Replay.backward`.
"""

import dataclasses
import functools
from typing import Any, NoReturn

import jax
from jax import lax
from jaxtyping import Array, PyTree

from jaxprefix.binding import Model
from jaxprefix.compiling import is_traced
from jaxprefix.errors import UnsupportedError
from jaxprefix.kernels.readout import Readout

__all__ = ["ONLY_FIRST_ORDER", "constant", "detached", "tied_to"]

ONLY_FIRST_ORDER = "A replay has only a first derivative. For higher ones, differentiate model.logits."


def detached(model: Model) -> Model:
    """The model to run the forward pass on. Outside `jax.jit`, its arrays are concrete even under `jax.grad`."""
    if not is_traced(model):
        return model
    frozen = constant(model.frozen, "A model's frozen weights have no gradient. Differentiate model.params only.")
    return model.replace(params=lax.stop_gradient(model.params), frozen=frozen)


def constant(tree: PyTree, refusal: str) -> PyTree:
    """`tree` itself. Differentiating it raises an error with the message `refusal`, where a zero would be wrong."""
    return _constant(refusal, tree) if is_traced(tree) else tree


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _constant(refusal: str, tree: PyTree) -> PyTree:
    return tree


@_constant.defjvp
def _refuse_derivative(refusal: str, primals: PyTree, tangents: PyTree) -> NoReturn:
    raise UnsupportedError(refusal)


def tied_to(model: Model, readout: PyTree, work: Any) -> PyTree:
    """`readout`, whose derivative in `model.params` is the gradient of `work`, a `Work` on the `detached` model."""
    if not is_traced(model.params):
        return readout
    leaves, structure = jax.tree.flatten((detached(model).replace(params=None), work))
    on_device = [leaf if isinstance(leaf, jax.Array) else None for leaf in leaves]
    on_host = [None if isinstance(leaf, jax.Array) else leaf for leaf in leaves]
    return _tied(_OnHost(structure, on_host), model.params, readout, on_device)


@dataclasses.dataclass(frozen=True, eq=False)
class _OnHost:
    """The leaves of a tree that must stay NumPy arrays, since the backward pass is planned from them."""

    structure: Any
    leaves: list[Any]

    def joined(self, on_device: list[Array | None]) -> PyTree:
        pairs = zip(self.leaves, on_device, strict=True)
        return jax.tree.unflatten(self.structure, [host if device is None else device for host, device in pairs])


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _tied(on_host: _OnHost, params: PyTree, readout: Readout, on_device: list[Array | None]) -> Readout:
    return readout


def _tied_forward(on_host: _OnHost, params: PyTree, readout: Readout, on_device: list[Array | None]) -> tuple:
    return readout, (constant(params, ONLY_FIRST_ORDER), on_device)


def _tied_backward(on_host: _OnHost, saved: tuple, cotangent: Readout) -> tuple:
    params, on_device = saved
    model, work = on_host.joined(on_device)
    grads = work.gradient(model.replace(params=params), constant(cotangent, ONLY_FIRST_ORDER))
    return grads.params, None, None


_tied.defvjp(_tied_forward, _tied_backward)
