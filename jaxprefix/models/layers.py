"""One transformer layer. `transformer_layer` is its mathematics; the rest of this file initialises and runs it."""

import dataclasses
from collections.abc import Callable
from typing import Protocol

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from jaxprefix.kernels.attention import AttentionSpec
from jaxprefix.models.architecture import Architecture
from jaxprefix.models.layout import Layout, Products
from jaxprefix.models.leaves import Linear, rms_norm

__all__ = ["BRANCH_OUTPUTS", "apply_layer", "init_layers", "transformer_layer"]

BRANCH_OUTPUTS = ("o_proj", "down_proj")
"""The linear maps whose outputs are added to the residual stream. The stream can be rebuilt from these alone."""


class Runner(Protocol):
    """Carries out the steps of a layer, either to draw its parameters or to apply them to a `Layout`."""

    def per_token(self, name: str, function: Callable[..., PyTree], *inputs: Array) -> PyTree:
        """Compute `function(module, *inputs)`, where `module` is the Flax module that holds the parameters `name`.

        The function must act on every token alone, because a layout may call it on one block of tokens at a time.
        """

    def attend(self, q: Array, k: Array, v: Array) -> Array:
        """Attend to each token's ancestors. This is the only step in which tokens meet."""


def transformer_layer(
    arch: Architecture, runner: Runner, x: Float[Array, "*tokens D"], rope_tables: Float[Array, "*tokens 2 pairs"]
) -> Float[Array, "*tokens D"]:
    """Add attention and then a gated MLP to the residual stream `x`, with a norm before each."""

    def before_attention(module: nn.Module, x: Array, rope_tables: Array) -> tuple[Array, Array, Array]:
        with jax.named_scope("attention"):
            normed = rms_norm(arch, "input_layernorm")(x)
            q, k, v = _queries_keys_values(arch, module, normed)
            return arch.rope.rotate(q, rope_tables), arch.rope.rotate(k, rope_tables), v

    def after_attention(module: nn.Module, x: Array, attended: Array) -> Array:
        with jax.named_scope("attention"):
            joined_heads = attended.reshape(*x.shape[:-1], -1)
            branch = Linear(arch, arch.hidden_size, arch.output_bias, name="o_proj")(joined_heads)
            x = _add_residual(arch, x, branch, "input_layernorm_2")
        with jax.named_scope("mlp"):
            normed = rms_norm(arch, "post_attention_layernorm")(x)
            branch = _gated_mlp(arch, normed)
            return _add_residual(arch, x, branch, "post_attention_layernorm_2")

    q, k, v = runner.per_token("before", before_attention, x, rope_tables)
    with jax.named_scope("attention"):
        attended = runner.attend(q, k, v)
    return runner.per_token("after", after_attention, x, attended)


def _queries_keys_values(
    arch: Architecture, module: nn.Module, x: Float[Array, "*tokens D"]
) -> tuple[Float[Array, "*tokens H d"], Float[Array, "*tokens G d"], Float[Array, "*tokens G d"]]:
    def heads(name: str, count: int) -> Float[Array, "*tokens count d"]:
        projected = Linear(arch, count * arch.head_dim, arch.qkv_bias, name=name)(x)
        return projected.reshape(*x.shape[:-1], count, arch.head_dim)

    if arch.fused_projections:
        q, k, v = jnp.split(heads("qkv_proj", 3 * arch.num_attention_heads), 3, axis=-2)
    else:
        q = heads("q_proj", arch.num_attention_heads)
        k = heads("k_proj", arch.num_key_value_heads)
        v = heads("v_proj", arch.num_key_value_heads)
    if arch.qk_bias:
        q_bias, k_bias = module.param("qk_bias", nn.initializers.zeros, (2, 1, *q.shape[-2:]))
        q += jnp.broadcast_to(q_bias, q.shape)
        k += jnp.broadcast_to(k_bias, k.shape)
    if arch.qk_norm:
        q = rms_norm(arch, "q_norm")(q)
        k = rms_norm(arch, "k_norm")(k)
    return q, k, v


def _gated_mlp(arch: Architecture, x: Float[Array, "*tokens D"]) -> Float[Array, "*tokens D"]:
    if arch.fused_projections:
        gate_and_up = Linear(arch, 2 * arch.intermediate_size, arch.mlp_bias, name="gate_up_proj")(x)
        gate, up = jnp.split(gate_and_up, 2, axis=-1)
    else:
        gate = Linear(arch, arch.intermediate_size, arch.mlp_bias, name="gate_proj")(x)
        up = Linear(arch, arch.intermediate_size, arch.mlp_bias, name="up_proj")(x)
    return Linear(arch, arch.hidden_size, arch.mlp_bias, name="down_proj")(nn.silu(gate) * up)


def _add_residual(arch: Architecture, x: Array, branch: Array, second_norm: str) -> Array:
    """Add `branch` to the stream. Ouro normalises the branch first, and Huginn normalises the sum."""
    if arch.second_norms == "branch":
        return x + rms_norm(arch, second_norm)(branch)
    if arch.second_norms == "sum":
        return rms_norm(arch, second_norm)(x + branch)
    return x + branch


def init_layers(arch: Architecture, count: int, key: PRNGKeyArray) -> PyTree:
    """Draw the parameters of `count` layers, stacked on a leading axis."""
    x = jnp.zeros((1, arch.hidden_size))
    rope_tables = arch.rope.tables(jnp.arange(1))

    def init_layer(keys: PRNGKeyArray) -> PyTree:
        runner = _Initializing({"before": keys[0], "after": keys[1]})
        transformer_layer(arch, runner, x, rope_tables)
        return runner.params

    return jax.vmap(init_layer)(jax.random.split(key, (count, 2)))


def apply_layer(
    arch: Architecture,
    layout: Layout,
    rope_tables: Float[Array, "*tokens 2 pairs"],
    x: Float[Array, "*tokens D"],
    params: PyTree,
    memory: PyTree,
    is_last: Bool[Array, ""] | None,
) -> tuple[Float[Array, "*tokens D"], PyTree]:
    """Apply one layer to the tokens of `layout`. Return the new stream, and what `layout` keeps of this visit.

    Args:
        memory: This visit's slice of `Layout.memory`.
        is_last: Whether this is the model's last layer; None if that is not known.
    """
    runner = _Applying(arch, layout, params, memory, is_last, known=layout.recall(memory))
    x = transformer_layer(arch, runner, x, rope_tables)
    return x, layout.keep(runner.state, runner.recorded)


class _PerToken(nn.Module):
    """Holds the parameters of the modules that `function` creates."""

    function: Callable[..., PyTree]

    @nn.compact
    def __call__(self, *inputs: Array) -> PyTree:
        return self.function(self, *inputs)


@dataclasses.dataclass
class _Initializing:
    """A `Runner` that draws each step's parameters from its own key, and collects them in `params`."""

    keys: dict[str, PRNGKeyArray]
    params: dict[str, PyTree] = dataclasses.field(default_factory=dict)

    def per_token(self, name: str, function: Callable[..., PyTree], *inputs: Array) -> PyTree:
        result, variables = _PerToken(function, parent=None).init_with_output(self.keys[name], *inputs)
        self.params[name] = variables["params"]
        return result

    def attend(self, q: Array, k: Array, v: Array) -> Array:
        return q  # Only the shape matters.


@dataclasses.dataclass
class _Applying:
    """A `Runner` for one visit to a layer.

    Attributes:
        known: The products that an earlier pass recorded, and that are not computed again.
        recorded: Collects the products that the layout wants to record.
        state: Receives what later tokens need from this visit's attention.
    """

    arch: Architecture
    layout: Layout
    params: PyTree
    memory: PyTree
    is_last: Bool[Array, ""] | None
    known: Products
    recorded: Products = dataclasses.field(default_factory=dict)
    state: PyTree = None

    def per_token(self, name: str, function: Callable[..., PyTree], *inputs: Array) -> PyTree:
        records = self.layout.records

        def apply(params: PyTree, known: Products, *inputs: Array) -> tuple[PyTree, Products]:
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

    def attend(self, q: Array, k: Array, v: Array) -> Array:
        # Once it has their keys and values, the model's last layer can skip the tokens whose output nobody reads.
        if self.is_last is not None:
            self.layout = self.layout.only_outputs(self.is_last)
        attended, self.state = self.layout.attend(q, k, v, self.memory, AttentionSpec(self.arch.arithmetic))
        return attended
