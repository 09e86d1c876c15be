"""One transformer layer. `transformer_layer` is its mathematics; the rest of this file initialises and runs it."""

import dataclasses
import zlib
from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from jaxprefix.kernels.attention import AttentionSpec
from jaxprefix.kernels.delta_rule import DeltaInputs
from jaxprefix.models.architecture import Architecture
from jaxprefix.models.blocks import Block, Runner
from jaxprefix.models.layout import Layout, Products, Recurrent
from jaxprefix.models.leaves import rms_norm
from jaxprefix.models.patterns import Stack
from jaxprefix.models.rope import RopeTables
from jaxprefix.models.routing import PROBABILITIES, ROUTES, Routed

__all__ = ["BRANCH_OUTPUTS", "LayerSettings", "apply_layer", "init_layers", "transformer_layer"]

BRANCH_OUTPUTS = ("o_proj", "out_proj", "down_proj")
"""The linear maps whose outputs are added to the residual stream. The stream can be rebuilt from these alone."""


def transformer_layer(
    arch: Architecture, block: Block, runner: Runner, x: Float[Array, "*tokens D"], rope_tables: RopeTables | None
) -> Float[Array, "*tokens D"]:
    """Add the block's mixer and then its feed-forward part to the residual stream `x`."""

    def before_mixing(module: nn.Module, rope_tables: RopeTables | None, x: Array) -> PyTree:
        with jax.named_scope("attention"):
            normed = _branch_input(arch, x, "input_layernorm")
            return block.mixer.inputs(arch, module, normed, rope_tables)

    def after_mixing(module: nn.Module, mixed: PyTree, x: Array) -> Array:
        with jax.named_scope("attention"):
            branch = block.mixer.output(arch, module, mixed)
            x = _add_residual(arch, x, branch, "input_layernorm_2")
        with jax.named_scope("mlp"):
            normed = _branch_input(arch, x, "post_attention_layernorm")
            branch = block.feed_forward(arch, module, normed)
            return _add_residual(arch, x, branch, "post_attention_layernorm_2")

    inputs = runner.per_token("before", before_mixing, rope_tables, x)
    with jax.named_scope("attention"):
        mixed = block.mixer.mix(arch, runner, inputs)
    return runner.per_token("after", after_mixing, mixed, x)


def _branch_input(arch: Architecture, x: Array, first_norm: str) -> Array:
    """Normalise the stream for a branch to read. OLMo's branches read it as it is."""
    return rms_norm(arch, first_norm)(x) if arch.first_norms else x


def _add_residual(arch: Architecture, x: Array, branch: Array, second_norm: str) -> Array:
    """Add `branch` to the stream. Gemma, OLMo and Ouro normalise the branch first, and Huginn normalises the sum."""
    if arch.second_norms == "branch":
        branch = rms_norm(arch, second_norm)(branch)
    x += branch * arch.branch_scale
    if arch.second_norms == "sum":
        x = rms_norm(arch, second_norm)(x)
    return x


def init_layers(arch: Architecture, stack: Stack, key: PRNGKeyArray) -> PyTree:
    """Draw the parameters of a stack's layers, on a leading axis."""
    x = jnp.zeros((1, arch.hidden_size))

    def init_layer(keys: PRNGKeyArray) -> PyTree:
        runner = _Initializing(keys)
        transformer_layer(arch, stack.blocks[0], runner, x, rope_tables=None)
        return runner.params

    return jax.vmap(init_layer)(jax.random.split(key, (len(stack.layers), 2)))


class LayerSettings(NamedTuple):
    """What tells one layer from the others of its stack, apart from its parameters.

    Attributes:
        window: Its window; None if no layer of the stack has one.
        rope: The index of its rope among the stack's; None if the stack has at most one.
        is_last: Whether this is the model's last layer; None if that is not known.
        number: Its number in the model, if its routing is to be reported; otherwise None.
    """

    window: Int[Array, ""] | None
    rope: Int[Array, ""] | None
    is_last: Bool[Array, ""] | None
    number: Int[Array, ""] | None = None


def apply_layer(
    arch: Architecture,
    block: Block,
    layout: Layout,
    rope_tables: RopeTables | None,
    x: Float[Array, "*tokens D"],
    params: PyTree,
    memory: PyTree,
    settings: LayerSettings,
) -> tuple[Float[Array, "*tokens D"], PyTree]:
    """Apply one layer to the tokens of `layout`. Return the new stream, and what `layout` keeps of this visit.

    Args:
        block: Any block of the layer's stack.
        rope_tables: Those of the stack. If it has several ropes, a leading axis lists them.
        memory: This visit's slice of `Layout.memory`.
    """
    if rope_tables is not None and settings.rope is not None:
        rope_tables = rope_tables[settings.rope]
    runner = _Applying(arch, layout, params, memory, settings, known=layout.recall(memory))
    if layout.routes is not None and settings.number is not None:
        runner.known[ROUTES] = jnp.moveaxis(layout.routes[settings.number], 0, -1)
    x = transformer_layer(arch, block, runner, x, rope_tables)
    routing = [runner.recorded.pop(name) for name in (ROUTES, PROBABILITIES) if name in runner.recorded]
    kept = layout.keep(runner.state, runner.recorded)
    return x, kept if settings.number is None else Routed(kept, settings.number, *routing)


class _PerToken(nn.Module):
    """Holds the parameters of the modules that `function` creates."""

    function: Callable[..., PyTree]

    @nn.compact
    def __call__(self, *inputs: PyTree) -> PyTree:
        return self.function(self, *inputs)


@dataclasses.dataclass
class _Initializing:
    """A `Runner` that draws each step's parameters from its own key, and collects them in `params`."""

    keys: PRNGKeyArray
    params: dict[str, PyTree] = dataclasses.field(default_factory=dict)

    def per_token(self, name: str, function: Callable[..., PyTree], *inputs: PyTree) -> PyTree:
        result, variables = _PerToken(function, parent=None).init_with_output(self._key_of(name), *inputs)
        self.params[name] = variables["params"]
        return result

    def attend(self, q: Array, k: Array, v: Array, spec: AttentionSpec) -> Array:
        return q  # Only the shape matters.

    def preceding(self, x: Array, reach: int) -> list[Array]:
        return [x] * reach

    def recur(self, inputs: DeltaInputs) -> Array:
        return inputs.values

    def _key_of(self, name: str) -> PRNGKeyArray:
        """The layer's two keys are for "before" and "after". A mixer's own steps derive theirs from their names."""
        before, after = self.keys
        if name == "before":
            return before
        if name == "after":
            return after
        return jax.random.fold_in(before, zlib.crc32(name.encode()))


@dataclasses.dataclass
class _Applying:
    """A `Runner` for one visit to a layer.

    Attributes:
        known: The products that an earlier pass recorded, and that are not computed again.
        recorded: Collects the products that the layout wants to record.
        state: Receives what later tokens need from this visit's mixer.
    """

    arch: Architecture
    layout: Layout
    params: PyTree
    memory: PyTree
    settings: LayerSettings
    known: Products
    recorded: Products = dataclasses.field(default_factory=dict)
    state: PyTree = None

    def per_token(self, name: str, function: Callable[..., PyTree], *inputs: PyTree) -> PyTree:
        def records(product: str) -> bool:
            if product in (ROUTES, PROBABILITIES):
                return self.settings.number is not None
            return self.layout.records(product)

        def apply(params: PyTree, known: Products, *inputs: PyTree) -> tuple[PyTree, Products]:
            products = {linear: {"known": y} for linear, y in known.items()}
            variables = {"params": params, "products": products}
            result, written = _PerToken(function, parent=None).apply(variables, *inputs, mutable="products")
            recorded = {}
            for linear, values in written["products"].items():
                if "output" in values and records(linear):
                    recorded[linear] = values["output"]
            return result, recorded

        result, recorded = self.layout.map(apply, self.params[name], self.known, *inputs)
        self.recorded.update(recorded)
        return result

    def attend(self, q: Array, k: Array, v: Array, spec: AttentionSpec) -> Array:
        # Once it has their keys and values, the model's last layer can skip the tokens whose output nobody reads.
        if self.settings.is_last is not None:
            self.layout = self.layout.only_outputs(self.settings.is_last)
        attended, self.state = self.layout.attend(q, k, v, self.memory, spec.replace(window=self.settings.window))
        return attended

    def preceding(self, x: Array, reach: int) -> list[Array]:
        taps, tapped = self.layout.preceding(x, reach, self.memory, self.arch.arithmetic)
        self.state = (self.state or Recurrent())._replace(tapped=tapped)
        return taps

    def recur(self, inputs: DeltaInputs) -> Array:
        outputs, writes = self.layout.recur(inputs, self.memory, self.arch.arithmetic)
        self.state = (self.state or Recurrent())._replace(writes=writes)
        return outputs
