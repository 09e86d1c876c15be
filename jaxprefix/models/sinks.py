"""Attention in which each head has a learned sink, as in gpt-oss."""

import dataclasses

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from jaxprefix.kernels.attention import AttentionSpec
from jaxprefix.models.architecture import Architecture
from jaxprefix.models.attention import Attention
from jaxprefix.models.blocks import Runner
from jaxprefix.models.rope import RopeTables

__all__ = ["SinkAttention"]


@dataclasses.dataclass(frozen=True)
class SinkAttention(Attention):
    """A sink is one more logit in a head's softmax. It has no value, so through it a head can attend to nothing.

    The sinks take the place of `output_gate`, which must be off.
    """

    def inputs(
        self, arch: Architecture, module: nn.Module, x: Float[Array, "*tokens D"], rope_tables: RopeTables | None
    ) -> PyTree:
        q, k, v, _ = super().inputs(arch, module, x, rope_tables)
        sinks = module.param("sinks", nn.initializers.normal(arch.initializer_range), (arch.num_attention_heads,))
        return q, k, v, jnp.broadcast_to(sinks, q.shape[:-1])

    def mix(self, arch: Architecture, runner: Runner, inputs: PyTree) -> Float[Array, "*tokens H d"]:
        q, k, v, sinks = inputs
        return runner.attend(q, k, v, AttentionSpec(arch.arithmetic, self.soft_cap, sinks=sinks))
