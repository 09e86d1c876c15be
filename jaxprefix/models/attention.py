"""Softmax attention, as a layer's mixer."""

import dataclasses
import math
from typing import Literal

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxprefix.kernels.attention import AttentionSpec
from jaxprefix.models.architecture import Architecture
from jaxprefix.models.blocks import Runner
from jaxprefix.models.leaves import Linear, rms_norm
from jaxprefix.models.rope import RopeTables, rotate
from jaxprefix.sharding import split_features

__all__ = ["Attention"]

Heads = Float[Array, "*tokens heads d"]


@dataclasses.dataclass(frozen=True)
class Attention:
    """Grouped-query attention. With no switch set, it is Llama's.

    Attributes:
        qkv_bias, output_bias: Whether those linear maps have a bias.
        fused: Whether one matrix gives the queries, the keys and the values, in this order.
        qk_norm: Normalises the queries and the keys: each "head" alone as in Qwen3, or "all" together as in OLMo.
        qk_bias: Whether queries and keys get a bias that is a parameter of its own, as in Huginn.
        adjacent_pairs: Whether RoPE turns the channels `(2j, 2j + 1)` together, in place of `(j, j + d/2)`.
        scale: The factor on the scores. The default is `1 / sqrt(head_dim)`.
        soft_cap: If it is set, a score `s` becomes `soft_cap * tanh(s / soft_cap)`.
        output_gate: Whether `q_proj` gives a gate after each head's query, whose sigmoid multiplies the head's output.
    """

    qkv_bias: bool = False
    output_bias: bool = False
    fused: bool = False
    qk_norm: Literal["head", "all"] | None = None
    qk_bias: bool = False
    adjacent_pairs: bool = False
    scale: float | None = None
    soft_cap: float | None = None
    output_gate: bool = False

    @property
    def reach(self) -> int:
        return 0

    def inputs(
        self, arch: Architecture, module: nn.Module, x: Float[Array, "*tokens D"], rope_tables: RopeTables | None
    ) -> tuple[Heads, Heads, Heads, Heads | None]:
        q, k, v = self._projected(arch, x)
        gate = None
        if self.output_gate:
            q, gate = jnp.unstack(q.reshape(*x.shape[:-1], -1, 2, arch.head_dim), axis=-2)
            q = q.reshape(*x.shape[:-1], -1)
        if self.qk_norm == "all":
            q = rms_norm(arch, "q_norm")(q)
            k = rms_norm(arch, "k_norm")(k)
        q, k, v = (joined.reshape(*x.shape[:-1], -1, arch.head_dim) for joined in (q, k, v))
        if self.qk_bias:
            q_bias, k_bias = module.param("qk_bias", nn.initializers.zeros, (2, 1, *q.shape[-2:]))
            q += jnp.broadcast_to(q_bias, q.shape)
            k += jnp.broadcast_to(k_bias, k.shape)
        if self.qk_norm == "head":
            q = rms_norm(arch, "q_norm")(q)
            k = rms_norm(arch, "k_norm")(k)
        if rope_tables is not None:
            q = rotate(q, rope_tables, self.adjacent_pairs)
            k = rotate(k, rope_tables, self.adjacent_pairs)
        if self.scale is not None:
            q *= self.scale * math.sqrt(arch.head_dim)  # The kernels divide by this square root.
        return q, k, v, gate

    def mix(self, arch: Architecture, runner: Runner, inputs: tuple[Heads, Heads, Heads, Heads | None]) -> Heads:
        q, k, v, gate = inputs
        attended = runner.attend(q, k, v, AttentionSpec(arch.arithmetic, self.soft_cap))
        return attended if gate is None else attended * nn.sigmoid(gate)

    def output(self, arch: Architecture, module: nn.Module, mixed: Heads) -> Float[Array, "*tokens D"]:
        joined_heads = mixed.reshape(*mixed.shape[:-2], -1)
        return Linear(arch, arch.hidden_size, self.output_bias, name="o_proj")(joined_heads)

    def _projected(self, arch: Architecture, x: Float[Array, "*tokens D"]) -> list[Float[Array, "*tokens _"]]:
        """Compute the queries, the keys and the values, each with all its heads on one axis."""
        query_width = arch.num_attention_heads * arch.head_dim * (2 if self.output_gate else 1)
        key_width = arch.num_key_value_heads * arch.head_dim
        if self.fused:
            qkv = Linear(arch, query_width + 2 * key_width, self.qkv_bias, name="qkv_proj")(x)
            return split_features(qkv, [query_width, query_width + key_width])
        q = Linear(arch, query_width, self.qkv_bias, name="q_proj")(x)
        k = Linear(arch, key_width, self.qkv_bias, name="k_proj")(x)
        v = Linear(arch, key_width, self.qkv_bias, name="v_proj")(x)
        return [q, k, v]
