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
from jaxprefix.kernels.blocks import element
from jaxprefix.kernels.products import Arithmetic, prepared, rounded_weights
from jaxprefix.models.architecture import Architecture
from jaxprefix.models.depths import Loop
from jaxprefix.models.experts import Experts
from jaxprefix.models.layers import LayerSettings, apply_layer
from jaxprefix.models.layout import Layout
from jaxprefix.models.patterns import Cycle, Stack
from jaxprefix.models.rope import Rope
from jaxprefix.models.routing import ROUTES
from jaxprefix.models.scan import ordered_scan
from jaxprefix.parameters import param_spec

__all__ = ["layer_stack", "layer_stacks", "per_token", "unstacked"]

_NO_WINDOW = 2**30  # The window of a layer that has none, in a stack where others do.


def layer_stacks(arch: Architecture, cycles: Sequence[Cycle], params: PyTree, layout: Layout) -> Loop:
    """Make a function that runs all layers of `cycles`, given the residual stream and the layers' memory.

    The memory, and what is kept of the layers, are dictionaries by the stacks' names.

    Args:
        params: The model's parameters. Stacks are scanned, unless they have been `unstacked`. They are then unrolled.
    """
    loops = [_cycle_loop(arch, cycle, params, layout) for cycle in cycles]

    def run(x: Array, memory: dict[str, PyTree]) -> tuple[Array, dict[str, PyTree]]:
        kept = {}
        for loop in loops:
            x, of_cycle = loop(x, memory)
            kept.update(of_cycle)
        return x, kept

    return run


def layer_stack(arch: Architecture, stack: Stack | None, params: PyTree, layout: Layout) -> Loop:
    """Make a function like that of `layer_stacks` for one stack, or for none. It takes and gives no dictionaries."""
    if stack is None:
        return lambda x, memory: (x, None)
    loop = _cycle_loop(arch, (stack,), params, layout)

    def run(x: Array, memory: PyTree) -> tuple[Array, PyTree]:
        x, kept = loop(x, {stack.name: memory})
        return x, kept[stack.name]

    return run


def _cycle_loop(arch: Architecture, cycle: Cycle, params: PyTree, layout: Layout) -> Loop:
    names = [stack.name for stack in cycle]
    weights = {name: params[name] for name in names}
    is_unrolled = isinstance(weights[names[0]], tuple)
    layers = {stack.name: _layer(arch, stack, layout) for stack in cycle}
    settings = {stack.name: _settings(arch, stack, layout, is_unrolled) for stack in cycle}

    def one_of_each(x: Array, weights: PyTree, memory: PyTree, settings: PyTree) -> tuple[Array, PyTree]:
        kept = {}
        for name in names:
            x, kept[name] = layers[name](x, weights[name], memory[name], settings[name])
        return x, kept

    def scanned(x: Array, memory: dict[str, PyTree]) -> tuple[Array, PyTree]:
        own_memory = {name: memory[name] for name in names}
        return ordered_scan(one_of_each, x, weights=weights, memory=own_memory, activations=settings)

    def unrolled(x: Array, memory: dict[str, PyTree]) -> tuple[Array, PyTree]:
        visits = []
        for index in range(len(cycle[0].layers)):
            own_weights = {name: weights[name][index] for name in names}
            own_memory = {name: element(memory[name], index) for name in names}
            x, kept = one_of_each(x, own_weights, own_memory, element(settings, index))
            visits.append(kept)
        return x, jax.tree.map(lambda *kept: jnp.stack(kept), *visits)

    return unrolled if is_unrolled else scanned


def _layer(arch: Architecture, stack: Stack, layout: Layout) -> Callable[..., tuple[Array, PyTree]]:
    """Make the function that applies any one layer of `stack`."""
    ropes = _ropes(stack)
    any_rope = next((rope for rope in ropes if rope), None)
    if any_rope is None:
        rope_tables = None
    elif len(ropes) == 1:
        rope_tables = any_rope.tables(layout.positions)
    else:
        rope_tables = jnp.stack([(rope or any_rope.switched_off()).tables(layout.positions) for rope in ropes])
    layer = functools.partial(apply_layer, arch, stack.blocks[0], layout, rope_tables)
    policy = _saving(layout.saved_names(is_looped=bool(arch.depth)))
    return jax.checkpoint(layer, prevent_cse=False, policy=policy)


def _ropes(stack: Stack) -> list[Rope | None]:
    """List the distinct ropes of a stack's layers."""
    return list(dict.fromkeys(block.rope for block in stack.blocks))


def _settings(arch: Architecture, stack: Stack, layout: Layout, is_unrolled: bool) -> LayerSettings:
    """Give the settings of all layers of `stack`, on a leading axis."""
    settings = LayerSettings(window=None, rope=None, is_last=None)
    if any(block.window for block in stack.blocks):
        windows = [min(block.window or _NO_WINDOW, _NO_WINDOW) for block in stack.blocks]
        settings = settings._replace(window=jnp.array(windows, jnp.int32))
    ropes = _ropes(stack)
    if len(ropes) > 1:
        settings = settings._replace(rope=jnp.array([ropes.index(block.rope) for block in stack.blocks], jnp.int32))
    if layout.routes is not None and isinstance(stack.blocks[0].feed_forward, Experts):
        # The balancing loss reads every token's routing, so even the last of these layers skips none.
        return settings._replace(number=jnp.array(stack.layers))
    # Decoding reads the output at every token, and so does the next loop of a looped model.
    last_layer = arch.num_hidden_layers - 1
    if last_layer in stack.layers and not (is_unrolled or arch.depth):
        settings = settings._replace(is_last=jnp.array(stack.layers) == last_layer)
    return settings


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
        if spec.kind == "experts" and arithmetic.bf16 and x.dtype == jnp.float32:
            return rounded_weights(x)
        return prepared(x, arithmetic) if spec.kind == "linear" else x

    def unstack(layers: PyTree) -> tuple[PyTree, ...]:
        indices = range(_layer_count(layers))
        return tuple(jax.tree.map_with_path(prepare, element(layers, index)) for index in indices)

    return {name: unstack(layers) for name, layers in stacks.items()}


def _saving(names: Sequence[str]) -> Callable[..., bool]:
    """Make the policy for `jax.checkpoint` that saves the values of these `names`, and any routes."""
    policy = jax.checkpoint_policies.save_only_these_names(*names, ROUTES)
    if ATTENDED in names:
        return jax.checkpoint_policies.save_from_both_policies(policy, fused.is_kernel_output)
    return policy


def _layer_count(layers: PyTree) -> int:
    return len(jax.tree.leaves(layers)[0])
