"""Gated DeltaNet (Yang et al., 2024), as a layer's mixer. `kernels.delta_rule` has the recurrence."""

import dataclasses
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxprefix.kernels.delta_rule import DeltaInputs
from jaxprefix.models.architecture import Architecture
from jaxprefix.models.blocks import Runner
from jaxprefix.models.convolution import Depthwise
from jaxprefix.models.leaves import Linear
from jaxprefix.models.rope import RopeTables
from jaxprefix.sharding import split_features

__all__ = ["GatedDeltaNet"]

Heads = Float[Array, "*tokens heads d"]

_LENGTH_EPSILON = 1e-6  # transformers does not take it from the config.


class _Projected(NamedTuple):
    """`signal` holds the queries, the keys and the values before their convolution."""

    signal: Float[Array, "*tokens C"]
    rates: Float[Array, "*tokens H"]
    log_decays: Float[Array, "*tokens H"]
    gate: Float[Array, "*tokens Hv"]


@dataclasses.dataclass(frozen=True)
class GatedDeltaNet:
    """A short convolution, the gated delta rule, and a gated norm.

    Attributes:
        key_heads, key_size: The number and the width of the heads of queries and of keys.
        value_heads, value_size: Those of the values. Each key head serves equally many value heads.
        reach: How many ancestors the convolution reads, which is one less than its width.
    """

    key_heads: int
    key_size: int
    value_heads: int
    value_size: int
    reach: int

    def inputs(
        self, arch: Architecture, module: nn.Module, x: Float[Array, "*tokens D"], rope_tables: RopeTables | None
    ) -> _Projected:
        def projected(name: str, features: int) -> Array:
            return Linear(arch, features, bias=False, name=name)(x)

        value_width = self.value_heads * self.value_size
        return _Projected(
            signal=projected("in_proj_qkv", 2 * self.key_heads * self.key_size + value_width),
            rates=nn.sigmoid(projected("in_proj_b", self.value_heads)),
            log_decays=_LogDecay(name="decay")(projected("in_proj_a", self.value_heads)),
            gate=projected("in_proj_z", value_width),
        )

    def mix(self, arch: Architecture, runner: Runner, inputs: _Projected) -> tuple[Heads, Array]:
        def convolve(module: nn.Module, taps: list[Array], signal: Array) -> tuple[Heads, Heads, Heads]:
            convolved = nn.silu(Depthwise(arch, bias=False, name="conv1d")(signal, taps))
            key_width = self.key_heads * self.key_size
            q, k, v = split_features(convolved, [key_width, 2 * key_width])
            q = _unit_length(_in_heads(q, self.key_heads)) * self.key_size**-0.5
            k = _unit_length(_in_heads(k, self.key_heads))
            return q, k, _in_heads(v, self.value_heads)

        taps = runner.preceding(inputs.signal, self.reach)
        q, k, v = runner.per_token("between", convolve, taps, inputs.signal)
        return runner.recur(DeltaInputs(q, k, v, inputs.rates, inputs.log_decays)), inputs.gate

    def output(self, arch: Architecture, module: nn.Module, mixed: tuple[Heads, Array]) -> Float[Array, "*tokens D"]:
        heads, gate = mixed
        # This norm multiplies by its weight as it is, also in a family whose other norms add one to theirs.
        normed = nn.RMSNorm(epsilon=arch.rms_norm_eps, name="gated_norm")(heads)
        return Linear(arch, arch.hidden_size, bias=False, name="out_proj")(normed.reshape(gate.shape) * nn.silu(gate))


class _LogDecay(nn.Module):
    """Computes `-exp(A_log) * softplus(x + dt_bias)`."""

    @nn.compact
    def __call__(self, x: Float[Array, "*tokens H"]) -> Float[Array, "*tokens H"]:
        def draw_log_speeds(key: PRNGKeyArray, shape: tuple[int, ...]) -> Array:
            return jnp.log(jax.random.uniform(key, shape, minval=0.01, maxval=16))

        speeds = jnp.exp(self.param("A_log", draw_log_speeds, x.shape[-1:]))
        bias = self.param("dt_bias", nn.initializers.ones, x.shape[-1:])
        return -jnp.broadcast_to(speeds, x.shape) * nn.softplus(x + jnp.broadcast_to(bias, x.shape))


def _in_heads(x: Float[Array, "*tokens C"], heads: int) -> Heads:
    return x.reshape(*x.shape[:-1], heads, -1)


def _unit_length(x: Heads) -> Heads:
    return x * jax.lax.rsqrt(jnp.square(x).sum(axis=-1, keepdims=True) + _LENGTH_EPSILON)
