"""Run stacks of layers, and the modules between them, so that the backward pass recomputes what they do not save."""

import functools
from collections.abc import Callable, Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from jaxprefix.compiling import compiled
from jaxprefix.kernels import fused
from jaxprefix.kernels.attention import ATTENDED
from jaxprefix.kernels.products import Arithmetic, prepared
from jaxprefix.models.architecture import Architecture
from jaxprefix.models.depths import Loop
from jaxprefix.models.layers import apply_layer
from jaxprefix.models.layout import Layout
from jaxprefix.models.scan import ordered_scan
from jaxprefix.parameters import param_spec

__all__ = ["layer_stack", "per_token", "unstacked"]


def layer_stack(arch: Architecture, layers: PyTree, layout: Layout) -> Loop:
    """Make a function that runs all `layers`, given the residual stream and the layers' memory.

    Args:
        layers: The layers' parameters. They are scanned if they are stacked, and unrolled if they are a tuple from
            `unstacked`. None stands for a stack that has no layers.
    """
    if layers is None:
        return lambda x, memory: (x, None)

    rope_tables = arch.rope.tables(layout.positions)
    policy = _saving(layout.saved_names(is_looped=bool(arch.depth)))
    layer = jax.checkpoint(functools.partial(apply_layer, arch, layout, rope_tables), prevent_cse=False, policy=policy)

    def unrolled(x: Array, memory: PyTree) -> tuple[Array, PyTree]:
        visits = []
        for index, params in enumerate(layers):
            x, kept = layer(x, params, _element(memory, index), None)
            visits.append(kept)
        return x, jax.tree.map(lambda *kept: jnp.stack(kept), *visits)

    if isinstance(layers, tuple):
        return unrolled

    # In a looped model, the last layer's output at every token feeds the next loop.
    count = _layer_count(layers)
    is_last = None if arch.depth else jnp.arange(count) == count - 1

    def scanned(x: Array, memory: PyTree) -> tuple[Array, PyTree]:
        return ordered_scan(layer, x, weights=layers, memory=memory, activations=is_last)

    return scanned


def per_token(module: nn.Module, params: PyTree, layout: Layout) -> Callable[[Array], Array]:
    """Make a function that applies a Flax `module`, which acts on every token alone, with these `params`."""

    def apply(params: PyTree, x: Array) -> PyTree:
        return module.apply({"params": params}, x)

    recomputed = jax.checkpoint(functools.partial(layout.map, apply), prevent_cse=False)
    return functools.partial(recomputed, params)


@compiled(static=["arithmetic"], gives="weights for decoding")
def unstacked(stacks: dict[str, PyTree], arithmetic: Arithmetic) -> dict[str, tuple[PyTree, ...]]:
    """Turn each stack into a tuple of layers, whose linear maps are `prepared`."""

    def prepare(path: jax.tree_util.KeyPath, x: Array) -> PyTree:
        spec = param_spec([part.key for part in path])
        return prepared(x, arithmetic) if spec.kind == "linear" else x

    def unstack(layers: PyTree) -> tuple[PyTree, ...]:
        indices = range(_layer_count(layers))
        return tuple(jax.tree.map_with_path(prepare, _element(layers, index)) for index in indices)

    return {name: unstack(layers) for name, layers in stacks.items()}


def _saving(names: Sequence[str]) -> Callable[..., bool]:
    """Make the policy for `jax.checkpoint` that saves the values of these `names`."""
    policy = jax.checkpoint_policies.save_only_these_names(*names)
    if ATTENDED in names:
        return jax.checkpoint_policies.save_from_both_policies(policy, fused.is_kernel_output)
    return policy


def _layer_count(layers: PyTree) -> int:
    return len(jax.tree.leaves(layers)[0])


def _element(stacked: PyTree, index: int) -> PyTree:
    return jax.tree.map(lambda x: x[index], stacked)
